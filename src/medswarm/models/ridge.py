"""Ridge regression in the loss of an outcome task: Huber's, or the Cox partial likelihood."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from medswarm.models.fitted import LinearPredictor

if TYPE_CHECKING:
    from medswarm.tasks.outcome import OutcomeTask

_MAX_ITERATIONS = 500
_GRADIENT_TOLERANCE = 1e-4  # in whitened coordinates, where a standard error is about 1
_MIN_RELATIVE_EIGENVALUE = 1e-12
_MIN_CURVATURE = 1e-6
# Prior variances of the output along a regularisation path. Each sets a ridge penalty.
PRIOR_VARIANCES = 0.03 * 3.0 ** np.arange(12)


class RidgeSolver:
    """Minimises loss + penalty · ‖weights‖² / 2 by L-BFGS. The intercept has no penalty.

    The features are whitened along their principal axes, so that a solve takes few iterations.
    Each solve starts from the previous solution.
    """

    def __init__(self, task: OutcomeTask, values: np.ndarray, targets: np.ndarray) -> None:
        self.compute_loss = task.create_loss_function(targets)
        self.mean = values.mean(0, dtype=float)
        self.design = values - self.mean
        eigenvalues, self.axes = compute_principal_axes(self.design)
        # The last parameter is the intercept, and the others are weights along the axes.
        self.parameters = np.r_[np.zeros(len(eigenvalues)), task.compute_prior_logits(targets)]
        logits = np.full((len(values), 1), self.parameters[-1])
        self.null_loss, gradient = self.compute_loss(logits)
        curvature = max(task.compute_curvature(logits, targets, gradient).mean(), _MIN_CURVATURE)
        self.hessian_diagonal = curvature * np.r_[eigenvalues, len(values)]

    def solve(self, penalty: float) -> LinearPredictor:
        from scipy.optimize import minimize

        penalties = np.r_[np.full(self.axes.shape[1], penalty), 0]
        scales = (self.hessian_diagonal + penalties) ** -0.5

        def compute_objective(whitened: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = whitened * scales
            logits = self.design @ (self.axes @ parameters[:-1]) + parameters[-1]
            loss, row_gradient = self.compute_loss(logits[:, None])
            gradient = np.r_[row_gradient[:, 0] @ self.design @ self.axes, row_gradient.sum()]
            # L-BFGS stops on a relative change, which the constant loss of outliers would shrink.
            objective = loss - self.null_loss + penalties @ parameters**2 / 2
            return objective, (gradient + penalties * parameters) * scales

        options = {"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE}
        result = minimize(
            compute_objective,
            self.parameters / scales,
            method="L-BFGS-B",
            jac=True,
            options=options,
        )
        self.parameters = result.x * scales
        weights = self.axes @ self.parameters[:-1, None]
        return LinearPredictor(weights, self.parameters[-1] - self.mean @ weights)


def compute_principal_axes(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the R positive eigenvalues of XᵀX and their axes [F, R], for `design` X [N, F]."""
    is_wide = design.shape[1] > len(design)
    eigenvalues, vectors = np.linalg.eigh(design @ design.T if is_wide else design.T @ design)
    is_positive = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
    eigenvalues, vectors = eigenvalues[is_positive], vectors[:, is_positive]
    return eigenvalues, design.T @ vectors / eigenvalues**0.5 if is_wide else vectors


def fit_ridge(
    task: OutcomeTask, values: np.ndarray, targets: np.ndarray, penalty: float
) -> LinearPredictor:
    """Fit `values` [N, F] to standardised `targets`, with the penalty of `RidgeSolver`."""
    return RidgeSolver(task, values, targets).solve(penalty)


class WorkingResponse(NamedTuple):
    """A quadratic approximation of a loss: Σ weights · (logits - responses)² / 2, each [N, 1]."""

    responses: np.ndarray
    weights: np.ndarray


def approximate_loss(task: OutcomeTask, logits: np.ndarray, targets: np.ndarray) -> WorkingResponse:
    """Return the weighted least squares problem whose gradient at `logits` equals the task's."""
    gradient = task.compute_loss(logits, targets)[1]
    weights = task.compute_curvature(logits, targets, gradient).clip(_MIN_CURVATURE)
    return WorkingResponse(logits - gradient / weights, weights)


def fit_working_response(
    task: OutcomeTask, values: np.ndarray, targets: np.ndarray
) -> WorkingResponse:
    """Approximate the loss around a ridge fit, whose prior variance is 1 over all features."""
    model = fit_ridge(task, values, targets, penalty=values.shape[1])
    return approximate_loss(task, model.predict_proba(values), targets)
