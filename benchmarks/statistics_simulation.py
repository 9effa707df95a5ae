"""Monte Carlo estimates of interval coverage, and of the error rates of `compare`.

Usage: python benchmarks/statistics_simulation.py COHORT_COUNT [PATTERN]

The regular expression PATTERN selects jobs by name.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import softmax
from sklearn.tree import DecisionTreeRegressor
from trained_cohorts import (
    SCENARIOS,
    FitFn,
    PredictFn,
    Rng,
    draw_noise,
    fit_logistic,
    measure_probe_disagreement,
)
from trained_coverage import GAIN_SCENARIOS, simulate_coverage, simulate_gain_coverage

from medswarm.evaluation.comparison.pairing import compare_pairs
from medswarm.evaluation.results import RunResults
from medswarm.metrics.bootstrap import draw_resamples
from medswarm.metrics.intervals import IntervalEstimator
from medswarm.metrics.scoring import METRIC_NAMES, Scorer
from medswarm.seeds import derive_seed


@dataclass
class Population:
    patient_count: int
    max_slices: int
    class_priors: tuple[float, ...]
    separation: float

    def sample_labels(self, rng: Rng, patient_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the patient id and the label of each slice."""
        patient_ids = np.repeat(
            np.arange(patient_count), rng.integers(1, self.max_slices + 1, patient_count)
        )
        return patient_ids, rng.choice(len(self.class_priors), patient_count, p=self.class_priors)[
            patient_ids
        ]

    def predict(self, rng: Rng, patient_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return overconfident probabilities, with errors correlated within each patient."""
        class_count = len(self.class_priors)
        signal = self.separation * np.eye(class_count)[labels] + draw_noise(
            rng, patient_ids, class_count
        )
        return softmax(1.3 * (self.separation * signal + np.log(self.class_priors)), axis=1)

    def sample_scorer(self, rng: Rng, patient_count: int) -> tuple[np.ndarray, Scorer]:
        patient_ids, labels = self.sample_labels(rng, patient_count)
        probabilities = self.predict(rng, patient_ids, labels)
        positive = 1 if len(self.class_priors) == 2 else None
        return patient_ids, Scorer(labels, probabilities.argmax(axis=1), probabilities, positive)


POPULATIONS = {
    "40 patients": Population(40, 15, (0.5, 0.5), 1.5),
    "200 patients, 3 classes": Population(200, 15, (0.45, 0.3, 0.25), 1.8),
    "150 patients, 15% positive": Population(150, 15, (0.85, 0.15), 1.5),
    "100 patients, 97% accurate": Population(100, 15, (0.6, 0.4), 2.7),
    "300 independent rows": Population(300, 1, (0.65, 0.35), 1.2),
}


def measure_interval_coverage(
    population: Population, cohort_count: int, rng: Rng
) -> dict[str, float]:
    """Return the fraction of cohorts whose interval contains the score of 100,000 patients."""
    reference_scorer = population.sample_scorer(rng, 100_000)[1]
    true_scores = {name: reference_scorer.score(name) for name in METRIC_NAMES}
    interval_hits: dict[str, list[bool]] = {name: [] for name in METRIC_NAMES}
    for cohort in range(cohort_count):
        patient_ids, scorer = population.sample_scorer(rng, population.patient_count)
        intervals = IntervalEstimator(scorer, draw_resamples(pd.Series(patient_ids), cohort))
        for name in METRIC_NAMES:
            if interval := intervals.compute_interval(name):
                interval_hits[name].append(interval[0] <= true_scores[name] <= interval[1])
    return {name: round(float(np.mean(hits)), 3) for name, hits in interval_hits.items()}


COMPARISON_POPULATION = Population(100, 7, (0.5, 0.5), 1.5)
DESIGNS = {"5 folds": (5, 1), "5 folds, 3 repeats": (5, 3), "one hold-out": (1, 1)}


def make_synthetic_method(separation: float) -> Callable:
    """Return a method, which maps a cohort to a function from a test mask to all rows' scores."""

    def prepare_method(rng, patient_ids, labels):
        probabilities = replace(COMPARISON_POPULATION, separation=separation).predict(
            rng, patient_ids, labels
        )
        return lambda test_mask: probabilities[:, 1]

    return prepare_method


def make_trained_method(fit: FitFn, effect_size: float = 0.6) -> Callable:
    """Return a method that is fitted in each fold, on independent, equally informative features."""

    def prepare_method(rng, patient_ids, labels):
        features = effect_size * labels[:, None] + draw_noise(rng, patient_ids, 6)
        return lambda test_mask: fit(features[~test_mask], labels[~test_mask], rng)(features)

    return prepare_method


def fit_random_tree(features: np.ndarray, labels: np.ndarray, rng: Rng) -> PredictFn:
    tree = DecisionTreeRegressor(max_features=1, random_state=int(rng.integers(2**31)))
    return tree.fit(features, labels).predict


PAIRS = {
    "equal, synthetic": [make_synthetic_method(1.5)] * 2,
    "equal, logistic regression": [make_trained_method(fit_logistic)] * 2,
    "equal, logistic regression without signal": [make_trained_method(fit_logistic, 0)] * 2,
    "equal, random trees": [make_trained_method(fit_random_tree)] * 2,
    "unequal, synthetic": [make_synthetic_method(1.5), make_synthetic_method(0.8)],
}


def build_run_results(
    predict: Callable, patient_ids: np.ndarray, labels: np.ndarray, test_masks: list
) -> RunResults:
    rows = np.concatenate([np.flatnonzero(test_mask) for test_mask in test_masks])
    folds = np.repeat(np.arange(len(test_masks)), [test_mask.sum() for test_mask in test_masks])
    fold_scores = np.array([predict(test_mask) for test_mask in test_masks])
    scores = fold_scores[folds, rows]
    y_pred = (scores > 0.5).astype(int)
    frame = pd.DataFrame(
        {
            "id": rows.astype(str),
            "group": patient_ids[rows].astype(str),
            "fold": folds,
            "label": labels[rows].astype(str),
            "predicted": y_pred.astype(str),
            "p_0": 1 - scores,
            "p_1": scores,
        }
    )
    accuracies = np.bincount(folds, y_pred == labels[rows]) / np.bincount(folds)
    fold_metrics = {fold: {"accuracy": accuracy} for fold, accuracy in enumerate(accuracies)}
    metrics = {
        "patients_known": True,
        "classes": ["0", "1"],
        "positive": "1",
        "per_fold": fold_metrics,
    }
    if len(test_masks) > 1:
        folds_per_repeat = len(test_masks) * len(labels) // len(rows)
        metrics["fold_disagreement"] = measure_probe_disagreement(
            fold_scores, labels, folds_per_repeat
        )
    records = {
        fold: {"seconds": 0, "train_size": sum(~test_mask)}
        for fold, test_mask in enumerate(test_masks)
    }
    return RunResults(
        "run",
        {},
        "table",
        False,
        "cross-validation",
        len(test_masks),
        frame,
        frame,
        metrics,
        fold_records=records,
    )


def measure_rejection_rate(
    methods: list, design: str, cohort_count: int, rng: Rng
) -> dict[str, float]:
    """Return the fraction of cohorts in which `compare` and a t-test on folds reject equality."""
    fold_count, repeat_count = DESIGNS[design]
    rejections = []
    for _ in range(cohort_count):
        patient_ids, labels = COMPARISON_POPULATION.sample_labels(
            rng, COMPARISON_POPULATION.patient_count
        )
        orders = [
            rng.permutation(COMPARISON_POPULATION.patient_count)[patient_ids]
            for _ in range(repeat_count)
        ]
        test_masks = [order % fold_count == fold for order in orders for fold in range(fold_count)]
        if fold_count == 1:
            test_masks = [orders[0] < 0.3 * COMPARISON_POPULATION.patient_count]
        runs = [
            build_run_results(method(rng, patient_ids, labels), patient_ids, labels, test_masks)
            for method in methods
        ]
        pair = compare_pairs(runs, "accuracy").iloc[0]
        rejections.append([pair["different"], pair["t_test_p"] < 0.05])
    compare_rate, t_test_rate = np.mean(rejections, axis=0).round(3).tolist()
    return {"compare": compare_rate} | ({"plain t-test": t_test_rate} if fold_count > 1 else {})


def list_jobs() -> dict[str, tuple]:
    """Return each job's function and arguments by name. The name seeds the job."""
    jobs: dict[str, tuple] = {
        f"coverage: {name}": (measure_interval_coverage, population)
        for name, population in POPULATIONS.items()
    }
    for name, scenario in SCENARIOS.items():
        jobs[f"trained: {name}"] = (simulate_coverage, scenario)
    for name, scenario in GAIN_SCENARIOS.items():
        jobs[f"gain: {name}"] = (simulate_gain_coverage, *scenario)
    for (name, methods), design in product(PAIRS.items(), DESIGNS):
        jobs[f"different: {name}, {design}"] = (measure_rejection_rate, methods, design)
    return jobs


def main(cohort_count: int, pattern: str = "") -> None:
    from harness import save_results

    jobs = {name: job for name, job in list_jobs().items() if re.search(pattern, name)}
    results = Parallel(n_jobs=-1)(
        delayed(job)(*arguments, cohort_count, np.random.default_rng(derive_seed(name)))
        for name, (job, *arguments) in jobs.items()
    )
    figures = dict(zip(jobs, results, strict=True))
    save_results("statistics_simulation", {"cohorts": cohort_count, **figures})


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
