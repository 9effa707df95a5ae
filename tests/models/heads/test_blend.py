from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from medswarm.models import softmax_ridge
from medswarm.models.fitted import Fitted
from medswarm.models.fitted.torch_adapter import TorchHead
from medswarm.models.heads import TrainingRows, blend, blend_members
from medswarm.models.heads.blend_weights import (
    bag_convex_weights,
    fit_convex_weights,
    fit_pooling_weights,
)
from medswarm.models.heads.tree_based import Boosting
from medswarm.models.oblivious_boosting import ObliviousBooster
from medswarm.models.softmax_ridge import SoftmaxRidgeSolver
from medswarm.storage.state import load_state, save_state

PATHS = blend.select_candidates(100, 4, 3)
PATHS["head"] = partial(blend_members.iterate_head_path, head=Boosting(trees=5, leaf_rows=5))


@pytest.fixture(autouse=True)
def shorten_paths(monkeypatch):
    monkeypatch.setattr(blend_members, "_ROUND_COUNTS", (5, 10, 20))
    monkeypatch.setattr(blend_members, "_TREE_COUNT", 20)
    monkeypatch.setattr(blend_members, "PRIOR_VARIANCES", (0.1, 1, 10, 100))
    monkeypatch.setattr(blend, "Boosting", partial(Boosting, trees=5, leaf_rows=5))
    monkeypatch.setattr(blend, "Mlp", partial(blend.Mlp, steps=60))


@pytest.fixture
def tight_tolerance(monkeypatch):
    monkeypatch.setattr(softmax_ridge, "_GRADIENT_TOLERANCE", 1e-5)
    monkeypatch.setattr(softmax_ridge, "_MAX_ITERATIONS", 1000)
    monkeypatch.setattr(softmax_ridge, "_INTERCEPT_PENALTY", 1e-5)


def make_rows(row_count, class_count=3, feature_count=4):
    rng = np.random.default_rng(class_count)
    labels = rng.integers(class_count, size=row_count)
    values = rng.normal(size=(row_count, feature_count)) + 0.7 * labels[:, None]
    return TrainingRows(values.astype(np.float32), labels)


@pytest.mark.parametrize(("class_count", "feature_count"), [(2, 4), (4, 4), (3, 150)])
@pytest.mark.usefixtures("tight_tolerance")
def test_ridge_solver_matches_scikit_learn_in_every_fold(class_count, feature_count):
    rows = make_rows(120, class_count, feature_count)
    masks = np.arange(120) % 3 != np.arange(3)[:, None]
    solver = SoftmaxRidgeSolver(rows.values, rows.labels, masks)
    solver.solve(4.0)
    # scikit-learn penalises the difference of two classes' weights, whose square is twice theirs.
    reference = LogisticRegression(alpha=2.0 if class_count == 2 else 4.0, tol=1e-8, max_iter=1000)
    for mask, logits in zip(masks, solver.logits, strict=True):
        expected = reference.fit(rows.values[mask], rows.labels[mask]).predict_proba(rows.values)
        np.testing.assert_allclose(softmax(logits.T, 1), expected, atol=5e-3)
    probabilities = solver.build_mean_model().predict_proba(rows.values)
    np.testing.assert_allclose(probabilities, softmax(solver.logits.mean(0).T, 1))


@pytest.mark.parametrize("class_count", [2, 3])
def test_oblivious_model_has_the_mean_logits_of_its_folds(class_count):
    rows, masks = make_rows(90, class_count), np.arange(90) % 3 != np.arange(3)[:, None]
    booster = ObliviousBooster(rows.values, rows.labels, masks, seed=0)
    for _ in range(4):
        booster.add_trees()
    expected = softmax(booster.logits.mean(0).T, 1)
    booster.add_trees()
    np.testing.assert_allclose(booster.build_mean_model(4).predict_proba(rows.values), expected)


@pytest.mark.parametrize("rare_value", [-1, 1])
def test_oblivious_booster_splits_off_a_value_rarer_than_one_bin(rare_value):
    labels = (np.arange(400) < 12).astype(int)
    values = np.c_[np.ones(400), rare_value * labels]
    booster = ObliviousBooster(values, labels, np.ones((1, 400), bool), seed=0)
    for _ in range(30):
        booster.add_trees()
    np.testing.assert_array_equal(booster.logits[0].argmax(0), labels)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.usefixtures("tight_tolerance")
def test_out_of_fold_logits_ignore_the_held_out_labels(name):
    rows, folds = make_rows(90), np.arange(90) % 3
    shuffled_rows = replace(rows, labels=np.where(folds == 2, (rows.labels + 1) % 3, rows.labels))
    first, second = (softmax([*PATHS[name](r, folds)][-1].logits, 1) for r in (rows, shuffled_rows))
    np.testing.assert_allclose(first[folds == 2], second[folds == 2], atol=5e-3)
    assert np.abs(first - second).max() > 0.1


