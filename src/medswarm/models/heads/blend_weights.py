"""The weights of a blend's members, fitted to their out-of-fold outputs."""

import numpy as np

_MIN_WEIGHT = 0.02  # as a fraction of the total; a member with less is dropped
_BAG_COUNT = 50
# L2 penalties, in units of the summed log loss, so that they matter less with more rows.
_SPREAD_PENALTY = 30.0  # on the differences between the weights
_TOTAL_PENALTY = 10.0  # on the difference between their sum and 1


def fit_pooling_weights(log_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return non-negative weights of `log_probabilities` [members, N, C] that minimise log loss.

    They are shrunk towards equal weights. Their sum is free, and acts as an inverse temperature.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    member_count, _, class_count = log_probabilities.shape
    targets = np.eye(class_count)[labels]

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        pooled = log_softmax(np.tensordot(weights, log_probabilities, 1), 1)
        spread, excess = weights - weights.mean(), weights.sum() - 1
        penalty = (_SPREAD_PENALTY * spread @ spread + _TOTAL_PENALTY * excess**2) / 2
        gradient = np.tensordot(log_probabilities, np.exp(pooled) - targets, 2)
        gradient += _SPREAD_PENALTY * spread + _TOTAL_PENALTY * excess
        return penalty - np.vdot(targets, pooled), gradient

    start = np.full(member_count, 1 / member_count)
    bounds = [(1e-6, None)] * member_count  # positive, so that some member always remains
    weights = minimize(compute_objective, start, method="L-BFGS-B", jac=True, bounds=bounds).x
    retained = np.where(weights < _MIN_WEIGHT * weights.sum(), 0, weights)
    return retained * weights.sum() / retained.sum()


def fit_convex_weights(errors: np.ndarray) -> np.ndarray:
    """Return the convex weights that minimise the mean square of `errors` [models, rows, K]."""
    from scipy.optimize import nnls

    design = errors.reshape(len(errors), -1).T / errors.shape[1] ** 0.5
    # With an extra equation sum(weights) = 1, the solution is proportional to the constrained one.
    weights, _ = nnls(np.vstack([design, np.ones(len(errors))]), np.r_[np.zeros(len(design)), 1])
    return weights / weights.sum()


def bag_convex_weights(errors: np.ndarray, seed: int) -> np.ndarray:
    """Average the convex weights over bootstrap samples, so that a few rows cannot dominate."""
    row_count = errors.shape[1]
    resamples = np.random.default_rng(seed).integers(row_count, size=(_BAG_COUNT, row_count))
    weights = np.mean([fit_convex_weights(errors[:, rows]) for rows in resamples], 0)
    weights[weights < _MIN_WEIGHT] = 0
    return weights / weights.sum()
