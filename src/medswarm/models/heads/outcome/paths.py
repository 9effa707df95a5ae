"""Regularisation paths: models of one family, from the simplest to the most complex."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from medswarm.models.basis_expansion import (
    MAX_SPLINE_FEATURES,
    build_kernel_basis,
    build_spline_basis,
    compute_quantile_knots,
)
from medswarm.models.fitted import Fitted, KernelMachine, LinearPredictor, PiecewiseLinear, Trees
from medswarm.models.heads.head import TrainingRows
from medswarm.models.heads.outcome.tree_based import OutcomeBoosting
from medswarm.models.ridge import PRIOR_VARIANCES, RidgeSolver

_TREE_COUNTS = (10, 20, 35, 60, 100, 160, 250, 400)
_CENTRE_COUNT = 200


def iterate_linear_path(task: Any, rows: TrainingRows) -> Iterator[LinearPredictor]:
    total_variance = rows.values.var(0, dtype=float).sum() or 1
    solver = RidgeSolver(task, rows.values, rows.targets)
    return (solver.solve(total_variance / variance) for variance in PRIOR_VARIANCES)


def iterate_spline_path(task: Any, rows: TrainingRows) -> Iterator[Fitted]:
    """Yield additive models of penalised splines."""
    knots, basis, design = build_spline_basis(rows.values)
    for model in iterate_linear_path(task, replace(rows, values=design)):
        heights = np.einsum("df,dfk->fk", model.weights.reshape(basis.shape[:2]), basis)
        total = LinearPredictor(np.ones((len(knots), 1)), model.biases)
        yield PiecewiseLinear.from_heights(knots, heights, total)


def iterate_kernel_path(task: Any, rows: TrainingRows) -> Iterator[Fitted]:
    """Yield RBF kernel models, in Nyström's approximation.

    Up to `MAX_SPLINE_FEATURES`, the kernel acts on ranks, so that skewed features do no harm.
    """
    values, rank_transform = rows.values.astype(float), None
    if values.shape[1] <= MAX_SPLINE_FEATURES:
        rank_transform = PiecewiseLinear.from_heights(*compute_quantile_knots(values))
        values = rank_transform.predict_proba(values)
    centres, gamma, whitening, design = build_kernel_basis(values, 0.25, _CENTRE_COUNT, rows.seed)
    for model in iterate_linear_path(task, replace(rows, values=design)):
        machine = KernelMachine(centres, gamma, replace(model, weights=whitening @ model.weights))
        yield replace(rank_transform, next_model=machine) if rank_transform else machine


def iterate_boosting_path(task: Any, rows: TrainingRows, depth: int) -> Iterator[Fitted]:
    booster = OutcomeBoosting(depth=depth, learning_rate=0.1, task=task).create_booster(rows)
    for tree_count in _TREE_COUNTS:
        booster.set_params(max_iter=tree_count, warm_start=True)
        yield Trees.from_regression_boosting(booster.fit(rows.values, rows.targets[:, 0]))
