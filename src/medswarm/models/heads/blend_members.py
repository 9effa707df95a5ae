"""The members of the `auto` classifier, as regularisation paths over all inner folds at once.

A path takes the rows and `folds` [N], the index of the fold that holds out each row. With
`NO_FOLD` for every row, it fits one model on all of them. Shapes: N rows, C classes.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from medswarm.models.basis_expansion import (
    MAX_SPLINE_FEATURES,
    build_kernel_basis,
    build_spline_basis,
    compute_quantile_knots,
)
from medswarm.models.fitted import (
    AdditiveSplines,
    Fitted,
    KernelMachine,
    Linear,
    PiecewiseLinear,
    Trees,
)
from medswarm.models.fitted.mixtures import compute_clipped_log
from medswarm.models.heads.head import MatrixHead, TrainingRows
from medswarm.models.oblivious_boosting import ObliviousBooster
from medswarm.models.ridge import PRIOR_VARIANCES
from medswarm.models.softmax_ridge import SoftmaxRidgeSolver

NO_FOLD = -1
_MIN_CENTRE_COUNT, _MAX_CENTRE_COUNT, _ROWS_PER_CENTRE = 200, 500, 8
_MAX_Z_SCORE = 4
_TREE_COUNT = 100  # over all folds
_ROUND_COUNTS = (4, 8, 12, 17, 23, 30, 39, 50, 63, 80, 100, 125, 155)


class PathStep(NamedTuple):
    logits: np.ndarray  # [N, C], each row's from the fold that holds it out
    build_model: Callable[[], Fitted]  # returns one model for all folds


PathFactory = Callable[[TrainingRows, np.ndarray], Iterator[PathStep]]


def _get_train_masks(folds: np.ndarray) -> np.ndarray:
    return folds != np.arange(max(folds.max() + 1, 1))[:, None]


def _select_held_out(logits: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return [N, C] from the `logits` [folds, C, N] of every fold's model on every row."""
    return logits[folds, :, np.arange(len(folds))]


def _iterate_ridge_path(
    design: np.ndarray, labels: np.ndarray, folds: np.ndarray, convert: Callable[[Linear], Fitted]
) -> Iterator[PathStep]:
    """Yield ridge models on `design`. `convert` makes one a model of the original features."""
    solver = SoftmaxRidgeSolver(design, labels, _get_train_masks(folds))
    for variance in PRIOR_VARIANCES:
        solver.solve(solver.total_variance / variance)
        build_model = partial(convert, solver.build_mean_model())
        yield PathStep(_select_held_out(solver.logits, folds), build_model)


def iterate_logistic_path(rows: TrainingRows, folds: np.ndarray) -> Iterator[PathStep]:
    return _iterate_ridge_path(rows.values, rows.labels, folds, lambda model: model)


def iterate_spline_path(rows: TrainingRows, folds: np.ndarray) -> Iterator[PathStep]:
    knots, basis, design = build_spline_basis(rows.values)

    def convert_model(model: Linear) -> Fitted:
        heights = np.einsum("dfc,dfk->cfk", model.weights.reshape(*basis.shape[:2], -1), basis)
        return AdditiveSplines.from_heights(knots, heights, model.biases)

    return _iterate_ridge_path(design, rows.labels, folds, convert_model)


def iterate_kernel_path(
    rows: TrainingRows, folds: np.ndarray, relative_gamma: float
) -> Iterator[PathStep]:
    """Yield kernel logistic regressions.

    Up to `MAX_SPLINE_FEATURES`, the kernel acts on the sum of each feature's clipped z-score and
    standardised rank, which limits the effect of skew and keeps distances in the tails.
    """
    values, transform = rows.values.astype(float), None
    if values.shape[1] <= MAX_SPLINE_FEATURES:
        knots, ranks = compute_quantile_knots(values)
        heights = knots.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE) + 12**0.5 * ranks
        transform = PiecewiseLinear.from_heights(knots, heights)
        values = transform.predict_proba(values)
    centre_count = min(max(len(values) // _ROWS_PER_CENTRE, _MIN_CENTRE_COUNT), _MAX_CENTRE_COUNT)
    centres, gamma, whitening, design = build_kernel_basis(
        values, relative_gamma, centre_count, rows.seed
    )

    def convert_model(model: Linear) -> Fitted:
        machine = KernelMachine(centres, gamma, replace(model, weights=whitening @ model.weights))
        return replace(transform, next_model=machine) if transform else machine

    return _iterate_ridge_path(design, rows.labels, folds, convert_model)


def iterate_oblivious_path(rows: TrainingRows, folds: np.ndarray) -> Iterator[PathStep]:
    booster = ObliviousBooster(rows.values, rows.labels, _get_train_masks(folds), rows.seed)
    for round_count in _ROUND_COUNTS:
        while len(booster.splits) < round_count:
            booster.add_trees()
        build_model = partial(booster.build_mean_model, round_count)
        yield PathStep(_select_held_out(booster.logits, folds), build_model)


def iterate_head_path(
    rows: TrainingRows, folds: np.ndarray, head: MatrixHead
) -> Iterator[PathStep]:
    """Yield one step, whose model is `head` refitted on all rows."""
    probabilities = np.zeros((len(folds), rows.labels.max() + 1))
    for fold in range(folds.max() + 1):
        is_train, held_out = folds != fold, np.flatnonzero(folds == fold)
        classes, labels = np.unique(rows.labels[is_train], return_inverse=True)
        if len(classes) > 1:  # a fold may lack a rare class
            model = head.fit(TrainingRows(rows.values[is_train], labels, seed=rows.seed))
            probabilities[np.ix_(held_out, classes)] = model.predict_proba(rows.values[held_out])
    yield PathStep(compute_clipped_log(probabilities, np), partial(head.fit, rows))


def iterate_forest_path(rows: TrainingRows, folds: np.ndarray) -> Iterator[PathStep]:
    """Yield one step: extremely randomised trees, of which each fold grows an equal number.

    The trees are fitted directly, since on a small table the forest's validation and dispatch take
    longer than a tree.
    """
    from sklearn import config_context
    from sklearn.tree import ExtraTreeClassifier

    values, masks = np.ascontiguousarray(rows.values, np.float32), _get_train_masks(folds)
    class_count, trees_per_fold = rows.labels.max() + 1, _TREE_COUNT // len(masks)
    random_state, trees = np.random.RandomState(rows.seed), []
    probabilities = np.zeros((len(values), class_count))
    with config_context(skip_parameter_validation=True):
        for is_train in np.repeat(masks, trees_per_fold, 0):
            tree = ExtraTreeClassifier(min_samples_leaf=2, random_state=random_state)
            trees.append(tree.fit(values, rows.labels, is_train.astype(float), check_input=False))
            probabilities[~is_train] += tree.tree_.predict(values[~is_train]) / trees_per_fold
    # One pseudo-observation, spread over the classes, keeps the logarithms finite.
    scale, offset = 1 - 1 / len(values), 1 / (len(values) * class_count)

    def build_model() -> Fitted:
        forest = Trees.from_forest(trees)
        return replace(
            forest, leaf_values=scale * forest.leaf_values, biases=forest.biases + offset
        )

    yield PathStep(np.log(scale * probabilities + offset), build_model)
