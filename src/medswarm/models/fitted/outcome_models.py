"""Models whose output [N, 1] is a measurement or a log hazard. Shapes: F features."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from medswarm.models.fitted.base import Array, Fitted
from medswarm.models.fitted.layers import Linear, compute_perceptron_logits


@dataclass(eq=False)
class LinearPredictor(Linear):
    """An affine function of the features, with no softmax.

    Args:
        weights: Coefficients [F, 1].
        biases: The intercept, [1].

    Example:
        >>> LinearPredictor(np.ones((2, 1)), np.ones(1)).predict_proba(np.ones((1, 2))).tolist()
        [[3.0]]
    """

    kind = "linear-predictor"

    def forward(self, values: Array, xp: Any) -> Array:
        return values @ self.weights + self.biases


@dataclass(eq=False)
class PerceptronPredictor(Fitted):
    """A `Perceptron` with no output activation."""

    kind = "perceptron-predictor"

    weights: list[Array] = field(metadata={"key": "weights"})
    biases: list[Array] = field(metadata={"key": "biases"})
    feedback: list[Array] = field(metadata={"key": "feedback"})

    def forward(self, values: Array, xp: Any) -> Array:
        return compute_perceptron_logits(values, self.weights, self.biases, self.feedback, xp)


@dataclass(eq=False)
class Rescaled(Fitted):
    """The output of `model`, times `scale`, plus `offset`."""

    kind = "rescaled"

    model: Fitted = field(metadata={"key": "model"})
    # Arrays [1], since ONNX export rounds a Python scalar to float32.
    offset: Array = field(metadata={"key": "offset"})
    scale: Array = field(metadata={"key": "scale"})

    def forward(self, values: Array, xp: Any) -> Array:
        return self.model.forward(values, xp) * self.scale + self.offset


def rescale_model(model: Fitted, offset: float, scale: float) -> Fitted:
    """Return `model` times `scale` plus `offset`. A linear model stays linear, for the report."""
    if isinstance(model, LinearPredictor):
        return LinearPredictor(model.weights * scale, model.biases * scale + offset)
    return Rescaled(model, np.array([offset]), np.array([scale], float))
