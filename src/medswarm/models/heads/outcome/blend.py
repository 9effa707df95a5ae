"""The `auto` head for regression and survival: a weighted mean of cross-validated models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from medswarm.data.splits.sampling import InnerSplit, make_inner_splits
from medswarm.declaration import setting
from medswarm.models.basis_expansion import MAX_SPLINE_FEATURES, MAX_SPLINE_VALUES
from medswarm.models.fitted import Fitted, Mixture
from medswarm.models.heads.blend_weights import bag_convex_weights
from medswarm.models.heads.head import TrainingRows
from medswarm.models.heads.outcome import paths
from medswarm.models.heads.outcome.head import OutcomeHead
from medswarm.models.ridge import approximate_loss

_MIN_BOOSTING_ROWS, _MAX_KERNEL_ROWS = 300, 100_000
_MAX_FIVE_FOLD_VALUES = 20_000  # rows × features; a larger matrix gets three inner folds
_MIN_STEP_COUNT = 5  # a purely non-linear signal gains nothing under the strongest penalties
_MIN_IMPROVEMENT = 0.002  # of the validation loss along a path, relative to the total so far

PathFactory = Callable[[Any, TrainingRows], Iterator[Fitted]]


class _Member(NamedTuple):
    model: Fitted  # the mean of the folds' models
    out_of_fold_outputs: np.ndarray


@dataclass
class OutcomeBlend(OutcomeHead):
    provides_out_of_fold_outputs = True

    depth: int = setting(4, "Maximum depth of a tree.", ge=1)

    def describe(self) -> str:
        return (
            f"a blend of models fitted by {self.describe_loss()}, with the penalties and shares "
            "that did best on inner validation"
        )

    def train(self, rows: TrainingRows) -> Fitted:
        indices = np.arange(len(rows.values))
        fold_count = 5 if rows.values.size <= _MAX_FIVE_FOLD_VALUES else 3
        splits = make_inner_splits(
            indices, rows.labels, rows.groups, fold_count, rows.seed, allow_missing_classes=True
        )
        candidates = self._select_candidates(*rows.values.shape)
        members = {name: self._fit_member(path, rows, splits) for name, path in candidates.items()}
        outputs = np.stack([member.out_of_fold_outputs for member in members.values()])
        weights = self._fit_weights(outputs, rows)
        rows.out_of_fold_outputs = np.tensordot(weights, outputs, 1)
        pairs = zip(members, weights.tolist(), strict=True)
        rows.record["blend"] = selected = {name: weight for name, weight in pairs if weight}
        return Mixture(list(selected), [*selected.values()], [members[n].model for n in selected])

    def _select_candidates(self, row_count: int, feature_count: int) -> dict[str, PathFactory]:
        candidates: dict[str, PathFactory] = {"linear": paths.iterate_linear_path}
        is_narrow = feature_count <= MAX_SPLINE_FEATURES
        if is_narrow and row_count * feature_count <= MAX_SPLINE_VALUES:
            candidates["splines"] = paths.iterate_spline_path
        if row_count <= _MAX_KERNEL_ROWS:
            candidates["kernel"] = paths.iterate_kernel_path
        if is_narrow and row_count >= _MIN_BOOSTING_ROWS:
            candidates["boosting"] = partial(paths.iterate_boosting_path, depth=self.depth)
        return candidates

    def _fit_member(
        self, create_path: PathFactory, rows: TrainingRows, splits: list[InnerSplit]
    ) -> _Member:
        """Advance the folds' paths together, until their out-of-fold loss stops falling."""
        compute_loss = self.task.create_loss_function(rows.targets)
        null_loss = compute_loss(np.zeros((len(rows.values), 1)))[0]
        fold_paths = [create_path(self.task, _take_rows(rows, train)) for train, _ in splits]
        steps: list[tuple[float, _Member]] = []
        for models in zip(*fold_paths, strict=True):
            member = self._combine_folds(models, rows, splits)
            steps.append((compute_loss(member.out_of_fold_outputs)[0], member))
            min_improvement = _MIN_IMPROVEMENT * max(null_loss - steps[-1][0], 0)
            if len(steps) >= _MIN_STEP_COUNT and steps[-2][0] - steps[-1][0] <= min_improvement:
                break
        return min(steps, key=lambda step: step[0])[1]

    def _combine_folds(
        self, models: tuple[Fitted, ...], rows: TrainingRows, splits: list[InnerSplit]
    ) -> _Member:
        outputs = np.empty((len(rows.values), 1))
        for model, (train, test) in zip(models, splits, strict=True):
            outputs[test] = model.predict_proba(rows.values[test])
            if self.task.has_relative_outputs:
                outputs[test] -= model.predict_proba(rows.values[train]).mean()
        names = [f"fold-{index}" for index in range(len(models))]
        return _Member(Mixture(names, [1 / len(models)] * len(models), list(models)), outputs)

    def _fit_weights(self, outputs: np.ndarray, rows: TrainingRows) -> np.ndarray:
        """Return convex weights for `outputs` [members, N, 1], by a Newton step from their mean."""
        responses, weights = approximate_loss(self.task, outputs.mean(0), rows.targets)
        errors = outputs - responses
        if self.task.has_relative_outputs:
            errors -= (weights * errors).sum(1, keepdims=True) / weights.sum()
        return bag_convex_weights(errors * weights**0.5, rows.seed)


def _take_rows(rows: TrainingRows, indices: np.ndarray) -> TrainingRows:
    values, labels, targets = rows.values[indices], rows.labels[indices], rows.targets[indices]
    return TrainingRows(values, labels, seed=rows.seed, targets=targets)
