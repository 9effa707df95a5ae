"""Models of linear splines. Shapes: N rows, F features, K segments, C classes."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from medswarm.models.fitted.base import Array, Fitted
from medswarm.models.fitted.layers import Linear


@dataclass(eq=False)
class PiecewiseLinear(Fitted):
    """Maps each feature through its own linear spline, then applies `next_model` if it is set.

    A spline is 0 up to its first knot, and constant beyond its last.
    """

    kind = "piecewise-linear"

    knots: Array = field(metadata={"key": "knots"})  # [F, K + 1], non-decreasing
    slopes: Array = field(metadata={"key": "slopes"})  # [F, K]
    next_model: Fitted | None = field(default=None, metadata={"key": "next_model"})

    def forward(self, values: Array, xp: Any) -> Array:
        outputs = (_compute_segment_lengths(values, self.knots, xp) * self.slopes).sum(2)
        return outputs if self.next_model is None else self.next_model.forward(outputs, xp)

    @classmethod
    def from_heights(
        cls, knots: np.ndarray, heights: np.ndarray, next_model: Fitted | None = None
    ) -> Self:
        """Return the splines through `heights` [F, K + 1], each minus its first height."""
        return cls(knots, _compute_slopes(knots, heights), next_model)


@dataclass(eq=False)
class AdditiveSplines(Fitted):
    """A classifier whose logit for each class is a sum of one linear spline per feature."""

    kind = "additive-splines"

    knots: Array = field(metadata={"key": "knots"})  # [F, K + 1], non-decreasing
    output: Linear = field(metadata={"key": "output"})  # its weights are the slopes, [F · K, C]

    def forward(self, values: Array, xp: Any) -> Array:
        lengths = _compute_segment_lengths(values, self.knots, xp)
        return self.output.forward(lengths.reshape(-1, self.output.weights.shape[0]), xp)

    @classmethod
    def from_heights(cls, knots: np.ndarray, heights: np.ndarray, biases: np.ndarray) -> Self:
        """Return the splines through `heights` [C, F, K + 1], each minus its first height."""
        slopes = _compute_slopes(knots, heights).reshape(len(heights), -1)
        return cls(knots, Linear(np.ascontiguousarray(slopes.T), biases))


def _compute_segment_lengths(values: Array, knots: Array, xp: Any) -> Array:
    """Return the length of each segment that lies below each of `values`, [N, F, K]."""
    starts, ends = knots[:, :-1], knots[:, 1:]
    return xp.maximum(xp.minimum(values[:, :, None], ends), starts) - starts


def _compute_slopes(knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    widths = np.diff(knots)
    return np.diff(heights) / np.where(widths > 0, widths, np.inf)
