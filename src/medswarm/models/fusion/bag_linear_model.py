"""A multiple-instance linear model with an L2 penalty. A bag holds the rows of one case.

A bag's logit is the log-sum-exp of its rows' logits, so each class attends to its highest-scoring
slices. With one row per bag, this is logistic, Huber or Cox regression.
Shapes: N rows, B bags, F features, K logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from medswarm.models.fitted import Projection
from medswarm.tasks.base import Task

INVERSE_TEMPERATURE = 4.0
# Candidate prior variances of a logit. Inner validation selects one.
PRIOR_VARIANCES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_MAX_Z_SCORE = 8.0
_TYPICAL_CURVATURE = 0.1  # of one case's loss with respect to a logit


class Bags(NamedTuple):
    values: np.ndarray  # [N, F], contiguous by bag; NaN where a value is missing
    sizes: np.ndarray  # [B]

    @classmethod
    def from_rows(cls, values: np.ndarray) -> "Bags":
        return cls(values, np.ones(len(values), dtype=np.int64))

    def select(self, mask: np.ndarray) -> "Bags":
        """Return the bags where `mask` [B] is true."""
        return Bags(self.values[np.repeat(mask, self.sizes)], self.sizes[mask])

    def pool(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Pool `logits` [N, K] to [B, K]. Also return each row's attention weight."""
        if len(logits) == len(self.sizes):
            return logits, 1.0
        starts = np.cumsum(self.sizes) - self.sizes
        maxima = np.maximum.reduceat(logits, starts)
        exponentials = np.exp(INVERSE_TEMPERATURE * (logits - np.repeat(maxima, self.sizes, 0)))
        totals = np.add.reduceat(exponentials, starts)
        bag_logits = maxima + np.log(totals / self.sizes[:, None]) / INVERSE_TEMPERATURE
        return bag_logits, exponentials / np.repeat(totals, self.sizes, 0)


@dataclass
class BagLinearModel:
    """Standardises and clips the features, applies a linear layer, and pools each bag."""

    mean: np.ndarray  # [F]
    scale: np.ndarray  # [F]
    weights: np.ndarray  # [F, K]
    offsets: np.ndarray  # [K]

    def to_state(self) -> dict[str, Any]:
        state = {"mean": self.mean, "scale": self.scale}
        return state | {"weights": self.weights, "offsets": self.offsets}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["mean"], state["scale"], state["weights"], state["offsets"])

    def __call__(self, bags: Bags) -> np.ndarray:
        return bags.pool(self.compute_row_logits(bags.values))[0]

    def compute_row_logits(self, values: np.ndarray) -> np.ndarray:
        """Return each row's logits. `values` and the fields are all arrays, or all tensors."""
        z_scores = ((values - self.mean) / self.scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        z_scores[z_scores != z_scores] = 0
        return z_scores @ self.weights + self.offsets


def fit_bag_linear_model(
    bags: Bags,
    task: Task,
    targets: np.ndarray,
    repeats: Sequence[Sequence[np.ndarray]],
    component_count: int,
    seed: int,
) -> tuple[BagLinearModel, np.ndarray]:
    """Fit at the penalty with the lowest validation loss. Also return out-of-fold logits [B, K].

    Each of the `repeats` is a list of validation masks [B] that partition the bags.
    """
    projection = _fit_projection(bags.values, component_count, seed)
    axes = np.eye(len(projection.mean)) if projection.axes is None else projection.axes
    projector = BagLinearModel(projection.mean, projection.scale, axes, np.zeros(axes.shape[1]))
    inputs = Bags(projector.compute_row_logits(bags.values), bags.sizes)
    logit_count = len(task.compute_prior_logits(targets))
    logits = np.zeros((len(PRIOR_VARIANCES), len(repeats), len(targets), logit_count))
    for repeat, validation_masks in enumerate(repeats):
        for mask in validation_masks:
            train, test = inputs.select(~mask), inputs.select(mask)
            for step, weights in enumerate(_fit_path(train, task, targets[~mask])):
                centre = _apply_weights(train, weights).mean() if task.has_relative_outputs else 0
                logits[step, repeat, mask] = _apply_weights(test, weights) - centre
    losses = [sum(task.compute_loss(repeat, targets)[0] for repeat in step) for step in logits]
    best_step = int(np.argmin(losses))
    weights = next(islice(_fit_path(inputs, task, targets), best_step, None))
    model = BagLinearModel(projection.mean, projection.scale, axes @ weights[:-1], weights[-1])
    return model, logits[best_step].mean(0)


def _apply_weights(bags: Bags, weights: np.ndarray) -> np.ndarray:
    return bags.pool(bags.values @ weights[:-1] + weights[-1])[0]


def _fit_projection(values: np.ndarray, component_count: int, seed: int) -> Projection:
    from medswarm.models.swarm.input_map import fit_input_transform

    if not (is_valid := ~np.isnan(values)).all():
        values = np.where(is_valid, values, np.nansum(values, 0) / np.maximum(is_valid.sum(0), 1))
    return fit_input_transform(values.astype(float, copy=False), component_count, seed)


def _fit_path(bags: Bags, task: Task, targets: np.ndarray) -> Iterator[np.ndarray]:
    """Yield warm-started weights [F + 1, K], with the bias last, for each prior variance.

    L-BFGS works on the weights in an orthonormal `basis` of the logits, whose first vector is
    their mean, so the penalty is diagonal. `scales` precondition it by the Hessian's diagonal.
    """
    from scipy.linalg import helmert
    from scipy.optimize import minimize

    prior = task.compute_prior_logits(targets)
    basis, variance = helmert(len(prior), full=True), max(bags.values.var(0).sum(), 1e-9)
    inputs = np.column_stack([bags.values, np.ones(len(bags.values))])
    curvatures = _TYPICAL_CURVATURE * len(targets) * (inputs**2).mean(0)[:, None]
    penalty_factors = np.ones((inputs.shape[1], len(prior)))
    penalty_factors[:, 0], penalty_factors[-1] = 1 - task.shared_weight_fraction, 0

    def compute_loss(
        theta: np.ndarray, penalties: np.ndarray, scales: np.ndarray
    ) -> tuple[float, np.ndarray]:
        weights = theta.reshape(scales.shape) * scales
        logits, attention = bags.pool(inputs @ (weights @ basis))
        loss, residuals = task.compute_loss(logits, targets)
        residuals = np.repeat(residuals, bags.sizes, 0) * attention
        penalty_gradient = penalties * weights
        gradient = (inputs.T @ residuals) @ basis.T + penalty_gradient
        return np.vdot(penalty_gradient, weights) / 2 + loss, (gradient * scales).ravel()

    weights = np.zeros_like(penalty_factors)
    weights[-1] = basis @ prior
    options = {"maxiter": 100, "ftol": 1e-6}
    for prior_variance in PRIOR_VARIANCES:
        penalties = penalty_factors * variance / prior_variance
        scales = (curvatures + penalties) ** -0.5
        start, arguments = (weights / scales).ravel(), (penalties, scales)
        theta = minimize(compute_loss, start, arguments, "L-BFGS-B", True, options=options).x
        weights = theta.reshape(scales.shape) * scales
        yield weights @ basis
