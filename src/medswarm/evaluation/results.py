"""The results of a finished run: the input of the report and of a comparison."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import pandas as pd

from medswarm.evaluation.formatting import Estimate, get_estimate, get_task, mark_measurements
from medswarm.evaluation.statistics.summary import get_case_metrics
from medswarm.metrics.schema import RunMetrics
from medswarm.models.fit_record import EnsembleRecord, FitRecord
from medswarm.tasks.base import Task


@dataclass
class RunResults:
    name: str  # may be a path, so the report omits it
    config: dict[str, Any]  # resolved settings, nested by section
    kind: Literal["images", "table"]
    is_tuned: bool
    split: Literal["cross-validation", "site", "hold-out", "fixed", "external"]
    total_folds: int  # over all repeats, whether run or not
    predictions: pd.DataFrame
    cases: pd.DataFrame  # like `predictions`, with one row per case and the case id in `id`
    metrics: RunMetrics
    model_sentences: list[str] = field(default_factory=list)  # from the stages' `describe`
    audit: dict[str, Any] = field(default_factory=dict)
    # Columns: fold, trial, state, fitness, seconds, error, a column per searched setting, and
    # epochs, latency, parameters and chosen
    trials: pd.DataFrame = field(default_factory=pd.DataFrame)
    fold_records: dict[int, FitRecord] = field(default_factory=dict)
    ensembles: dict[str, EnsembleRecord] = field(default_factory=dict)  # by fold, or "final"
    all_features: dict[str, Any] | None = None  # pooled metrics of the head with no selection
    statistics: dict[str, Any] = field(default_factory=dict)  # cohort and model statistics
    versions: dict[str, str] = field(default_factory=dict)

    def mark_units(self) -> Self:
        """Return a copy for display, whose scores in the label's unit are `Measurement`s."""
        metrics = mark_measurements(self.metrics, self.task)
        return replace(
            self, metrics=metrics, all_features=mark_measurements(self.all_features, self.task)
        )

    @property
    def training_seconds(self) -> float:
        return float(sum(record["seconds"] for record in self.fold_records.values()))

    @property
    def task(self) -> Task:
        return get_task(self.metrics)

    @property
    def case_metrics(self) -> RunMetrics:
        """The metrics of `cases`."""
        return get_case_metrics(self.metrics)

    @property
    def disagreement(self) -> float | None:
        """The disagreement between the fold models, or None if `metrics` predates it."""
        return self.metrics.get("fold_disagreement")

    @property
    def smallest_group(self) -> int:
        return self.config["report"]["smallest_group"]

    def get_fold_name(self, fold: int | str) -> str:
        """Return the display name of `fold`, which is its site's name in a split by site."""
        if fold == "final":
            return "Final model"
        sites = sorted(self.audit.get("sites", ())) if self.split == "site" else []
        return f"Site {sites[int(fold)]}" if sites else f"Fold {fold}"

    @property
    def reportable_folds(self) -> list[str]:
        """The folds whose scores may be shown. A very small site could identify a patient."""
        sizes = self.cases.groupby("fold")["group"].nunique()
        min_size = self.smallest_group if self.split == "site" else 0
        return [str(fold) for fold, size in sizes.items() if size >= min_size]

    def get_fold_scores(self, metric: str) -> dict[str, float]:
        return {fold: scores[metric] for fold, scores in self.case_metrics["per_fold"].items()}

    def get_estimates(self, metrics: Iterable[str]) -> list[Estimate]:
        return [get_estimate(self.case_metrics, metric) for metric in metrics]
