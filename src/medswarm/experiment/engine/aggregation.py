"""Aggregates fold results into predictions.csv, metrics.json, trials.csv and the report."""

import json
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medswarm.data.audit.cohort_audit import Audit
from medswarm.diagnostics import Diagnostic, serialize_diagnostics
from medswarm.evaluation.formatting import (
    beats_baseline,
    check_targets,
    collect_warnings,
    quote_names,
)
from medswarm.evaluation.report.misclassifications import write_misclassifications
from medswarm.evaluation.report.report_page import write_report
from medswarm.evaluation.results import RunResults
from medswarm.evaluation.statistics.summary import (
    compare_sources,
    get_case_metrics,
    summarize_predictions,
)
from medswarm.experiment.engine.report_inputs import collect_inputs, get_profile_path
from medswarm.experiment.engine.study import Study
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.decisions import read_ablation_decision, summarize_thresholds
from medswarm.experiment.runs.held_out import (
    PredictionFrames,
    Predictions,
    build_prediction_frames,
    from_patient_table,
    to_patient_table,
)
from medswarm.experiment.runs.probe import MAIN_MODEL, read_disagreements
from medswarm.experiment.runs.run import FINAL, Run
from medswarm.experiment.search.trial_model import get_selected_trial
from medswarm.experiment.search.trials import read_trials
from medswarm.metrics.schema import RunMetrics
from medswarm.models.fit_record import EnsembleRecord, FitRecord
from medswarm.progress import emit_diagnostics
from medswarm.storage.atomic import write_json
from medswarm.storage.safe_csv import write_csv
from medswarm.storage.state import load_state, save_state

_TRIAL_COLUMNS = ["fold", "trial", "state", "fitness", "seconds"]
_TRIAL_COSTS = ["epochs", "latency", "parameters"]
_ABLATIONS = ("all_features", "images", "clinical", "true_masks")


def compute_metrics(
    run: Run, frames: PredictionFrames, samples: Samples, audit: Audit
) -> RunMetrics:
    """Compute the metrics of a run's held-out predictions."""
    config = run.config
    get_metrics = partial(
        summarize_predictions,
        positive=run.info["positive"],
        patients_known=samples.cohort.has_patients,
        folds_per_repeat=run.info["folds"] // config.folds.repeats,
        seed=config.seed,
        task=config.task,
        disagreement=read_disagreements(run).get(MAIN_MODEL),
    )
    metrics = get_metrics(frames.samples, overlap=audit.overlap, by_vote=not samples.per)
    if len(frames.cases) < len(frames.samples):
        overlap = samples.case_ids[np.isin(samples.ids, audit.overlap)]
        metrics["per_patient"] = get_metrics(frames.cases, overlap=overlap) | {"unit": samples.per}
        metrics["shares_case_answer"] = build_classifier(config, samples.is_table).predicts_cases
    if samples.cohort.independent and not samples.cohort.has_patients:
        metrics["independent"] = True
    if config.decision.coverage is not None:
        metrics["coverage_target"] = config.decision.coverage
    missed_targets = check_targets(config.decision, get_case_metrics(metrics))
    candidates: Any = {"diagnostics": serialize_diagnostics([*missed_targets, *audit.diagnostics])}
    metrics["diagnostics"] = serialize_diagnostics(
        collect_warnings(get_case_metrics(metrics) | candidates)
    )
    return metrics | summarize_thresholds(run, config)


def _exclude_collapsed_final(run: Run, metrics: RunMetrics) -> list[Diagnostic]:
    """Mark the final model unusable if it underfits while the fold models beat the baseline."""
    path = run.get_fold_files(FINAL).result
    result = load_state(path) if path.exists() else {"record": {}}
    if (gain := result["record"].get("gain_over_commonest")) is None:
        return []
    folds_gain = metrics["pooled"]["accuracy"] - metrics["baseline"]["accuracy"]
    if gain > folds_gain / 4 or not beats_baseline(metrics, "accuracy"):
        return []
    save_state(path, result | {"record": result["record"] | {"collapsed": True}})
    metrics |= summarize_thresholds(run, run.config)
    message = (
        "The final model did little or no better than the commonest class, though the folds' "
        "models did. New data gets the mean of the folds' models instead."
    )
    return [Diagnostic("final_model_collapsed", message, severity="warning")]


