"""The network, logistic-regression and k-nearest-neighbour heads."""

from dataclasses import dataclass
from typing import Any

from medswarm.declaration import setting
from medswarm.models.fitted import Fitted, KNearestNeighbours, Linear
from medswarm.models.fitted.base import expand_binary_margins
from medswarm.models.heads.head import Head, MatrixHead, TrainingRows


@dataclass
class Backbone(Head):
    """The image network's last layer, trained end to end."""

    phrase = "an image network"
    is_backbone = True


@dataclass
class Logistic(MatrixHead):
    is_linear = True
    phrase = "logistic regression"
    takes_class_weights = True

    c: float = setting(1.0, "Inverse regularisation strength.", gt=0)

    def train(self, rows: TrainingRows) -> Fitted:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(
            alpha=1 / self.c, max_iter=1000, class_weight=self.class_weight, random_state=rows.seed
        )
        return linear_form(model.fit(rows.values, rows.labels))


def linear_form(model: Any) -> Linear:
    """Convert a fitted scikit-learn linear classifier to a `Linear` model that can be stored.

    Args:
        model: A fitted classifier with `coef_` and `intercept_`.

    Example:
        >>> from sklearn.linear_model import LogisticRegression
        >>> linear_form(LogisticRegression().fit([[-1.0], [1.0]], [0, 1])).weights.shape
        (1, 2)
    """
    return Linear(
        expand_binary_margins(model.coef_.T.astype(float)),
        expand_binary_margins(model.intercept_.astype(float)),
    )


@dataclass
class NearestNeighbours(MatrixHead):
    phrase = "a nearest-neighbour vote"

    neighbors: int = setting(5, "Number of neighbours.", ge=1)

    def train(self, rows: TrainingRows) -> Fitted:
        neighbor_count = min(self.neighbors, len(rows.labels))
        return KNearestNeighbours(
            rows.values, rows.labels, int(rows.labels.max()) + 1, neighbor_count
        )
