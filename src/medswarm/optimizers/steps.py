"""Tensor operations that several algorithms share."""

from math import tau

import torch
from torch import Tensor


def normalize_fitness(fitness: Tensor) -> Tensor:
    """Min-max scale `fitness` [N] to [0, 1], where 0 is best. A failed evaluation maps to 1."""
    excess = fitness - fitness.min()
    max_excess = excess.nan_to_num(0.0, 0.0).max().clamp_min(torch.finfo(fitness.dtype).tiny)
    return (excess / max_excess).nan_to_num(1.0, 1.0)


def compute_spiral(phase: Tensor) -> Tensor:
    """Return the logarithmic spiral eˡ·cos(2πl), with l = `phase`."""
    return phase.exp() * (phase * tau).cos()


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[index]`, with less overhead than advanced indexing.

    In a stack of M optimisers, `index` is [n, M], and each column selects among its member's rows.
    """
    if index.ndim == 1:
        return x.index_select(0, index)
    return x[index, torch.arange(index.shape[1], device=index.device)]


def select_by_roulette(weights: Tensor, samples: Tensor) -> Tensor:
    """Map U(0, 1) `samples` of any shape to indices, in proportion to `weights` [N]."""
    edges = weights.cumsum(0)
    return torch.searchsorted((edges[:-1] / edges[-1]).to(samples.dtype), samples, right=True)