def write_outputs(study: Study, audit: Audit) -> None:
    run, samples = study.run, study.samples
    parts: dict[str, list[PredictionFrames]] = defaultdict(list)
    for fold in run.list_finished_folds():
        result, rows = load_state(run.get_fold_files(fold).result), study.splits[fold].test
        ablations = [name for name in _ABLATIONS if name in result]
        read_decision = partial(read_ablation_decision, run, study.config, fold, result["record"])
        outputs = {
            n: Predictions.from_raw_outputs(samples, rows, result[n], read_decision(n))
            for n in ablations
        }
        for name, output in {"model": Predictions.from_state(result), **outputs}.items():
            parts[name].append(build_prediction_frames(samples, audit.groups, fold, rows, output))
    count = len(parts["model"])
    complete_folds = {
        name: PredictionFrames.concatenate(item)
        for name, item in parts.items()
        if len(item) == count
    }
    frames = complete_folds.pop("model")
    metrics = compute_metrics(run, frames, samples, audit)
    if all_features := complete_folds.pop("all_features", None):
        metrics["all_features"] = get_case_metrics(
            compute_metrics(run, all_features, samples, audit)
        )["pooled"]
    if study.classifier.mask_provider:
        from medswarm.experiment.engine.mask_results import write_mask_scores

        true_masks = complete_folds.pop("true_masks", None)
        cases = frames.cases, None if true_masks is None else true_masks.cases
        metrics["segmentation"] = write_mask_scores(study, audit.groups, *cases)
    if complete_folds:
        ablation_cases = {name: item.cases for name, item in complete_folds.items()}
        disagreements = read_disagreements(run) | {"both": metrics["fold_disagreement"]}
        options = run.info["positive"], study.config.seed, samples.task, disagreements
        metrics["sources"] = compare_sources(frames.cases, ablation_cases, *options)
    collapse = _exclude_collapsed_final(run, metrics)
    metrics["diagnostics"][:0] = serialize_diagnostics(collapse)
    results = build_results(run, frames, metrics)
    write_csv(run.path / "trials.csv", results.trials.drop(columns=_TRIAL_COSTS))
    write_evaluation(run, results, samples, audit, run.path)
    emit_diagnostics([*check_targets(study.config.decision, get_case_metrics(metrics)), *collapse])


def write_evaluation(
    run: Run, results: RunResults, samples: Samples, audit: Audit, directory: Path
) -> None:
    write_csv(directory / "predictions.csv", results.predictions)
    write_csv(directory / "patients.csv", to_patient_table(results.cases))
    write_json(directory / "metrics.json", results.metrics)
    statistics = collect_inputs(run, results, samples, audit)
    if directory == run.path:
        write_json(get_profile_path(run), statistics["profile"])
    write_report(replace(results, statistics=statistics), directory)
    images, index = samples.get_images_or_none(run.config), pd.Index(samples.ids)
    get_pixels = None if images is None else lambda name: images.pixels[index.get_loc(name)]
    outlines = []
    if "segmentation" in results.metrics:
        from medswarm.experiment.engine.mask_results import render_worst_outlines

        outlines = render_worst_outlines(run, samples)
    write_misclassifications(
        results.predictions, get_pixels, directory / "cases.html", results.task, outlines
    )


def load_results(run: Run) -> RunResults:
    """Load a run's results. Format 1 has no patients.csv, and was scored per sample."""
    samples = run.predictions
    cases = from_patient_table(run.patients) if (run.path / "patients.csv").exists() else samples
    return build_results(run, PredictionFrames(samples, cases), run.metrics)


def build_results(run: Run, frames: PredictionFrames, metrics: RunMetrics) -> RunResults:
    config, folds = run.config, run.list_finished_folds()
    records = {fold: load_state(run.get_fold_files(fold).result)["record"] for fold in folds}
    trials = _build_trial_table(run, [*folds, FINAL])
    for fold, record in records.items():
        record["seconds"] += float(trials["seconds"][trials["fold"] == str(fold)].sum())
        record["seconds"] += record["ensemble"]["seconds"] if "ensemble" in record else 0
    return RunResults(
        name=str(run.path),
        config=asdict(config),
        kind=run.info["kind"],
        is_tuned=run.info["tuned"],
        split=run.info["split"],
        total_folds=run.info["folds"],
        predictions=frames.samples,
        cases=frames.cases,
        metrics=metrics,
        model_sentences=[
            *build_classifier(config, run.info["kind"] == "table").describe(),
            *(
                f"Training used the authors' own {parameter} ({quote_names(names)})."
                for parameter, names in run.info.get("extensions", {}).items()
            ),
        ],
        audit=run.info["audit"],
        trials=trials,
        fold_records=records,
        ensembles=_collect_ensembles(run, records),
        all_features=metrics.get("all_features"),
        versions=run.info["versions"],
    )


def _collect_ensembles(run: Run, records: dict[int, FitRecord]) -> dict[str, EnsembleRecord]:
    """Return the ensembles in the folds' `records` and in that of the final model."""
    all_records = {str(fold): record for fold, record in records.items()}
    if run.info["tuned"] and (path := run.get_fold_files(FINAL).result).exists():
        all_records[FINAL] = load_state(path)["record"]
    return {fold: entry["ensemble"] for fold, entry in all_records.items() if "ensemble" in entry}


def _build_trial_table(run: Run, folds: list[Any]) -> pd.DataFrame:
    rows = []
    for fold in folds:
        trials = list(read_trials(run.get_fold_files(fold).trials).values())
        has_result = any(trial.state == "complete" for trial in trials)
        best_trial = get_selected_trial(trials) if has_result else None
        for trial in trials:
            fitness = np.nan if trial.fitness is None else trial.fitness
            values = str(fold), trial.number, trial.state, fitness, round(trial.seconds, 3)
            row = dict(zip(_TRIAL_COLUMNS, values, strict=True))
            for name, value in trial.settings.items():
                row[name] = json.dumps(value) if isinstance(value, list | tuple) else value
            row |= {"error": trial.error, "chosen": trial is best_trial}
            rows.append(row | {name: getattr(trial, name) for name in _TRIAL_COSTS})
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_TRIAL_COLUMNS + _TRIAL_COSTS)
    return frame.astype(dict.fromkeys(_TRIAL_COSTS, float))
