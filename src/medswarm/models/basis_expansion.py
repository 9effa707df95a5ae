"""Basis expansions, on which a ridge model becomes an additive or a kernel model.

Shapes: N rows, F features, K segments of a spline, D basis functions, S kernel centres.
"""

from typing import NamedTuple

import numpy as np

from medswarm.models.fitted import PiecewiseLinear
from medswarm.models.fitted.base import compute_gaussian_kernel

_SEGMENT_COUNT, _COSINE_COUNT = 16, 6
_KERNEL_JITTER = 1e-6
MAX_SPLINE_FEATURES = 200
MAX_SPLINE_VALUES = 5_000_000  # rows × features; the design matrix holds 7 times as many


class SplineBasis(NamedTuple):
    knots: np.ndarray  # [F, K + 1]
    heights: np.ndarray  # [D, F, K + 1], the value of each basis function at each knot
    design: np.ndarray  # [N, D · F]


class KernelBasis(NamedTuple):
    centres: np.ndarray  # [S, F]
    gamma: float
    whitening: np.ndarray  # [S, S], maps weights on `design` to weights on the kernel values
    design: np.ndarray  # [N, S]


def compute_quantile_knots(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return knots [F, K + 1] at quantiles of `values`, and their mid-ranks in 0..1."""
    columns = np.sort(values.T.astype(float))
    knots = columns[:, np.linspace(0, len(values) - 1, _SEGMENT_COUNT + 1).round().astype(int)]
    rank_sums = [
        column.searchsorted(points, "left") + column.searchsorted(points, "right")
        for column, points in zip(columns, knots, strict=True)
    ]
    return knots, np.array(rank_sums) / (2 * len(values))


def build_spline_basis(values: np.ndarray) -> SplineBasis:
    """Expand each feature into a line plus cosines of its rank.

    A cosine's amplitude falls with its frequency, so a ridge penalty favours smooth terms.
    """
    knots, ranks = compute_quantile_knots(values)
    frequencies = np.arange(1, _COSINE_COUNT + 1)[:, None, None]
    basis = np.r_[knots[None] / 2, np.cos(np.pi * frequencies * ranks) / frequencies]
    splines = [PiecewiseLinear.from_heights(knots, heights) for heights in basis]
    design = np.hstack([spline.predict_proba(values) for spline in splines])
    return SplineBasis(knots, basis, design)


def build_kernel_basis(
    values: np.ndarray, relative_gamma: float, centre_count: int, seed: int
) -> KernelBasis:
    """Return Nyström features of an RBF kernel with γ = `relative_gamma` / total variance."""
    centres = values[np.random.default_rng(seed).permutation(len(values))[:centre_count]]
    gamma = float(relative_gamma / (values.var(0).sum() or 1))
    eigenvalues, axes = np.linalg.eigh(compute_gaussian_kernel(centres, centres, gamma, np))
    whitening = axes / np.sqrt(eigenvalues + _KERNEL_JITTER)
    design = compute_gaussian_kernel(values, centres, gamma, np) @ whitening
    return KernelBasis(centres, gamma, whitening, design)
