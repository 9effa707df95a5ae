import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import ensemble
from sklearn.datasets import make_moons
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from medswarm.errors import DamagedFileError
from medswarm.models.fitted import Fitted, Trees
from medswarm.models.heads import HEADS, HeadSettings, MatrixHead, TrainingRows, create_head
from medswarm.progress import collect_diagnostics
from medswarm.storage.state import load_state, save_state

MATRIX_HEAD_NAMES = [name for name, head in HEADS.items() if issubclass(head, MatrixHead)]


def create_small_head(name, **settings):
    defaults = {"name": name, "budget": 3000, "members": 2, "trees": 20}
    return create_head(HeadSettings(**defaults | settings))


def fit_head(name, X, y, groups=None, **settings):
    return create_small_head(name, **settings).fit(TrainingRows(X, y, groups))


@pytest.mark.parametrize("name", MATRIX_HEAD_NAMES)
def test_head_learns_and_predicts_identically_after_reload(blobs, name, tmp_path):
    X, y = blobs
    states = np.random.get_state()[1].copy(), np.random.get_state()[2], torch.get_rng_state()
    head = fit_head(name, X[:120], y[:120], np.arange(120) // 2, balanced=name == "knn")
    np.testing.assert_equal(np.random.get_state()[1:3], states[:2])
    assert torch.equal(torch.get_rng_state(), states[2])
    probabilities = head.predict_proba(X[120:])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert (probabilities.argmax(1) == y[120:]).mean() > 0.85
    assert probabilities.max(1).mean() > 0.7
    save_state(file := tmp_path / "head", head.to_state())
    np.testing.assert_array_equal(
        Fitted.from_state(load_state(file)).predict_proba(X[120:]), probabilities
    )
    assert b"sklearn" not in file.read_bytes() and b"medswarm" not in file.read_bytes()


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("logistic", LogisticRegression(max_iter=1000)),
        ("tree", DecisionTreeClassifier(random_state=0)),
        ("forest", ensemble.RandomForestClassifier(20, random_state=0)),
        ("boosting", ensemble.HistGradientBoostingClassifier(max_iter=20)),
        ("knn", KNeighborsClassifier(algorithm="brute")),
        ("gpc", GaussianProcessClassifier(1.0 * RBF(2.5**0.5), optimizer=None)),
    ],
)
def test_fitted_model_matches_scikit_learn_probabilities(name, reference, class_count):
    rng = np.random.default_rng(class_count)
    y = rng.integers(class_count, size=1500)
    X = (rng.normal(size=(1500, 5)) + 0.4 * y[:, None]).astype(np.float32)
    expected = reference.fit(X[:300], y[:300]).predict_proba(X[300:])
    np.testing.assert_allclose(
        fit_head(name, X[:300], y[:300]).predict_proba(X[300:]), expected, atol=1e-5
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_adaboost_log_odds_equal_its_decision_function(blobs, class_count):
    X, y = blobs[0], (blobs[1] + np.arange(180) % 5 // 4) % class_count
    booster = ensemble.AdaBoostClassifier(n_estimators=15, random_state=0).fit(X, y)
    log_odds = np.diff(np.log(Trees.from_adaboost(booster, 1.0).predict_proba(X)))
    margins = booster.decision_function(X)
    np.testing.assert_allclose(
        log_odds, np.diff(margins) if class_count > 2 else margins[:, None], atol=1e-9
    )


@pytest.mark.parametrize("name", [name for name in MATRIX_HEAD_NAMES if name != "auto"])
def test_class_weights_increase_minority_recall(name):
    y = (np.arange(1000) % 8 == 0).astype(int)
    X = (np.random.default_rng(0).normal(size=(1000, 2)) + 0.7 * y[:, None]).astype(np.float32)
    heads = (
        fit_head(name, X[:300], y[:300], balanced=is_balanced, depth=2)
        for is_balanced in (False, True)
    )
    unweighted_head, balanced_head = (
        head.predict_proba(X[300:][y[300:] == 1]).argmax(1).mean() for head in heads
    )
    assert balanced_head > unweighted_head + 0.15


@pytest.mark.parametrize("name", MATRIX_HEAD_NAMES)
def test_head_fits_on_three_rows(name, blobs):
    head = fit_head(name, blobs[0][:3], np.array([0, 0, 1]), budget=50)
    assert np.isfinite(head.predict_proba(blobs[0])).all()


def test_svc_probabilities_follow_its_decision_function():
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = (X[:, 0] + X[:, 2] > 0.8).astype(int)
    train = X[:200, :2], y[:200]
    probabilities = fit_head("svc", *train, c=3, gamma=0.5).predict_proba(X[200:, :2])
    margins = SVC(C=3, gamma=0.25).fit(*train).decision_function(X[200:, :2])
    slopes = np.diff(np.log(probabilities))[:, 0] / margins
    assert slopes.min() > 0 and np.ptp(slopes) < 1e-6
    assert log_loss(y[200:], probabilities) < 0.55


def test_gpc_subsamples_to_max_rows_and_logs_it(blobs):
    with collect_diagnostics() as diagnostics:
        assert len(fit_head("gpc", *blobs, max_rows=45).rows) == 45
    assert [diagnostic.code for diagnostic in diagnostics] == ["rows_subsampled"]


def test_heads_import_no_heavy_library_until_one_trains():
    code = "import sys, medswarm.models.heads; print({'torch', 'sklearn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_loading_unknown_model_kind_raises():
    with pytest.raises(DamagedFileError, match="oracle"):
        Fitted.from_state({"kind": "oracle"})


@pytest.mark.parametrize("class_count", [2, 3])
def test_svc_with_precomputed_kernel_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=150)
    X = rng.normal(size=(150, 120)) + 0.2 * y[:, None]
    reference = OneVsRestClassifier(SVC(C=3, gamma=1 / 120)).fit(X[:100], y[:100])
    margins = reference.decision_function(X[100:])
    margins = np.diff(margins) if class_count > 2 else margins[:, None]
    log_odds = np.diff(np.log(fit_head("svc", X[:100], y[:100], c=3).predict_proba(X[100:])))
    np.testing.assert_allclose(log_odds / log_odds.std(), margins / margins.std(), atol=1e-3)


def test_partitioned_svc_agrees_with_exact_svc_and_keeps_rare_class():
    X, y = make_moons(1600, noise=0.3, random_state=0)
    y[:2] = 2
    exact_head, partitioned_head = (
        fit_head("svc", X[:1200], y[:1200], part_rows=rows).predict_proba(X[1200:])
        for rows in (None, 300)
    )
    assert partitioned_head.shape == (400, 3) and not np.allclose(partitioned_head, exact_head)
    assert np.mean(partitioned_head.argmax(1) == exact_head.argmax(1)) > 0.96
