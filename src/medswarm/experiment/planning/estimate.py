"""Estimates a run's cost from the cost that its stages declare for the first fold."""

import math
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from medswarm.errors import TrialError
from medswarm.evaluation.formatting import format_count
from medswarm.experiment.engine.request import Setup
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.engine.trial_ensemble import count_further_folds
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.planning.plan import Plan, Step
from medswarm.experiment.runs.run import FINAL, Run
from medswarm.experiment.search.architectures import apply_limits
from medswarm.experiment.search.ensemble_rules import (
    count_leading_trials,
    get_ensemble_size,
    has_cost_terms,
    have_same_start,
)
from medswarm.models.hardware import describe_device, translate_device_errors
from medswarm.optimizers import Space
from medswarm.progress import hide_progress
from medswarm.storage.sizes import get_directory_size

# Fits × table values × classes at which the slowest heads take about half an hour.
_LONG_RUN_OPERATION_COUNT = 5e8
_SAMPLED_TRIAL_COUNT, _SAMPLING_TIMEOUT_SECONDS = 5, 20.0
_UNPRUNED_FRACTION = 0.7  # of the trials' work; an assumption
# Typical of a small dataset, including the import of matplotlib.
_REPORT_SECONDS, _REPORT_BYTES = 3.0, 250_000


def is_long_table_run(study: Study) -> bool:
    """Return whether a table is large enough to estimate first, since heads report no progress."""
    if not study.samples.is_table:
        return False
    fit_count = len(study.requested_folds)
    if study.tuned:
        fit_count *= 1 + study.config.search.trials * len(
            study.get_inner_splits(study.requested_folds[0])
        )
    operation_count = fit_count * study.samples.table.size * max(len(study.samples.classes), 2)
    return operation_count > _LONG_RUN_OPERATION_COUNT


def estimate_run(setup: Setup) -> Plan:
    """Return the run's `Plan`. The stages read pretrained weights from a temporary run."""
    with (
        TemporaryDirectory(prefix="medswarm-") as directory,
        hide_progress(),
        warnings.catch_warnings(action="ignore"),
        translate_device_errors(Path("RUN")),
    ):
        setup = setup.bind_run(Run(Path(directory)))
        setup.write_initial_files()
        return _build_plan(setup.study)


def _build_plan(study: Study) -> Plan:
    config, folds = study.config, study.requested_folds
    split = study.get_split(folds[0])
    context = study.create_context(config, folds[0], split.train, split.validation)
    fit = study.classifier.estimate_cost(context)
    if study.validates_decision and not study.classifier.provides_out_of_fold_outputs(context):
        # There is a fit for each inner split and, if there are several, a refit.
        inner_splits = study.get_inner_splits(folds[0])
        inner_fit_count = sum(len(train) for train, _ in inner_splits) / len(split.train)
        fit = fit.scale_fit(inner_fit_count + (len(inner_splits) > 1))
    # A fold's cost is taken to be proportional to its training rows.
    weights = {fold: len(study.get_split(fold).train) / len(split.train) for fold in folds}
    costs = {"Work that all folds share": Cost(fit.shared_seconds)}
    search, member_count = Cost(), get_ensemble_size(config) if study.tuned else 1
    if study.tuned:
        trial_costs = _estimate_sampled_trials(study, folds[0]) or [fit]
        search = _estimate_searches(study, folds[0], sum(weights.values()), trial_costs)
        costs[f"{format_count(config.search.trials, 'trial')} in each of {len(folds)} searches"] = (
            search
        )
        if member_count > 1:
            average = _estimate_average(study, trial_costs, fit).scale_fit(sum(weights.values()))
            costs[f"Choosing and fitting up to {member_count} trials to average"] = average
            if config.search.ensemble_size == "auto":  # it then shrinks with search.trials
                search += average
    final_weight = weights.pop(FINAL, 0)
    description = (
        f"{format_count(len(weights), 'fold')} of about {len(split.train):,} training samples"
    )
    costs[description] = fit.scale_fit(sum(weights.values()))
    if final_weight:
        costs[f"The final model, on all {len(study.samples):,}"] = fit.scale_fit(final_weight)
    costs["Scores and report"] = Cost(_REPORT_SECONDS)
    return Plan(
        model=[*study.classifier.describe()],
        steps=[Step(description, cost.fit_seconds) for description, cost in costs.items()],
        bytes=get_directory_size(study.run.path)
        + int(fit.model_bytes) * len(folds) * member_count
        + _REPORT_BYTES,
        device=describe_device(config.device),
        search_seconds=search.fit_seconds,
        epoch_seconds=sum(cost.epoch_seconds for cost in costs.values()),
    )


def _estimate_searches(study: Study, fold: FoldName, fold_weight: float, costs: list[Cost]) -> Cost:
    """Extrapolate the `costs` of sampled trials in `fold` to all searches."""
    search = study.config.search
    fit_count = search.trials * len(study.get_inner_splits(fold)) * fold_weight
    fit_count *= _UNPRUNED_FRACTION if search.stop_early else 1
    cost = sum(costs, Cost()).scale_fit(fit_count / len(costs))
    if not all(name.startswith(("head.", "select.", "train.")) for name in search.space):
        cost += Cost(cost.shared_seconds / len(costs) * search.trials)  # their features differ
    max_seconds = 60 * len(study.requested_folds) * (search.minutes or math.inf)
    return cost.scale_fit(min(1, max_seconds / cost.fit_seconds))


def _estimate_average(study: Study, trial_costs: list[Cost], fit: Cost) -> Cost:
    """Return one fold's cost of validating the leading trials, and of `fit` for more members."""
    config, size = study.config, get_ensemble_size(study.config)
    inner_fit_count = 0  # search.minutes includes these fits
    if not config.search.minutes:
        further_count = count_further_folds(study, study.requested_folds[0])
        inner_fit_count = further_count * count_leading_trials(config)
        inner_fit_count += size if has_cost_terms(config) and have_same_start([config]) else 0
    inner_cost = sum(trial_costs, Cost()).scale_fit(inner_fit_count / len(trial_costs))
    return inner_cost + fit.scale_fit(size - 1)


def _estimate_sampled_trials(study: Study, fold: FoldName) -> list[Cost]:
    """Return the cost on one inner split of each point of a Latin hypercube in the search space."""
    space = Space(apply_limits(study.config, study.architectures).search.space)
    midpoints = (np.arange(_SAMPLED_TRIAL_COUNT) + 0.5) / _SAMPLED_TRIAL_COUNT
    points = np.random.default_rng(0).permuted(np.tile(midpoints, (len(space), 1)), axis=1).T
    costs, deadline = [], perf_counter() + _SAMPLING_TIMEOUT_SECONDS
    for point in points:
        # These errors fail a single trial, and not the run.
        with suppress(ValueError, ArithmeticError, MemoryError, TrialError):
            config = study.config.with_overrides(space.decode(point))
            job = study.create_trial_context(config, fold, *study.get_inner_splits(fold)[0])
            costs.append(build_classifier(config, study.samples.is_table).estimate_cost(job))
        if perf_counter() > deadline:
            break
    return costs