@pytest.mark.parametrize("name", ["logistic", "splines", "kernel", "boosting"])
def test_refitted_member_reproduces_the_logits_of_its_path(name):
    rows = make_rows(90)
    step = [*PATHS[name](rows, np.full(90, blend_members.NO_FOLD))][1]
    probabilities = step.build_model().predict_proba(rows.values)
    np.testing.assert_allclose(probabilities, softmax(step.logits, 1), atol=1e-6)


@pytest.mark.parametrize("is_refitted", [False, True])
def test_blend_learns_an_interaction_and_keeps_a_class_of_one_row(is_refitted, monkeypatch):
    if is_refitted:
        monkeypatch.setattr(blend, "_MAX_BAGGING_ROWS", 100)
        monkeypatch.setattr(blend, "_MAX_VALIDATION_ROWS", 120)
    values = np.random.default_rng(0).normal(size=(450, 2))
    labels = (values.prod(1) > 0).astype(int)
    labels[0] = 2
    model = blend.Blend().fit(rows := TrainingRows(values[:150], labels[:150]))
    assert log_loss(labels[150:], model.predict_proba(values[150:]), labels=[0, 1, 2]) < 0.35
    assert rows.record["blend"].get("logistic", 0) < 0.15
    assert sum(rows.record["blend"].values()) == pytest.approx(1)
    assert np.isnan(rows.out_of_fold_outputs).any() == is_refitted


def test_blend_of_constant_features_predicts_the_prior():
    model = blend.Blend().fit(TrainingRows(np.zeros((60, 2)), (np.arange(60) < 15).astype(int)))
    np.testing.assert_allclose(model.predict_proba(np.zeros((1, 2))), [[0.75, 0.25]], atol=0.02)


def test_grouped_folds_downweight_a_model_that_memorises_patients(monkeypatch):
    paths = {name: PATHS[name] for name in ("logistic", "trees")}
    monkeypatch.setattr(blend, "select_candidates", lambda *size: paths)
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(80), 5)
    rows = TrainingRows(rng.normal(size=(80, 3))[groups], groups % 2)
    new_values, confidences = rng.normal(size=(200, 3)), []
    for row_groups in (None, groups):
        model = blend.Blend().fit(replace(rows, groups=row_groups))
        confidences.append(model.predict_proba(new_values).max(1).mean())
    assert rows.record["blend"].get("trees", 0) <= 0.4
    assert confidences[1] < confidences[0] - 0.1  # the labels are noise


def test_blend_predicts_the_same_after_reload_and_in_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(blend, "fit_pooling_weights", lambda logits, _: np.full(len(logits), 0.2))
    model = blend.Blend().fit(rows := make_rows(90))
    assert model.names == list(blend.select_candidates(90, 4, 3))
    assert set(model.names) <= blend.MEMBER_DESCRIPTIONS.keys()
    expected = model.predict_proba(rows.values)
    save_state(tmp_path / "head", model.to_state())
    loaded_model = Fitted.from_state(load_state(tmp_path / "head"))
    np.testing.assert_array_equal(loaded_model.predict_proba(rows.values), expected)
    module = TorchHead(model, np.zeros(4, np.float32), np.ones(4, np.float32), None)
    np.testing.assert_allclose(module(torch.from_numpy(rows.values)), expected, atol=1e-6)


def test_pooling_weights_recover_the_generating_weights():
    rng = np.random.default_rng(0)
    members = log_softmax(2 * rng.normal(size=(3, 4000, 3)), 2)
    labels = (0.9 * members[0] + 0.4 * members[1] + rng.gumbel(size=(4000, 3))).argmax(1)
    weights = fit_pooling_weights(members, labels)
    np.testing.assert_allclose(weights[:2], [0.9, 0.4], atol=0.05)
    assert weights[2] == 0


def test_mixture_weights_cancel_opposite_errors():
    first_class = np.array([[0.9, 0.6], [0.6, 0.9], [0.1, 0.1]])
    weights = fit_convex_weights(np.stack([first_class - 1, 1 - first_class], axis=2))
    np.testing.assert_allclose(weights, [0.5, 0.5, 0], atol=1e-9)


def test_bagging_limits_the_influence_of_one_row():
    first_class = np.full((2, 40), 0.9)
    first_class[0], first_class[0, 0], first_class[1, 0] = 0.89, 0.9, 0.1
    errors = np.stack([first_class - 1, 1 - first_class], axis=2)
    assert fit_convex_weights(errors)[0] > 0.8
    # A bootstrap sample lacks a given row with probability 1/e.
    assert bag_convex_weights(errors, 0)[1] == pytest.approx(1 / np.e, abs=0.15)
