"""Input preprocessing of the swarm-trained estimators: standardisation and optional PCA."""

import numpy as np
from sklearn.preprocessing import StandardScaler
from sklearn.utils import gen_batches
from sklearn.utils.extmath import randomized_svd

from medswarm.models.fitted import Projection

CHUNK_ROWS = 4096
_MAX_PCA_ROWS = 10_000
_RANK_TOLERANCE = 1e-9  # relative to the largest eigenvalue


def fit_input_transform(features: np.ndarray, components: int | None, seed: int) -> Projection:
    """Fit a transform that scales `features` to a mean variance of 1, with optional PCA.

    The statistics are computed in chunks, since a copy of `features` may not fit in memory.
    """
    scaler = StandardScaler()
    for chunk in gen_batches(len(features), CHUNK_ROWS):
        scaler.partial_fit(features[chunk])
    if components is None or components >= features.shape[1]:
        return Projection(scaler.mean_, scaler.scale_)
    if components >= len(features):
        return Projection(scaler.mean_, scaler.scale_, _compute_row_basis(scaler, features))
    indices = np.random.default_rng(seed).permutation(len(features))[:_MAX_PCA_ROWS]
    rows = scaler.transform(features[indices])
    _, singular_values, axes = randomized_svd(rows, components, n_iter=4, random_state=seed)
    std = np.sqrt(np.mean(singular_values**2) / len(rows)) or 1.0
    return Projection(scaler.mean_, scaler.scale_, np.ascontiguousarray(axes.T / std, float))


def _compute_row_basis(scaler: StandardScaler, features: np.ndarray) -> np.ndarray:
    """Return all principal axes [F, rank], scaled to a mean variance of 1, from the Gram matrix."""
    rows = scaler.transform(features).astype(float, copy=False)
    eigenvalues, vectors = np.linalg.eigh(rows @ rows.T)
    is_retained = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    if not is_retained.any():
        return np.zeros((rows.shape[1], 1))
    eigenvalues, vectors = eigenvalues[is_retained], vectors[:, is_retained]
    return rows.T @ (vectors / np.sqrt(eigenvalues * eigenvalues.mean() / len(rows)))
