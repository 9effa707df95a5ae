"""The `auto` classifier: a weighted geometric mean of models that are tuned on inner folds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from medswarm.data.splits.sampling import make_inner_splits, sample_stratified_rows
from medswarm.models.basis_expansion import MAX_SPLINE_FEATURES, MAX_SPLINE_VALUES
from medswarm.models.fitted import Fitted, GeometricMixture
from medswarm.models.fitted.base import softmax
from medswarm.models.fitted.mixtures import compute_clipped_log
from medswarm.models.heads import blend_members as members
from medswarm.models.heads.blend_members import NO_FOLD, PathFactory, PathStep
from medswarm.models.heads.blend_weights import fit_pooling_weights
from medswarm.models.heads.head import MatrixHead, TrainingRows
from medswarm.models.heads.swarm_trained import Mlp
from medswarm.models.heads.tree_based import Boosting

# By the names in `FitRecord["blend"]`, for classification, regression and survival.
MEMBER_DESCRIPTIONS = {
    "logistic": "logistic regression with a ridge penalty",
    "linear": "a linear model with a ridge penalty",
    "splines": "an additive model of penalised splines",
    "kernel": "a ridge model with an RBF kernel",
    "kernel-narrow": "a ridge model with a narrow RBF kernel",
    "trees": "extremely randomised trees",
    "boosting": "gradient-boosted trees",
    "mlp": "a neural network with 16 hidden units, trained by Adam",
}
_MAX_BAGGING_ROWS = 5000  # above it, three folds tune each member, which is then refitted
_MAX_VALIDATION_ROWS = 10_000
_MAX_FOREST_ROWS = 20_000
_MAX_CLASS_COUNT = 20  # for the members whose time grows fastest with the classes
_MIN_STEP_COUNT = 5  # a purely non-linear signal gains nothing under the strongest penalties
_MIN_IMPROVEMENT = 0.002  # of the validation loss, over the last two steps of a path


@dataclass
class Blend(MatrixHead):
    phrase = (
        "a blend of classifiers, with the penalties and shares that did best on inner validation"
    )
    provides_out_of_fold_outputs = True

    def train(self, rows: TrainingRows) -> Fitted:
        row_count, class_count = len(rows.values), int(rows.labels.max()) + 1
        candidates = select_candidates(row_count, rows.values.shape[1], class_count)
        is_bagged = row_count <= _MAX_BAGGING_ROWS
        indices = sample_stratified_rows(rows.labels, _MAX_VALIDATION_ROWS, rows.seed)
        groups = None if rows.groups is None else rows.groups[indices]
        sample = TrainingRows(rows.values[indices], rows.labels[indices], groups, rows.seed)
        folds = _assign_folds(sample, 5 if is_bagged else 3)
        best_steps = {
            name: _select_step(create_path(sample, folds), sample.labels)
            for name, create_path in candidates.items()
        }
        logits = np.stack([_normalize_logits(step.logits) for _, step in best_steps.values()])
        weights = fit_pooling_weights(logits, sample.labels)
        rows.out_of_fold_outputs = np.full((row_count, class_count), np.nan)
        rows.out_of_fold_outputs[indices] = softmax(np.tensordot(weights, logits, 1), np)
        shares = zip(candidates, (weights / weights.sum()).tolist(), strict=True)
        rows.record["blend"] = selected = {name: share for name, share in shares if share}
        models, all_rows = [], TrainingRows(rows.values, rows.labels, seed=rows.seed)
        for name in selected:
            index, step = best_steps[name]
            if not is_bagged:
                path = candidates[name](all_rows, np.full(row_count, NO_FOLD))
                step = next(islice(path, index, None))
            models.append(step.build_model())
        return GeometricMixture(list(selected), weights[weights > 0], models)


def select_candidates(
    row_count: int, feature_count: int, class_count: int
) -> dict[str, PathFactory]:
    """Return the members whose training time is justified for a matrix of this size."""
    is_small, is_narrow = row_count <= _MAX_BAGGING_ROWS, feature_count <= MAX_SPLINE_FEATURES
    has_few_classes = class_count <= _MAX_CLASS_COUNT
    candidates: dict[str, PathFactory] = {"logistic": members.iterate_logistic_path}
    if is_narrow and has_few_classes and row_count * feature_count <= MAX_SPLINE_VALUES:
        candidates["splines"] = members.iterate_spline_path
    if is_small:
        candidates["kernel"] = partial(members.iterate_kernel_path, relative_gamma=0.25)
    if is_small and has_few_classes:
        candidates["kernel-narrow"] = partial(members.iterate_kernel_path, relative_gamma=1.0)
    if row_count <= _MAX_FOREST_ROWS:
        candidates["trees"] = members.iterate_forest_path
    if is_narrow and has_few_classes:
        histogram_path = partial(members.iterate_head_path, head=Boosting())
        candidates["boosting"] = members.iterate_oblivious_path if is_small else histogram_path
    if has_few_classes and not is_small:
        network = Mlp(hidden=[16], trainer="adam", components=64)
        candidates["mlp"] = partial(members.iterate_head_path, head=network)
    return candidates


def _assign_folds(rows: TrainingRows, fold_count: int) -> np.ndarray:
    """Return the index of the inner fold that holds out each row. A fold may lack a rare class."""
    folds = np.empty(len(rows.labels), int)
    splits = make_inner_splits(
        np.arange(len(folds)),
        rows.labels,
        rows.groups,
        fold_count,
        rows.seed,
        allow_missing_classes=True,
    )
    for fold, (_, held_out) in enumerate(splits):
        folds[held_out] = fold
    return folds


def _normalize_logits(logits: np.ndarray) -> np.ndarray:
    """Return log-probabilities, clipped as in `GeometricMixture`."""
    return compute_clipped_log(softmax(logits, np), np)


def _select_step(path: Iterator[PathStep], labels: np.ndarray) -> tuple[int, PathStep]:
    """Return the best step of `path` and its index. Stop when the log loss no longer falls."""
    steps, losses = [], []
    for step in path:
        steps.append(step)
        losses.append(-_normalize_logits(step.logits)[np.arange(len(labels)), labels].mean())
        if len(steps) >= _MIN_STEP_COUNT and min(losses[-2:]) > (1 - _MIN_IMPROVEMENT) * min(
            losses[:-2]
        ):
            break
    index = int(np.argmin(losses))
    return index, steps[index]
