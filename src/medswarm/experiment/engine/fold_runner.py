"""Runs each fold: optional search, fit, prediction of the held-out rows, and saving."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medswarm.data.cohort import get_feature_kinds
from medswarm.data.splits.sampling import sample_stratified_rows
from medswarm.errors import DamagedFileError
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.engine.executors import Executor, open_executor
from medswarm.experiment.engine.inner_validation import fit_decisions, fit_with_validation
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.engine.trial_ensemble import build_ensemble
from medswarm.experiment.engine.tuning import search_fold
from medswarm.experiment.pipeline.detectors import Detectors
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.runs.held_out import Predictions
from medswarm.experiment.runs.probe import MAIN_MODEL, predict_probe
from medswarm.experiment.runs.run import FoldFiles
from medswarm.experiment.runs.saved_model import Model
from medswarm.models.fit_record import EnsembleRecord, FitRecord
from medswarm.models.hardware import describe_device
from medswarm.models.training.lockstep import read_task_clock
from medswarm.progress import log_info, open_progress_bar
from medswarm.progress.bars import ProgressBar, format_latest_losses
from medswarm.storage.state import load_state, save_state

_CHECK_ROW_COUNT = 500  # training rows on which the final model is checked for collapse


def run_folds(study: Study) -> None:
    """Run the folds of `study` that are incomplete or outdated."""
    stale_folds = study.run.list_outdated_folds()
    folds = list(dict.fromkeys([*study.requested_folds, *stale_folds]))
    pending_folds = [
        fold
        for fold in folds
        if not _is_complete(study.run.get_fold_files(fold)) or fold in stale_folds
    ]
    if not pending_folds:
        return
    rows = study.get_split(pending_folds[0]).train
    study.classifier.prepare(study.create_context(study.config, pending_folds[0], rows, None))
    bar = open_progress_bar("run", len(folds), len(folds) - len(pending_folds))
    with open_executor(study) as executor, bar as run_bar:
        executor.run_drivers(partial(_run_fold, study, executor, run_bar), pending_folds)


def _is_complete(files: FoldFiles) -> bool:
    if not files.result.exists():
        return False
    try:
        load_state(files.result)
        load_state(files.model)
    except (DamagedFileError, FileNotFoundError):
        log_info(f"{files.path} has a damaged or missing file, so its model is refitted.")
        files.result.unlink()
    return files.result.exists()


def _run_fold(study: Study, executor: Executor, run_bar: ProgressBar, fold: FoldName) -> None:
    files, config, ensemble = study.run.get_fold_files(fold), study.config, None
    trial_count = config.search.trials * study.tuned
    with open_progress_bar(files.path.name, 1, parent_steps=1) as bar:
        if study.tuned:
            config, ensemble = search_fold(study, fold, executor, trial_count / (trial_count + 1))
        with open_progress_bar("fitting", 1, parent_steps=1 / (trial_count + 1)):
            bar.completed_steps = trial_count / (trial_count + 1)
            calls = [(fold, config, ensemble)]
            (summary,) = _reuse_result(files, config, ensemble) or executor.map(fit_fold, calls)
    run_bar(1)
    log_info("; ".join(filter(None, [summary, run_bar.remaining_time_text])))


def _build_search_record(config: Config, ensemble: EnsembleRecord | None) -> FitRecord:
    settings = config.to_flat_dict()
    best_settings = {name: settings[name] for name in config.search.space}
    record: FitRecord = {"trials": config.search.trials, "chosen": best_settings}
    if ensemble:
        record["ensemble"] = ensemble
    return record


def _identify_model(record: FitRecord) -> tuple[Any, ...]:
    """Return the parts of a search's `record` that determine the fold's model."""
    ensemble = record.get("ensemble")
    if not ensemble or len(ensemble["members"]) == 1:
        return (record.get("chosen"),)
    return ensemble["method"], [(entry["trial"], entry["weight"]) for entry in ensemble["members"]]


def _reuse_result(files: FoldFiles, config: Config, ensemble: EnsembleRecord | None) -> list[str]:
    """Keep the result if an extended search selected the same settings. Return its log lines."""
    if not files.result.exists():
        return []
    result, search_record = load_state(files.result), _build_search_record(config, ensemble)
    if _identify_model(result["record"]) != _identify_model(search_record):
        files.result.unlink()
        return []
    save_state(files.result, result | {"record": result["record"] | search_record})
    return [f"{files.path.name}: the search chose the same settings, so the model is kept"]


def create_fit_context(
    study: Study, fold: FoldName, config: Config, ensemble: EnsembleRecord | None
) -> tuple[FitContext, Path]:
    """Return the context of the fold's model, and the directory of all the fold's checkpoints."""
    split, files = study.get_split(fold), study.run.get_fold_files(fold)
    context = study.create_context(config, fold, split.train, split.validation)
    # An extended search may select other settings, which must not resume the old checkpoints.
    budgets = study.run.info.get("search_lengths")
    checkpoints = files.checkpoints / f"after-{budgets[-1]}" if budgets else files.checkpoints
    context = replace(context, checkpoints=checkpoints / "model", logs=files.path / "logs")
    if ensemble:
        context.ensemble = build_ensemble(study, fold, ensemble["method"], ensemble["members"])
    return context, checkpoints


def fit_fold(study: Study, fold: FoldName, config: Config, ensemble: EnsembleRecord | None) -> str:
    """Fit and save one fold's model and held-out predictions. Return a summary line."""
    start_time = read_task_clock()
    samples, split, files = study.samples, study.get_split(fold), study.run.get_fold_files(fold)
    context, classifier, ablations, validation = fit_with_validation(
        study, fold, *create_fit_context(study, fold, config, ensemble)
    )
    decision, ablation_states = fit_decisions(study, fold, config.decision, validation)
    context.record["ablation_decisions"] = ablation_states
    clinical = samples.cohort.clinical
    columns = get_feature_kinds(samples.table) if samples.is_table else None
    channels = None if samples.is_table else samples.get_images(config).pixels.shape[1]
    model = Model(config, samples.classes, columns, channels, classifier, decision)
    model.clinical = None if clinical is None else get_feature_kinds(clinical)
    model.detectors = Detectors.fit(replace(context, train=split.train))
    member_paths = [m.pretrained_path for m in context.ensemble.members] if context.ensemble else []
    member_paths += context.candidate_weights.values()
    model.save(files.model, *member_paths, context.weights, context.provider_weights)
    result: dict[str, Any] = {"validation": validation.to_state()} if validation else {}
    summary = f"{files.path.name}: fitted on {len(context.train)} samples"
    if losses := format_latest_losses(context.record.get("curves", {})):
        summary += f", {losses}"
    if len(split.test):
        outputs = result["raw_outputs"] = model.predict_raw_outputs(samples, split.test)
        predictions = Predictions.from_raw_outputs(samples, split.test, outputs, decision)
        result |= predictions.to_state()
        y_true = samples.y_true[samples.get_cases(split.test).first_rows]
        score = config.task.format_score(
            y_true, predictions.case_predicted, predictions.case_outputs
        )
        summary += f", held-out {score}"
        for name, ablation in ablations.items():
            result[name] = ablation.predict_outputs(samples, split.test)
        if provider := classifier.mask_provider:
            from medswarm.experiment.pipeline.masks.scoring import score_masks

            result["masks"] = score_masks(provider, context, split.test)
        if len(study.splits) > 1:
            result["probe"] = predict_probe(samples, {MAIN_MODEL: classifier, **ablations})
    elif config.task.has_class_logits:
        indices = sample_stratified_rows(samples.labels[context.train], _CHECK_ROW_COUNT, 0)
        rows = context.train[indices]
        y_pred, labels = model.predict(samples, rows).predicted, samples.labels[rows]
        gain = np.sum(y_pred == labels) - np.bincount(labels).max()
        context.record["gain_over_commonest"] = float(gain / len(rows))
    record: dict[str, Any] = {"curves": {}, "device": describe_device(config.device)}
    record |= {**context.record, **(_build_search_record(config, ensemble) if study.tuned else {})}
    record |= {"seconds": read_task_clock() - start_time, "train_size": len(context.train)}
    save_state(files.result, result | {"record": record})
    shutil.rmtree(files.checkpoints, ignore_errors=True)
    return summary
