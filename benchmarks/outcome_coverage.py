"""Coverage of the true regression and survival scores by the intervals of cross-validated models.

Usage: python benchmarks/outcome_coverage.py COHORT_COUNT [PATTERN]

The regular expression PATTERN selects scenarios by name.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from sklearn import config_context
from trained_cohorts import (
    FOLD_COUNT,
    INFORMATIVE_FEATURE_COUNT,
    TEST_SIZE_RATIO,
    Cohort,
    PredictFn,
    Rng,
    assign_folds,
    draw_noise,
    fit_forest,
)
from trained_coverage import summarize_intervals

from medswarm.metrics.bootstrap import resample_predictions
from medswarm.metrics.differences import estimate_gain, resample_score
from medswarm.metrics.intervals import Interval
from medswarm.metrics.outcome_intervals import compute_outcome_interval
from medswarm.seeds import derive_seed
from medswarm.tasks.base import Task
from medswarm.tasks.cox import RiskSets
from medswarm.tasks.decision import Decision
from medswarm.tasks.regression import IntervalDecision, RegressionTask
from medswarm.tasks.survival import SurvivalDecision, SurvivalTask

FEATURE_COUNT = 20
L2_PENALTY = 10.0
COX_STEP_COUNT = 4
HORIZONS = [0.1, 0.4, 1.0]
REGRESSION, SURVIVAL = RegressionTask(), SurvivalTask(tuple(HORIZONS))
# The shift of each informative feature per standard deviation of the patient's latent value.
EFFECT_SIZES = {"no signal": 0.0, "weak signal": 0.25, "strong signal": 1.0}

FitFn = Callable[[np.ndarray, np.ndarray, Rng], PredictFn]
DrawFn = Callable[[np.ndarray, Rng], np.ndarray]  # latent values [N] -> y_true


def draw_measurements(latent: np.ndarray, rng: Rng) -> np.ndarray:
    return latent


def draw_heavy_tailed_measurements(latent: np.ndarray, rng: Rng) -> np.ndarray:
    return latent + 0.5 * rng.standard_t(3, len(latent))


def draw_survival_times(latent: np.ndarray, rng: Rng) -> np.ndarray:
    """About 45% are censored."""
    times, limits = rng.exponential(np.exp(-1.5 * latent)), rng.uniform(0, 2.5, len(latent))
    return np.column_stack([np.minimum(times, limits), times <= limits])


def fit_ridge(features: np.ndarray, y_true: np.ndarray, rng: Rng) -> PredictFn:
    means = features.mean(axis=0)
    design, penalty = features - means, L2_PENALTY * np.eye(features.shape[1])
    weights = np.linalg.solve(design.T @ design + penalty, design.T @ y_true)
    return lambda rows: (rows - means) @ weights + y_true.mean()


def fit_ridge_cox(features: np.ndarray, y_true: np.ndarray, rng: Rng) -> PredictFn:
    """Newton's method with a diagonal bound on the loss's Hessian. The risks are centred."""
    means, risk_sets = features.mean(axis=0), RiskSets(y_true)
    design, weights = features - means, np.zeros(features.shape[1])
    penalty = L2_PENALTY * np.eye(len(weights))
    for _ in range(COX_STEP_COUNT):
        gradient = risk_sets.compute_loss(design @ weights)[1]
        hessian = (design.T * (gradient + y_true[:, 1])) @ design + penalty
        weights -= np.linalg.solve(hessian, design.T @ gradient + penalty @ weights)
    return lambda rows: (rows - means) @ weights


def fit_residual_forest(features: np.ndarray, y_true: np.ndarray, rng: Rng) -> PredictFn:
    """A forest on the martingale residuals, whose mean is 0."""
    return fit_forest(features, -RiskSets(y_true).compute_loss(np.zeros(len(y_true)))[1], rng)


def fit_training_decision(y_true: np.ndarray, outputs: np.ndarray) -> Decision:
    """Fit on the training rows. A miscalibrated model has true scores too."""
    if y_true.ndim == 1:
        return IntervalDecision(half_width=np.quantile(np.abs(outputs - y_true), 0.9))
    hazards = RiskSets(y_true).compute_baseline_hazard(outputs, np.array(HORIZONS))
    return SurvivalDecision(horizons=HORIZONS, times=HORIZONS, cumulative_hazards=hazards.tolist())


@dataclass(frozen=True)
class Scenario:
    task: Task
    draw_outcomes: DrawFn
    fit: FitFn
    patient_count: int
    max_slices: int = 1
    effect_size: float = 0.0
    measures_gain: bool = False  # over a model of two features

    def draw_cohort(self, rng: Rng, patient_count: int) -> Cohort:
        slice_counts = rng.integers(1, self.max_slices + 1, patient_count)
        patients = np.repeat(np.arange(patient_count), slice_counts)
        latent = rng.normal(size=patient_count)
        features = draw_noise(rng, patients, FEATURE_COUNT).astype(np.float32)
        features[:, :INFORMATIVE_FEATURE_COUNT] += self.effect_size * latent[patients, None]
        return Cohort(patients, self.draw_outcomes(latent, rng)[patients], features)

    def cross_validate(
        self, cohort: Cohort, folds: np.ndarray, population: Cohort, feature_count: int, rng: Rng
    ) -> tuple:
        """Return the held-out scorer, its resamples, and the scorer of the `population`."""
        features, y_true = cohort.features[:, :feature_count].copy(), cohort.labels
        test_sets = np.array_split(population.features[:, :feature_count], FOLD_COUNT)
        cohort_parts, population_parts = [], []
        for fold, test_features in enumerate(test_sets):
            mask = folds != fold
            predict = self.fit(features[mask], y_true[mask], rng)
            outputs, test_outputs = predict(features)[:, None], predict(test_features)[:, None]
            decision = fit_training_decision(y_true[mask], outputs[mask, 0])
            cohort_parts.append((decision.predict(outputs), outputs))
            population_parts.append((decision.predict(test_outputs), test_outputs))
        y_pred, outputs = map(np.array, zip(*cohort_parts, strict=True))
        disagreement = self.task.measure_disagreement(
            outputs, y_true, range(FOLD_COUNT), FOLD_COUNT
        )
        frame = pd.DataFrame({"group": cohort.patients, "fold": folds})
        rows = folds, np.arange(len(folds))
        true_predictions = population.labels, *map(np.vstack, zip(*population_parts, strict=True))
        return (
            self.task.create_scorer((y_true, y_pred[rows], outputs[rows]), None),
            resample_predictions(frame, 0, disagreement),
            self.task.create_scorer(true_predictions, None),
        )


def assign_outcome_folds(cohort: Cohort, rng: Rng) -> np.ndarray:
    """Stratify by the event indicator, or else by the halves of the measurements."""
    y_true = cohort.labels
    strata = y_true[:, 1] if y_true.ndim > 1 else y_true > np.median(y_true)
    return assign_folds(replace(cohort, labels=strata), 1, rng)[0]


def simulate_coverage(scenario: Scenario, cohort_count: int, rng: Rng) -> dict[str, dict]:
    """Return the coverage of each metric, with its mean true and mean held-out score."""
    task, scores = scenario.task, []
    test_size = FOLD_COUNT * TEST_SIZE_RATIO * scenario.patient_count
    pool = scenario.draw_cohort(rng, 20 * test_size)

    def generate_records() -> Iterator[tuple[str, Interval, float]]:
        for start in rng.integers(19 * test_size, size=cohort_count):
            rows = slice(*pool.patients.searchsorted([start, start + test_size]))
            population = Cohort(*(column[rows] for column in vars(pool).values()))
            cohort = scenario.draw_cohort(rng, scenario.patient_count)
            arguments = cohort, assign_outcome_folds(cohort, rng), population
            scorer, resamples, true_scorer = scenario.cross_validate(*arguments, FEATURE_COUNT, rng)
            scores.append({name: float(scorer.score(name)) for name in task.metric_names})
            for name in task.metric_names:
                interval = compute_outcome_interval(scorer, resamples, name, scenario.patient_count)
                yield name, interval, float(true_scorer.score(name))
            if scenario.measures_gain:
                metric = task.main_metric
                *baseline, true_baseline = scenario.cross_validate(*arguments, 2, rng)
                pair = resample_score(scorer, resamples, metric), resample_score(*baseline, metric)
                true_gain = float(true_scorer.score(metric) - true_baseline.score(metric))
                yield "gain", estimate_gain(*pair, scenario.patient_count)["interval"], true_gain

    with config_context(skip_parameter_validation=True, assume_finite=True):
        summary = summarize_intervals(generate_records())
    for name, mean in pd.DataFrame(scores).mean().items():
        summary[name]["held_out"] = round(mean, 4)
    return summary


DESIGNS = {
    "ridge, 60 patients": Scenario(REGRESSION, draw_measurements, fit_ridge, 60, 1, 0, True),
    "ridge, 300 patients": Scenario(REGRESSION, draw_measurements, fit_ridge, 300),
    "ridge, 60 patients, slices": Scenario(REGRESSION, draw_measurements, fit_ridge, 60, 4),
    "ridge, 100 patients, heavy tails": Scenario(
        REGRESSION, draw_heavy_tailed_measurements, fit_ridge, 100
    ),
    "forest, 60 patients": Scenario(REGRESSION, draw_measurements, fit_forest, 60),
    "Cox, 60 patients": Scenario(SURVIVAL, draw_survival_times, fit_ridge_cox, 60, 1, 0, True),
    "Cox, 200 patients": Scenario(SURVIVAL, draw_survival_times, fit_ridge_cox, 200),
    "Cox, 60 patients, slices": Scenario(SURVIVAL, draw_survival_times, fit_ridge_cox, 60, 4),
    "survival forest, 60 patients": Scenario(
        SURVIVAL, draw_survival_times, fit_residual_forest, 60
    ),
}
SCENARIOS = {
    f"{design}, {signal}": replace(scenario, effect_size=effect_size)
    for (design, scenario), (signal, effect_size) in product(DESIGNS.items(), EFFECT_SIZES.items())
}


def main(cohort_count: int, pattern: str = "") -> None:
    from harness import save_results

    results = {
        name: simulate_coverage(scenario, cohort_count, np.random.default_rng(derive_seed(name)))
        for name, scenario in SCENARIOS.items()
        if re.search(pattern, name)
    }
    save_results("outcome_coverage", {"cohorts": cohort_count, **results})


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
