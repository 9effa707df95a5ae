"""Multinomial logistic regression with a ridge penalty, fitted on several folds at once.

Shapes: K folds, N rows, F features, R principal axes, C classes.
"""

import numpy as np

from medswarm.models.fitted import Linear
from medswarm.models.fitted.base import softmax
from medswarm.models.ridge import compute_principal_axes

_MAX_ITERATIONS = 60
_GRADIENT_TOLERANCE = 3e-2  # in whitened coordinates, where a standard error is about 1
_INTERCEPT_PENALTY = 1e-2  # keeps the intercept finite for a class that a fold lacks


class SoftmaxRidgeSolver:
    """Minimises log loss + penalty · ‖weights‖² / 2 for every fold in one L-BFGS run.

    The folds share one design matrix, whitened along its principal axes, so that an iteration is
    two matrix products. Each solve starts from the previous solution.

    Args:
        values: The features [N, F].
        labels: The class indices [N].
        train_masks: Whether each fold trains on each row, [K, N].
    """

    def __init__(self, values: np.ndarray, labels: np.ndarray, train_masks: np.ndarray) -> None:
        from scipy.linalg import helmert

        self.mean = values.mean(0, dtype=float)
        centred_values = values - self.mean
        eigenvalues, self.axes = compute_principal_axes(centred_values)
        self.total_variance = float(eigenvalues.sum() / len(values)) or 1.0
        self.design = np.c_[centred_values @ self.axes, np.ones(len(values))]  # [N, R + 1]
        self.squared_norms = np.r_[eigenvalues, len(values)]
        class_count = labels.max() + 1
        # A softmax ignores a common offset, so C - 1 orthonormal contrasts suffice.
        self.contrasts = helmert(class_count)  # [C - 1, C]
        self.row_weights = train_masks[:, None].astype(float)  # [K, 1, N]
        self.targets = self.row_weights * np.eye(class_count)[labels].T  # [K, C, N]
        self.parameters = np.zeros((len(train_masks), class_count - 1, len(self.squared_norms)))
        self.parameters[..., -1] = np.log(self.targets.sum(2) + 0.5) @ self.contrasts.T
        self.logits = self._compute_logits(self.parameters)

    def _compute_logits(self, parameters: np.ndarray) -> np.ndarray:
        class_parameters = self.contrasts.T @ parameters  # [K, C, R + 1]
        logits = class_parameters.reshape(-1, parameters.shape[2]) @ self.design.T
        return logits.reshape(self.targets.shape)

    def solve(self, penalty: float) -> None:
        """Update `parameters`, and the `logits` [K, C, N] of every fold's model on every row."""
        from scipy.optimize import minimize

        penalties = np.r_[np.full(self.axes.shape[1], penalty), _INTERCEPT_PENALTY]
        # A diagonal preconditioner, from each fold's mean curvature at the previous solution.
        traces = 1 - (softmax(self.logits, np) ** 2).sum(1, keepdims=True)
        curvatures = (self.row_weights * traces).mean(2, keepdims=True) / len(self.contrasts)
        scales = (curvatures * self.squared_norms + penalties) ** -0.5

        def compute_objective(whitened: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = whitened.reshape(self.parameters.shape) * scales
            logits = self._compute_logits(parameters)
            logits -= logits.max(1, keepdims=True)
            exponentials = np.exp(logits)
            sums = exponentials.sum(1, keepdims=True)
            loss = np.vdot(self.row_weights, np.log(sums)) - np.vdot(self.targets, logits)
            errors = exponentials * (self.row_weights / sums) - self.targets
            class_gradient = errors.reshape(-1, errors.shape[2]) @ self.design
            gradient = self.contrasts @ class_gradient.reshape(*errors.shape[:2], -1)
            penalty_gradient = penalties * parameters
            objective = loss + np.vdot(penalty_gradient, parameters) / 2
            return float(objective), ((gradient + penalty_gradient) * scales).ravel()

        options = {"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE, "maxcor": 5}
        start = (self.parameters / scales).ravel()
        result = minimize(compute_objective, start, method="L-BFGS-B", jac=True, options=options)
        self.parameters = result.x.reshape(self.parameters.shape) * scales
        self.logits = self._compute_logits(self.parameters)

    def build_mean_model(self) -> Linear:
        """Return the model whose logits are the mean of the folds' logits."""
        parameters = self.parameters.mean(0).T @ self.contrasts
        weights = self.axes @ parameters[:-1]
        return Linear(weights, parameters[-1] - self.mean @ weights)
