"""Applies new `decision` settings to the finished folds of a run."""

import shutil
from dataclasses import asdict
from typing import Any

from medswarm.errors import DamagedFileError
from medswarm.experiment.config.run_config import Config, flatten
from medswarm.experiment.engine.executors import open_executor
from medswarm.experiment.engine.fold_runner import create_fit_context, fit_fold
from medswarm.experiment.engine.inner_validation import (
    ValidationOutputs,
    fit_decisions,
    fit_inner_models,
    fit_with_validation,
    has_out_of_fold_outputs,
)
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.migrations import format_2
from medswarm.experiment.runs.held_out import Predictions
from medswarm.experiment.runs.run import FINAL
from medswarm.experiment.runs.saved_model import Model
from medswarm.progress import log_info
from medswarm.storage.state import load_state, save_state

# Set in a fold's result while its model file may hold another decision than its predictions.
_PENDING_KEY = "is_decision_pending"
# A model file has placeholders or outdated values for these settings, and no search selects them.
_RUN_LEVEL_SETTINGS = (
    *("decision.", "data.subgroups", "folds."),
    *("model.pretrained", "segmenter.pretrained", "augment.albumentations"),
)


def _load_stored_config(study: Study, fold: FoldName) -> Config:
    state = load_state(study.run.get_fold_files(fold).model)
    return Config().with_overrides(format_2.migrate_settings(flatten(state["config"])))


def load_outdated_results(study: Study) -> dict[FoldName, dict[str, Any]]:
    """Return the results of the finished folds whose decision has other settings than `study`."""
    folds: list[FoldName] = [*range(len(study.splits)), FINAL]
    results = {}
    for fold in folds:
        try:
            result = load_state(study.run.get_fold_files(fold).result)
            settings = _load_stored_config(study, fold).decision
        except (DamagedFileError, FileNotFoundError):
            continue  # `run_folds` fits it
        if result.get(_PENDING_KEY) or settings != study.config.decision:
            results[fold] = result
    return results


def _lacks_validation(study: Study, result: dict[str, Any]) -> bool:
    return study.validates_decision and not result.get("validation")


def needs_new_model(study: Study, fold: FoldName, result: dict[str, Any]) -> bool:
    """Return whether the missing validation outputs come from the fit of the fold's model."""
    return _lacks_validation(study, result) and len(study.get_inner_splits(fold)) == 1


def check_decisions(study: Study, results: dict[FoldName, dict[str, Any]]) -> None:
    """Raise the errors of `update_decisions` that need no training to detect. Write nothing."""
    for fold, result in results.items():
        if _lacks_validation(study, result):
            study.get_inner_splits(fold)
        else:
            fit_decisions(study, fold, study.config.decision, ValidationOutputs.from_result(result))


def update_decisions(study: Study) -> None:
    """Refit the outdated decisions, after the fits for any missing validation outputs."""
    results = load_outdated_results(study)
    missing_folds = [fold for fold, result in results.items() if _lacks_validation(study, result)]
    for fold, result in results.items():
        if fold not in missing_folds:
            _replace_decision(study, fold, result)
    if not missing_folds:
        return
    log_info(f"The run has no inner validation predictions for {len(missing_folds)} models yet.")
    rows = study.get_split(missing_folds[0]).train
    study.classifier.prepare(study.create_context(study.config, missing_folds[0], rows, None))
    with open_executor(study) as executor:
        executor.run_drivers(
            lambda fold: log_info(*executor.map(validate_fold, [(fold,)])), missing_folds
        )


def validate_fold(study: Study, fold: FoldName) -> str:
    """Fit what the fold's decision needs, and then that decision. Return a summary line."""
    files, config = study.run.get_fold_files(fold), study.config
    result = load_state(files.result)
    if study.tuned:
        selected = config.find_differences(_load_stored_config(study, fold)).items()
        config = config.with_overrides(
            {name: value for name, value in selected if not name.startswith(_RUN_LEVEL_SETTINGS)}
        )
    ensemble = result["record"].get("ensemble")
    if needs_new_model(study, fold, result):
        files.result.unlink()  # it must not outlive its model
        return fit_fold(study, fold, config, ensemble)
    context, checkpoints = create_fit_context(study, fold, config, ensemble)
    fit = fit_with_validation if has_out_of_fold_outputs(context) else fit_inner_models
    validation = fit(study, fold, context, checkpoints).validation
    assert validation is not None
    _replace_decision(study, fold, result | {"validation": validation.to_state()})
    shutil.rmtree(files.checkpoints, ignore_errors=True)
    return f"{files.path.name}: predicted its inner validation data, and kept its model"


def _replace_decision(study: Study, fold: FoldName, result: dict[str, Any]) -> None:
    """Rewrite the decision in the fold's model file, and the held-out predictions in `result`."""
    files, settings = study.run.get_fold_files(fold), study.config.decision
    validation = ValidationOutputs.from_result(result)
    decision, ablation_states = fit_decisions(study, fold, settings, validation)
    result["record"]["ablation_decisions"] = ablation_states
    if len(rows := study.get_split(fold).test):
        if "raw_outputs" not in result:
            model = Model.load(files.model, study.config.device)
            result["raw_outputs"] = model.predict_raw_outputs(study.samples, rows)
        result |= Predictions.from_raw_outputs(
            study.samples, rows, result["raw_outputs"], decision
        ).to_state()
    save_state(files.result, result | {_PENDING_KEY: True})
    state = load_state(files.model)
    state["config"]["decision"], state["decision"] = asdict(settings), decision.to_state()
    save_state(files.model, state)
    result.pop(_PENDING_KEY, None)
    save_state(files.result, result)
