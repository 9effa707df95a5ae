"""Hyperparameter search inside one training fold."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from medswarm.experiment.config.run_config import Config
from medswarm.experiment.config.search_space import parse_optimizer_options
from medswarm.experiment.engine.executors import Executor
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.engine.trial_ensemble import create_validation, select_ensemble
from medswarm.experiment.engine.trial_outputs import write_outputs
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.runs.saved_model import fit_classifier
from medswarm.experiment.search.architectures import apply_limits, compute_penalty
from medswarm.experiment.search.driver import Search
from medswarm.experiment.search.ensemble_rules import get_ensemble_size, may_average_trials
from medswarm.experiment.search.trial_model import select_trial
from medswarm.experiment.search.trials import Proposal, Trial, get_best_trial, write_trial
from medswarm.models.fit_record import EnsembleRecord
from medswarm.models.training.spec import Monitor
from medswarm.optimizers import Space
from medswarm.progress import log_info
from medswarm.seeds import derive_seed

_RESAMPLE_COUNT = 32


def search_fold(
    study: Study, fold: FoldName, executor: Executor, bar_steps: float = 0
) -> tuple[Config, EnsembleRecord | None]:
    """Search on the fold's training rows. Return the selected trial's config, and any ensemble.

    The search advances the fold's progress bar by `bar_steps`.
    """
    config = apply_limits(study.config, study.architectures)
    settings, files = config.search, study.run.get_fold_files(fold)
    search = Search(
        Space(settings.space),
        settings.method,
        settings.trials,
        seed=derive_seed(config.seed, fold, "search"),
        initial_settings={name: config.get(name) for name in settings.space},
        parallel=settings.parallel,
        stop_early=settings.stop_early,
        minutes=settings.minutes,
        directory=files.trials,
        guide=settings.guide,
        population=settings.population,
        previous_budgets=study.run.info.get("search_lengths", [])[:-1],
        options=parse_optimizer_options(settings),
    )

    def run_batch(proposals: list[Proposal]) -> Iterator[Trial]:
        for trial in executor.map(run_trial, [(fold, proposal) for proposal in proposals]):
            yield trial
            # The driver has now recorded the trial, so its checkpoints can be deleted.
            shutil.rmtree(files.checkpoints / f"trial-{trial.number}", ignore_errors=True)
            if build_classifier(config, study.samples.is_table).trains_network:
                outcome = trial.state if trial.fitness is None else f"fitness {trial.fitness:.4f}"
                prefix = f"  {files.path.name}, trial {trial.number}"
                log_info(f"{prefix}: {outcome}. {trial.error}".rstrip())

    trials = search.run(run_batch, bar_steps)
    best = select_trial(search.space, trials) if settings.guide == "gp" else get_best_trial(trials)
    ensemble = None
    if get_ensemble_size(config) > 1:
        ensemble = select_ensemble(study, fold, executor, trials, best)
        best = next(trial for trial in trials if trial.number == ensemble["members"][0]["trial"])
    for trial in trials:
        if trial.is_selected != (trial is best):
            write_trial(files.trials, replace(trial, is_selected=trial is best))
    return study.config.with_overrides(best.settings), ensemble


def run_trial(study: Study, fold: FoldName, proposal: Proposal) -> Trial:
    trial = proposal.run(partial(_compute_fitness, study, fold))
    config = study.config.with_overrides(proposal.settings)
    if costs := study.architectures.get(config.model.backbone):
        trial.latency, trial.parameters = costs["latency"] or None, costs["parameters"]
    if build_classifier(config, study.samples.is_table).trains_network:
        # train.members exceeds 1 only if the network is the classifier.
        epoch_count = config.train.epochs * config.train.members
        trial.epochs = epoch_count if trial.state == "complete" else len(trial.curve)
    return trial


def _compute_fitness(study: Study, fold: FoldName, proposal: Proposal) -> float:
    """Return the objective on the pooled validation predictions, plus the backbone's penalty."""
    config = study.config.with_overrides({**proposal.settings, "train.devices": 1})
    backbone, samples = config.model.backbone, study.samples
    objective = partial(config.task.compute_objective, config.search.objective)
    offset = compute_penalty(config.search, backbone, study.architectures.get(backbone))
    checkpoints = study.run.get_fold_files(fold).checkpoints / f"trial-{proposal.number}"

    def compute_loss(rows: np.ndarray, outputs: np.ndarray) -> float:
        cases = samples.get_cases(rows)
        loss = objective(
            samples.y_true[cases.first_rows], cases.compute_mean(outputs), study.positive
        )
        if not np.isfinite(loss):
            raise ArithmeticError(f"Its {config.search.objective} is undefined.")
        return loss + offset

    splits = study.get_inner_splits(fold)
    row_blocks, predictions, curve = [], [], []
    for index, (train, validation) in enumerate(splits):
        context = study.create_trial_context(config, fold, train, validation)
        context.checkpoints = checkpoints / str(index)
        if len(splits) == 1:
            context.monitor = Monitor(partial(compute_loss, validation), proposal.report_curve)
        predictions.append(fit_classifier(context).predict_outputs(samples, validation))
        row_blocks.append(validation)
        loss = compute_loss(np.concatenate(row_blocks), np.concatenate(predictions))
        curve.append(((index + 1) / len(splits), loss))
        if len(splits) > 1:
            proposal.report_curve(curve)
    if config.search.guide == "gp":
        cases = samples.get_cases(np.concatenate(row_blocks))
        case_outputs = cases.first_rows, cases.compute_mean(np.concatenate(predictions))
        proposal.bootstrap_losses = _bootstrap_losses(study, fold, *case_outputs, offset)
    if may_average_trials(study.config):
        write_outputs(
            study, fold, create_validation(proposal.number, proposal.settings), predictions
        )
    return curve[-1][1]


def _bootstrap_losses(
    study: Study, fold: FoldName, rows: np.ndarray, outputs: np.ndarray, offset: float
) -> list[float | None]:
    """Return the fitness on bootstrap resamples of the groups, identical for every trial."""
    rng = np.random.default_rng(derive_seed(study.config.seed, fold, "resample"))
    groups, group_indices = np.unique(study.groups[rows], return_inverse=True)
    y_true, losses = study.samples.y_true[rows], []
    objective = partial(study.config.task.compute_objective, study.config.search.objective)
    for counts in rng.multinomial(
        len(groups), np.full(len(groups), 1 / len(groups)), _RESAMPLE_COUNT
    ):
        indices = np.repeat(np.arange(len(rows)), counts[group_indices])
        losses.append(objective(y_true[indices], outputs[indices], study.positive))
    return [loss + offset if np.isfinite(loss) else None for loss in losses]
