"""Base classes of the tasks whose outputs are class probabilities."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from medswarm.metrics.predictions import get_class_names
from medswarm.metrics.scoring import METRIC_NAMES, MetricScorer, Predictions
from medswarm.metrics.training_noise import measure_disagreement
from medswarm.tasks.base import Task
from medswarm.tasks.decision import Array

if TYPE_CHECKING:
    from torch import Tensor

MIN_PROBABILITY = 1e-5


def sigmoid(logits: Array, xp: Any) -> Array:
    return 1 / (1 + xp.exp(-logits.clip(-80, 80)))


def logit(probabilities: Array, xp: Any) -> Array:
    return xp.log(probabilities.clip(MIN_PROBABILITY) / (1 - probabilities).clip(MIN_PROBABILITY))


class ClassificationTask(Task):
    """A task with the columns `label`, `predicted` and one `p_<class>` per class."""

    output_name = "probabilities"
    metric_names: ClassVar[tuple[str, ...]] = METRIC_NAMES
    gain_metrics = ("auroc", "accuracy", "balanced_accuracy", "log_loss")
    loss_metric = "log_loss"
    measure_disagreement = staticmethod(measure_disagreement)

    @abstractmethod
    def parse_labels(self, labels: pd.Series, classes: list[str]) -> np.ndarray:
        """Encode a column of label strings."""

    @abstractmethod
    def format_labels(self, y_true: np.ndarray, classes: list[str]) -> np.ndarray:
        """Invert `parse_labels`."""

    def encode_labels(self, samples: pd.DataFrame, classes: list[str]) -> np.ndarray:
        return self.parse_labels(samples[self.label_column], classes)

    def get_logit_count(self, class_count: int) -> int:
        return class_count

    def build_label_columns(self, y_true: np.ndarray, classes: list[str]) -> dict[str, np.ndarray]:
        return {"label": self.format_labels(y_true, classes)}

    def build_output_columns(
        self, outputs: np.ndarray, y_pred: np.ndarray, classes: list[str]
    ) -> dict[str, np.ndarray]:
        probabilities = {f"p_{name}": outputs[:, index] for index, name in enumerate(classes)}
        return {"predicted": self.format_labels(y_pred, classes), **probabilities}

    def read_predictions(self, frame: pd.DataFrame) -> Predictions:
        classes = get_class_names(frame)
        y_true, y_pred = (self.parse_labels(frame[key], classes) for key in ("label", "predicted"))
        return y_true, y_pred, frame[[f"p_{name}" for name in classes]].to_numpy(float)

    def create_frame_scorer(
        self, frame: pd.DataFrame, positive: str | None, is_subset: bool = False
    ) -> MetricScorer:
        positive_index = None if positive is None else get_class_names(frame).index(positive)
        groups = None if is_subset else frame["group"].to_numpy()
        return self.create_scorer(self.read_predictions(frame), positive_index, groups)

    def format_score(self, y_true: np.ndarray, y_pred: np.ndarray, outputs: np.ndarray) -> str:
        return f"accuracy {np.mean((y_pred == y_true)[~np.isnan(y_true)]):.3f}"


class BinaryOutputTask(ClassificationTask):
    """A task with a sigmoid and a binary cross-entropy loss on each logit."""

    has_binary_outputs = True

    def combine_binary_outputs(self, probabilities: Array, xp: Any) -> Array:
        """Map the sigmoid `probabilities` [N, Q] to the outputs [N, K]."""
        return probabilities

    def split_outputs(self, outputs: Array, xp: Any) -> Array:
        """Invert `combine_binary_outputs`."""
        return outputs

    def compute_outputs(self, logits: Array, xp: Any) -> Array:
        return self.combine_binary_outputs(sigmoid(logits, xp), xp)

    def compute_logits(self, outputs: Array, xp: Any) -> Array:
        return logit(self.split_outputs(outputs, xp), xp)

    def compute_prior_logits(self, targets: np.ndarray) -> np.ndarray:
        return np.log(((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5))

    def get_initial_bias(self, targets: np.ndarray) -> np.ndarray | None:
        """Return the prior, which a rare label's bias would need many steps to reach."""
        return self.compute_prior_logits(targets)

    def compute_loss(self, logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        from scipy.special import expit

        losses, residuals = np.logaddexp(0, logits) - targets * logits, expit(logits) - targets
        if (is_blank := np.isnan(targets)).any():
            losses[is_blank] = residuals[is_blank] = 0
        return losses.sum(), residuals

    def compute_torch_loss(self, logits: Tensor, y_true: Tensor, smoothing: float = 0) -> Tensor:
        """Mask NaN labels. Ignore `smoothing`, which would exceed a rare label's prevalence."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        mask, targets = (y_true == y_true).to(logits.dtype), y_true.nan_to_num().to(logits.dtype)
        total = binary_cross_entropy_with_logits(logits, targets, mask, reduction="sum")
        return total / len(logits)
