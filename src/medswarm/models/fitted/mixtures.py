"""Models that combine or reweight the probabilities of other models."""

from dataclasses import dataclass, field
from typing import Any

from medswarm.models.fitted.base import Array, Fitted, normalize_rows, softmax

_MIN_PROBABILITY = 1e-9


@dataclass(eq=False)
class Mixture(Fitted):
    """The weighted mean of the probabilities of `models`."""

    kind = "mixture"

    names: list[str] = field(metadata={"key": "names"})
    weights: list[float] = field(metadata={"key": "shares"})
    models: list[Fitted] = field(metadata={"key": "parts"})

    def forward(self, values: Array, xp: Any) -> Array:
        pairs = zip(self.weights, self.models, strict=True)
        return sum(weight * model.forward(values, xp) for weight, model in pairs)


def compute_clipped_log(probabilities: Array, xp: Any) -> Array:
    return xp.log(probabilities.clip(_MIN_PROBABILITY, 1))


@dataclass(eq=False)
class GeometricMixture(Fitted):
    """The normalised product of the probabilities of `models`, each to the power of its weight."""

    kind = "geometric-mixture"

    names: list[str] = field(metadata={"key": "names"})
    weights: Array = field(metadata={"key": "weights"})
    models: list[Fitted] = field(metadata={"key": "models"})

    def forward(self, values: Array, xp: Any) -> Array:
        probabilities = xp.stack([model.forward(values, xp) for model in self.models], 2)
        return softmax((compute_clipped_log(probabilities, xp) * self.weights).sum(2), xp)


@dataclass(eq=False)
class PriorCorrected(Fitted):
    """Prior correction for a model without class weights: divides by `class_counts`."""

    kind = "reweighed"

    model: Fitted = field(metadata={"key": "part"})
    class_counts: Array = field(metadata={"key": "counts"})

    def forward(self, values: Array, xp: Any) -> Array:
        return normalize_rows(self.model.forward(values, xp) / self.class_counts)
