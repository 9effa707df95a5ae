"""Fitting the weights with which the sources' logits are summed."""

import numpy as np

from medswarm.tasks.base import Task

# L2 penalty on `weights - initial_weights`. The data term dominates from about 20 cases.
_L2_PENALTY = 4.0


def fit_fusion_weights(
    logits: list[np.ndarray], kinds: list[str], prior: np.ndarray, task: Task, targets: np.ndarray
) -> list[float]:
    """Weight each source's out-of-fold `logits` [cases, K], on the cases that none has as NaN.

    The initial weights of the sources of one kind sum to 1.
    """
    gains = np.array(logits) - prior
    is_valid = ~np.isnan(gains).any((0, 2))
    start = np.array([1 / kinds.count(kind) for kind in kinds])
    gains, targets = gains[:, is_valid], targets[is_valid]
    # A measurement's loss is a negative log-likelihood in units of the residuals' scale.
    scale = min(task.get_target_scale(targets - gain)[1] for gain in gains)
    targets = task.standardize_targets(targets, 0, scale)
    return fit_source_weights(gains / scale, prior / scale, task, targets, start).tolist()


def fit_source_weights(
    deltas: np.ndarray,
    prior: np.ndarray,
    task: Task,
    targets: np.ndarray,
    initial_weights: np.ndarray,
) -> np.ndarray:
    """Return the non-negative weights [S] that minimise the loss of prior + Σ weight · delta.

    `deltas` [S, cases, K] are each source's out-of-fold logits minus the `prior` logits [K].
    """
    from scipy.optimize import minimize

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, residuals = task.compute_loss(prior + np.tensordot(weights, deltas, 1), targets)
        shift = weights - initial_weights
        gradient = np.tensordot(deltas, residuals) + _L2_PENALTY * shift
        return loss + _L2_PENALTY * shift @ shift / 2, gradient

    return minimize(compute_loss, initial_weights, jac=True, bounds=[(0, None)] * len(deltas)).x
