import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import Ridge

from medswarm.models.swarm import eelm
from medswarm.models.swarm.eelm_classifier import EELMClassifier
from medswarm.models.swarm.swarm_training import RowBatch


def test_fitness_and_output_weights_match_ridge_regression(monkeypatch):
    rng = np.random.default_rng(0)
    X, targets = rng.normal(size=(51, 4)), np.eye(3)[np.arange(51) % 3]
    row_weights = np.array([0.5, 1, 1.5])[np.arange(51) % 3]
    centres, weights = rng.normal(size=(2, 5, 4)), rng.uniform(-1, 1, (2, 3, 20))
    rows = RowBatch(*map(torch.from_numpy, (X, targets, row_weights)))
    common_args = torch.from_numpy(centres), 2.0, rows, 0.3
    fitness = eelm.RidgeObjective(*common_args)(torch.from_numpy(weights))
    monkeypatch.setattr(eelm, "CHUNK_ROWS", 20)
    for member, candidate in np.ndindex(2, 3):
        gate = np.exp(-((X[:, None] - centres[member]) ** 2).sum(2) / 8)
        activations = np.c_[X @ weights[member, candidate].reshape(5, 4).T * gate, np.ones(51)]
        ridge = Ridge(0.3, fit_intercept=False).fit(activations, 2 * targets - 1, row_weights)
        errors = row_weights @ (ridge.predict(activations) - (2 * targets - 1)) ** 2
        expected = (errors.sum() + 0.3 * (ridge.coef_**2).sum()) / targets.size
        np.testing.assert_allclose(fitness[member, candidate], expected, rtol=1e-4)
        output = eelm.solve_output_weights(torch.from_numpy(weights[:, candidate]), *common_args)
        np.testing.assert_allclose(output[member], ridge.coef_.T, atol=1e-3)


def test_trained_hidden_weights_are_more_accurate_than_random_ones():
    X, y = make_classification(2400, 20, n_informative=8, random_state=0)
    trained_model, untrained_model = (
        EELMClassifier(budget=b).fit(X[:400], y[:400]) for b in (1000, 0)
    )
    assert trained_model.score(X[400:], y[400:]) > untrained_model.score(X[400:], y[400:]) + 0.01


def test_constant_features_predict_the_class_priors():
    model = EELMClassifier(budget=50, penalty=0).fit(np.ones((200, 3)), np.arange(200) < 50)
    np.testing.assert_allclose(model.predict_proba(np.ones((1, 3))), [[0.75, 0.25]], atol=0.02)


def test_wide_matrix_is_projected_onto_the_span_of_its_rows():
    X, y = np.random.default_rng(0).normal(size=(20, 300)), np.arange(20) % 2
    model = EELMClassifier(3, 2, budget=30).fit(X, y)
    inputs, rows = model.input_transform_.predict_proba(X), (X - X.mean(0)) / X.std(0)
    assert model.weights_.shape == (2, 3 * 19)
    np.testing.assert_allclose(inputs @ inputs.T / 19, rows @ rows.T / 300, atol=1e-6)
    assert np.isfinite(EELMClassifier(3, 2, budget=30).fit(0 * X, y).predict_proba(X)).all()
