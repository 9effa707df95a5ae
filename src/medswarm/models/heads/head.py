"""The base classes of heads, which declare their settings, training and description."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from medswarm.declaration import setting
from medswarm.models.fit_record import FitRecord
from medswarm.models.fitted import Fitted, PriorCorrected


@dataclass
class TrainingRows:
    """The training data that `MatrixHead.train` receives.

    Args:
        values: The standardised features, [N, features].
        labels: The class indices [N]. Every index from 0 to the maximum occurs. In regression and
            survival, they are only the strata for inner splits.
        groups: Group ids [N]. An inner split must keep each group in one fold.
        seed: The seed for all random draws.
        device: The torch device for heads that can use one.
        train_swarm: Replaces a swarm estimator's `fit`, for example to write checkpoints.
        record: Receives entries for the report, such as `curves`.
        targets: The measurements [N, 1], or times and events [N, 2]. Classifiers ignore them.
        out_of_fold_outputs: Receives [N, K] from a head with `provides_out_of_fold_outputs`.

    Example:
        >>> rows = TrainingRows(np.array([[-1.0], [1.0]]), np.array([0, 1]), seed=3)
    """

    values: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    seed: int = 0
    device: str = "cpu"
    train_swarm: Callable[..., Any] | None = None
    record: FitRecord = field(default_factory=FitRecord)
    targets: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))
    out_of_fold_outputs: np.ndarray | None = None


class MatrixSize(NamedTuple):
    row_count: int
    feature_count: int
    class_count: int


@dataclass
class Head:
    """The last stage of a model. Its dataclass fields are its settings under `head.`."""

    phrase: ClassVar[str]  # completes "The classifier was ..."
    # Keys of the report's references.yaml, or full citations.
    references: ClassVar[tuple[str, ...]] = ()
    is_backbone: ClassVar[bool] = False
    pools_cases: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False  # the report can list its coefficients
    provides_out_of_fold_outputs: ClassVar[bool] = False  # `fit` stores them in its `rows`

    def describe(self) -> str:
        return self.phrase

    def get_references(self) -> tuple[str, ...]:
        return self.references

    def get_unused_settings(self) -> dict[str, str]:
        """Return the settings that have no effect given the others, each with the reason."""
        return {}

    def get_used_settings(self) -> set[str]:
        return {head_field.name for head_field in fields(self)} - self.get_unused_settings().keys()

    def fit(self, rows: TrainingRows) -> Fitted:
        raise NotImplementedError

    def suggest_settings(self, size: MatrixSize) -> dict[str, Any]:
        """Return setting overrides for a matrix of `size`. Explicit settings take precedence."""
        return {}

    def estimate_operations(self, size: MatrixSize) -> float:
        """Return the multiply-adds of a step on `rows.device`, for `device auto` placement."""
        return 0

    def check_size(self, feature_count: int, class_count: int) -> None:
        """Raise before training if the head cannot fit a matrix of this size."""

    @property
    def optimizer(self) -> str | None:
        """The name of the metaheuristic that trains the head, or None."""
        return None

    @property
    def can_share_generations(self) -> bool:
        """Whether several fits of the head can run each generation of their swarms together."""
        return False


@dataclass
class MatrixHead(Head):
    """A classifier on a feature matrix. Subclasses set `phrase` and implement `train`.

    Import training libraries inside `train`, so that prediction does not load them.

    Args:
        balanced: Whether to weight the classes equally.
        search_rows: The maximum number of training rows in a search trial, or None for all.

    Example:
        >>> from medswarm.models.heads.plain import linear_form
        >>> class Ridge(MatrixHead):
        ...     phrase = "a ridge classifier"
        ...
        ...     def train(self, rows):
        ...         from sklearn.linear_model import RidgeClassifier
        ...
        ...         return linear_form(RidgeClassifier().fit(rows.values, rows.labels))
    """

    takes_class_weights: ClassVar[bool] = False  # if not, `fit` applies a prior correction

    balanced: bool = setting(False, "Weight the classes equally.")
    search_rows: int | None = setting(None, "Maximum training rows in a search trial.", ge=10)

    def train(self, rows: TrainingRows) -> Fitted:
        """Return the fitted model. The class docstring has an example.

        Args:
            rows: The standardised features, labels and seed of one training fold.
        """
        raise NotImplementedError

    def fit(self, rows: TrainingRows) -> Fitted:
        model = self.train(rows)
        if self.balanced and not self.takes_class_weights:
            return PriorCorrected(model, np.bincount(rows.labels).astype(float))
        return model

    @property
    def class_weight(self) -> str | None:
        return "balanced" if self.balanced else None
