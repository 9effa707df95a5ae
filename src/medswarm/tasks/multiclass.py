"""Multiclass classification: each case has exactly one of K classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from medswarm.errors import ConfigError, format_list
from medswarm.metrics.bootstrap import Resamples
from medswarm.metrics.levels import compute_multiclass_metrics
from medswarm.metrics.predictions import create_scorer
from medswarm.metrics.schema import LevelMetrics
from medswarm.metrics.scoring import MetricScorer, Predictions, Scorer
from medswarm.metrics.selective import SET_SEPARATOR
from medswarm.tasks.class_decision import ClassDecision, fit_class_decision, softmax
from medswarm.tasks.classification import MIN_PROBABILITY, ClassificationTask
from medswarm.tasks.decision import Array, Decision
from medswarm.tasks.decision_settings import DecisionSettings

if TYPE_CHECKING:
    from torch import Tensor


class MulticlassTask(ClassificationTask):
    """`y_true` [N] holds class indices. The activation is softmax, and the loss cross-entropy."""

    name = "classes"
    decision_type: ClassVar[type[Decision]] = ClassDecision
    has_constant_default_decision = True
    is_single_label = True

    def get_classes(self, samples: pd.DataFrame, names: Sequence[str] | None) -> list[str]:
        return list(names or sorted(samples["label"].unique()))

    def parse_labels(self, labels: pd.Series, classes: list[str]) -> np.ndarray:
        return pd.Index(classes).get_indexer(labels).astype(np.int64)

    def format_labels(self, y_true: np.ndarray, classes: list[str]) -> np.ndarray:
        return np.array(classes, dtype=object)[y_true]

    def score_samples(self, y_true: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return outputs[np.arange(len(y_true)), y_true]

    def get_strata(self, samples: pd.DataFrame, y_true: np.ndarray) -> np.ndarray:
        return y_true

    def build_targets(self, y_true: np.ndarray, class_count: int) -> np.ndarray:
        return np.eye(class_count)[y_true]

    def compute_outputs(self, logits: Array, xp: Any) -> Array:
        return softmax(logits, xp)

    def compute_logits(self, outputs: Array, xp: Any) -> Array:
        return xp.log(outputs.clip(MIN_PROBABILITY))

    def compute_prior_logits(self, targets: np.ndarray) -> np.ndarray:
        return self.compute_logits(targets.mean(0), np)

    def compute_loss(self, logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        # On a few hundred rows, the input checks of SciPy's log_softmax take most of its time.
        shifted = logits - logits.max(1, keepdims=True)
        exponentials = np.exp(shifted)
        totals = exponentials.sum(1, keepdims=True)
        return -(targets * (shifted - np.log(totals))).sum(), exponentials / totals - targets

    def compute_torch_loss(self, logits: Tensor, y_true: Tensor, smoothing: float = 0) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, y_true, label_smoothing=smoothing)

    def check_decision(
        self, settings: DecisionSettings, classes: list[str], positive_index: int | None
    ) -> None:
        if settings.coverage and (names := [name for name in classes if SET_SEPARATOR in name]):
            raise ConfigError(
                f"decision.coverage separates the classes of a set by '{SET_SEPARATOR}', which "
                f"occurs in {format_list(names)}: rename the class with data.classes."
            )
        if settings.has_target and positive_index is None:
            raise ConfigError(
                f"The threshold needs a positive class: set --data.positive to one of "
                f"{format_list(classes)}."
                if len(classes) == 2
                else "decision.sensitivity and decision.specificity need two classes, but got "
                f"{len(classes)}: merge them with data.classes."
            )

    def fit_decision(
        self,
        settings: DecisionSettings,
        y_true: np.ndarray,
        outputs: np.ndarray,
        positive_index: int | None,
    ) -> Decision:
        return fit_class_decision(settings, y_true, outputs, positive_index)

    def select_explained_outputs(self, outputs: np.ndarray, decision: Decision) -> list[int]:
        return decision.predict(outputs).tolist()

    def create_scorer(
        self, predictions: Predictions, positive_index: int | None, groups: np.ndarray | None = None
    ) -> MetricScorer:
        return Scorer(*predictions, positive_index)

    def create_curve_scorers(self, frame: pd.DataFrame, positive: str | None) -> list[Scorer]:
        return [create_scorer(frame, positive)]

    def compute_metrics(
        self, frame: pd.DataFrame, scorer: Any, resamples: Resamples
    ) -> LevelMetrics:
        return compute_multiclass_metrics(frame, scorer, resamples, self.metric_names)


MULTICLASS = MulticlassTask()  # the default task
