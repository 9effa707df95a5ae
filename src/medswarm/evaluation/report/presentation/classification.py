"""The presentation of multiclass, multilabel and ordinal results."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from medswarm.evaluation import formatting
from medswarm.evaluation.formatting import (
    beats_baseline,
    format_interval,
    format_number,
    format_percent,
    quote_names,
)
from medswarm.evaluation.report.presentation.base import CasesPage, Presentation
from medswarm.evaluation.report.references import cite
from medswarm.evaluation.results import RunResults
from medswarm.metrics.schema import RunMetrics
from medswarm.metrics.scoring import METRIC_NAMES, ORDINAL_METRIC_TITLES, Predictions

CLASS_COLUMN = "True class"  # of a cohort profile; Table 1 has a column per class instead
_MIN_FAVOURABLE_AUROC = 0.7
_RATE_METRICS = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision")
_CONSOLE_METRICS = (*ORDINAL_METRIC_TITLES, *_RATE_METRICS, "f1", "mcc", "auroc", "mse")


def describe_threshold(results: RunResults) -> str:
    """Return one sentence, or "" for metrics that were stored without a threshold."""
    if "threshold" not in results.metrics:
        return ""
    threshold, positive = results.metrics["threshold"], results.metrics["positive"]
    if isinstance(threshold, dict):
        return "The thresholds are tabulated with the scores."
    if threshold is None:
        return "The predicted class was the most probable one."
    subject = "A class" if positive is None else quote_names([positive])
    rule = f"{subject} was predicted where its probability reached the threshold"
    cutoffs = sorted(results.metrics["fold_thresholds"].values())
    final_text = format_number(threshold)
    if results.split == "external" or set(cutoffs) == {threshold}:
        return f"{rule} of {final_text}."
    fold_range = format_interval([cutoffs[0], cutoffs[-1]] if len(cutoffs) > 1 else cutoffs)
    return f"{rule}, which was {fold_range} in the folds and is {final_text} for new data."


class ClassificationPresentation(Presentation):
    table_metrics = METRIC_NAMES
    run_metrics = ("accuracy", "sensitivity", "specificity", "auroc")
    plot_metrics = ("accuracy", "f1", "auroc")
    definitions: ClassVar[Mapping[str, str]] = {
        "Accuracy": "The share of right answers. Balanced accuracy counts every class equally.",
        "Sensitivity": "The share of a class that is found.",
        "Specificity": "The share of the rest that is rightly cleared.",
        "Precision, NPV": "How often a positive answer is right, and how often a negative one is.",
        "F1": "The harmonic mean of precision and sensitivity.",
        "MCC": "The correlation of the answers with the truth, where 0 is chance.",
        "AUROC, AUPRC": "The areas under the ROC and precision-recall curves. AUROC 0.5 is chance.",
        "MSE, Brier score, log loss": "How far the probabilities are from the truth. "
        "Lower is better.",
        "Calibration error": "The mean gap between stated probability and outcome. "
        "Lower is better.",
        "Undefined": "There is nothing to divide by, as for the precision of a class never called.",
    }
    interval_method = (
        "Wilson intervals at the effective sample size, widened for skewness (on a log scale for "
        "log loss)"
    )
    discrimination_title = "the AUROC"
    gain_title = "AUROC"
    gain_article = "an"
    sources_note = (
        "Lower log loss is better. All use one operating point: any calibration and threshold "
        "follow the same rule."
    )
    label_settings = "data.label and data.classes"
    table_1_heading = "Table 1: the cohort by class"
    subgroup_count_title = "Positive"
    small_subgroup_unit = "of some class"
    importance_column = "log_loss_rise"
    importance_label = "Rise in held-out log-loss when shuffled"
    shap_label = "Added to the probability of “{}”"
    cases_page = CasesPage(
        "Worst mistakes",
        "The most confident mistakes",
        "These gave the true class the least probability. Look for wrong labels, artefacts and "
        "unusual cases.",
        "No held-out sample was classified wrongly.",
    )
    prediction_topic = "How predictions were calculated, and at which threshold"
    calibration_topic = "Calibration and clinical usefulness"
    calibration_table = "decision_curve"

    def get_console_metrics(self, metrics: RunMetrics) -> tuple[str, ...]:
        return tuple(name for name in _CONSOLE_METRICS if name in metrics["pooled"])

    def get_card_metrics(self, results: RunResults) -> tuple[str, ...]:
        is_binary = results.case_metrics["positive"] is not None
        names = ("sensitivity", "specificity") if is_binary else ("balanced_accuracy", "f1")
        return results.task.primary_metrics or ("accuracy", *names, "auroc")

    def get_subgroup_metrics(self, metrics: RunMetrics) -> tuple[str, ...]:
        is_binary = metrics["positive"] is not None
        names = ("sensitivity", "specificity") if is_binary else ("balanced_accuracy",)
        return ("accuracy", *names, "auroc")

    def build_headline(self, metrics: RunMetrics) -> tuple[str, bool]:
        baseline = f"always answering “{metrics['baseline']['class']}”"
        scores = metrics["pooled"]
        intervals: dict[str, Any] = metrics["intervals"]
        if intervals["balanced_accuracy"] is None:
            noun = formatting.get_case_noun(metrics)
            return f"These held-out {noun}s are too few or too alike to judge the model.", False
        if "kappa" in scores and beats_baseline(metrics, "kappa"):
            kappa, is_favourable = format_number(scores["kappa"]), intervals["kappa"][0] >= 0.4
            return (
                f"The model's grades follow the true ones, with a kappa of {kappa}.",
                is_favourable,
            )
        if beats_baseline(metrics, "accuracy"):
            return f"The model is more accurate than {baseline}.", True
        if beats_baseline(metrics, "auroc"):
            auroc = format_number(scores["auroc"])
            text = f"The model tells the classes apart, with an AUROC of {auroc}."
            text += f" At its threshold, it is not clearly more accurate than {baseline}."
            return text, intervals["auroc"][0] >= _MIN_FAVOURABLE_AUROC
        if beats_baseline(metrics, "balanced_accuracy"):
            return (
                f"The model beats chance, but is not clearly more accurate than {baseline}.",
                False,
            )
        return f"The model is not clearly better than {baseline}.", False

    def describe_scores(self, metrics: RunMetrics) -> Iterator[str]:
        scores, positive = metrics["pooled"], metrics["positive"]
        if scores["accuracy"] is None:  # every finding is too rare to be scored
            return
        accuracy, baseline = map(
            format_percent, (scores["accuracy"], metrics["baseline"]["accuracy"])
        )
        text = f"On {formatting.describe_test_set(metrics)}, it was right {accuracy} of the time"
        yield f"{text}; always giving the commonest answer is right {baseline} of the time."
        if positive is None:
            rows = {name: row for name, row in metrics["per_class"].items() if row["samples"]}
            recalls = {name: r for name in rows if (r := rows[name]["sensitivity"]) is not None}
            if len(set(recalls.values())) > 1:
                name, recall = min(recalls.items(), key=lambda item: item[1])
                yield f"Its weakest class is “{name}”, of which it found {format_percent(recall)}."
        elif scores["balanced_accuracy"] is not None:
            tpr, fpr = (
                format_percent(scores["sensitivity"]),
                format_percent(1 - scores["specificity"]),
            )
            recall_text = f"It found {tpr} of the “{positive}” {formatting.get_case_noun(metrics)}s"
            yield f"{recall_text}, and raised a false alarm on {fpr} of the others."
        if patients := metrics["per_patient"]:
            accuracy = format_percent(patients["pooled"]["accuracy"])
            count = formatting.format_count(patients["groups"], "patient")
            yield f"With one answer per patient, it was right for {accuracy} of {count}."

    def describe_scope(self, metrics: RunMetrics) -> str:
        if "too_rare" in metrics:
            return "Each score is the mean over the findings, with equal weight."
        if metrics["positive"] is not None:
            return f"The positive class is “{metrics['positive']}”."
        return (
            "Sensitivity, specificity, precision, NPV, F1, AUROC and AUPRC are macro averages: "
            "each class against the rest, with equal weight."
        )

    def describe_baseline(self, metrics: RunMetrics) -> str:
        if "too_rare" in metrics:
            return "The baseline gives each finding its commoner answer."
        return f"The baseline always answers “{metrics['baseline']['class']}”, the commonest class."

    def describe_labels(self, results: RunResults) -> str:
        classes = [quote_names([name]) for name in results.metrics["classes"]]
        return f"labelled {', '.join(classes[:-1])} or {classes[-1]}"

    def describe_decision(self, results: RunResults) -> Iterator[str]:
        decision = results.config["decision"]
        if decision["calibrate"]:
            text = (
                "Probabilities were calibrated on inner validation data (temperature and offsets)."
            )
            yield cite(text, "temperature_scaling")
        for target in ("sensitivity", "specificity"):
            if decision[target] is not None:
                goal = f"{100 * decision[target]:g}% {target}"
                yield f"The threshold was chosen for {goal} on inner validation data."
        yield from filter(None, [describe_threshold(results)])
        if coverage := decision.get("coverage"):
            yield (
                f"Conformal prediction sets were calibrated for {100 * coverage:g}% coverage on "
                "inner validation data."
            )

    def describe_analyses(self, results: RunResults) -> Iterator[str]:
        if results.case_metrics["pooled"]["auroc"] is not None:
            text = "Calibration was measured by the slope and intercept of logistic recalibration."
            yield cite(text, "logistic_recalibration")
            text = "Clinical usefulness was measured by net benefit, in a decision curve."
            yield cite(text, "decision_curve")

    def build_outcome_columns(
        self, labels: np.ndarray, y_true: np.ndarray, classes: list[str]
    ) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        masks = y_true.T == 1 if y_true.ndim > 1 else y_true == np.arange(len(classes))[:, None]
        return pd.DataFrame({CLASS_COLUMN: labels}, dtype=object), dict(
            zip(classes, masks, strict=True)
        )

    def find_errors(self, predictions: Predictions) -> np.ndarray:
        y_true, y_pred, _ = predictions
        return (np.abs(y_true - y_pred) > 0).reshape(len(y_true), -1).any(axis=1)

    def deduplicate_errors(self, errors: pd.DataFrame) -> pd.DataFrame:
        return errors.drop_duplicates("id")

    def describe_case(self, row: Mapping[Any, Any], score: float) -> list[str]:
        return [
            f"Is “{row['label']}”, called “{row['predicted']}”.",
            f"True class given {format_percent(score)}.",
        ]
