"""Fine-tunes a portfolio's network for as long as inner validation supports it."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from medswarm.data.cases import Cases
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.fusion.fused import get_source_kind
from medswarm.experiment.pipeline.inner_folds import build_fold_masks
from medswarm.experiment.pipeline.portfolio.blend import OutOfFoldBlend, SourceKey
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.models.training.spec import Monitor
from medswarm.progress import open_progress_bar
from medswarm.seeds import derive_seed

_PRUNING_RANGE = (0.3, 0.7)  # the fractions of the epochs between which a training may be pruned
_MIN_GAIN = 0.01  # the fraction of the blend's loss that a network must remove


class _PrunedError(Exception):
    """Ends a training whose validation skill is too far below that of the frozen features."""


def is_catching_up(curve: list[tuple[float, float]], reference_skill: float) -> bool:
    """Return whether `curve`, of (fraction of the epochs, skill), may reach `reference_skill`."""
    progress, skill = curve[-1][0], max(skill for _, skill in curve)
    is_checked = _PRUNING_RANGE[0] <= progress <= _PRUNING_RANGE[1]
    return not is_checked or skill >= progress * reference_skill


@dataclass
class NetworkRace:
    """Trains one network per inner fold, which that fold then validates.

    The first network decides whether the others are trained. If it is retained, its out-of-fold
    logits and theirs are added to `blend` under `key`.
    """

    key: SourceKey
    template: Classifier  # unfitted
    context: FitContext
    cases: Cases
    blend: OutOfFoldBlend
    networks: list[Classifier] = field(default_factory=list)  # empty unless retained
    skill: float = 0.0
    is_pruned: bool = False

    def run(self, network_count: int) -> None:
        blend = self.blend
        first_mask, *masks = build_fold_masks(self.context, self.cases, 0)[:network_count]
        image_keys = [key for key in blend.logits if get_source_kind(key.source) == "images"]
        reference_logits = blend.fuse(blend.fit_weights(image_keys))
        reference_skill = blend.compute_skill(reference_logits[first_mask], first_mask)
        # The baseline has a redundant network, so that its weights are also fitted on this fold.
        blend.logits[self.key] = np.where(first_mask[:, None], reference_logits, np.nan)
        previous_skill = self._compute_blend_skill(first_mask)
        report_curve = partial(self._check_curve, reference_skill)
        monitor = Monitor(partial(self._compute_loss, first_mask), report_curve)
        with open_progress_bar("fine-tuning", 1 + len(masks), parent_steps=1) as advance:
            try:
                self._train_network(first_mask, monitor)
            except _PrunedError:
                self.is_pruned = True
            if self.is_pruned or not self._improves_blend(previous_skill, first_mask):
                del blend.logits[self.key]
                self.networks.clear()
                return
            for mask in masks:
                advance(1)
                self._train_network(mask, None)

    def _compute_blend_skill(self, mask: np.ndarray) -> float:
        blend = self.blend
        return blend.compute_skill(blend.fuse(blend.fit_weights(blend.logits))[mask], mask)

    def _improves_blend(self, previous_skill: float, mask: np.ndarray) -> bool:
        skill = self._compute_blend_skill(mask)
        return skill - previous_skill > _MIN_GAIN * (1 - previous_skill)

    def _compute_case_logits(self, mask: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Map the `outputs` of the rows of the cases in `mask` to the logits of those cases."""
        indices = self.cases.case_indices
        cases = Cases.from_rows(indices, np.flatnonzero(mask[indices]))
        return self.blend.task.compute_logits(cases.compute_mean(outputs), np)

    def _compute_loss(self, mask: np.ndarray, outputs: np.ndarray) -> float:
        return -self.blend.compute_skill(self._compute_case_logits(mask, outputs), mask)

    def _check_curve(self, reference_skill: float, curve: list[tuple[float, float]]) -> None:
        skills = [(progress, -loss) for progress, loss in curve]
        self.skill = skills[-1][1]
        if not is_catching_up(skills, reference_skill):
            raise _PrunedError

    def _train_network(self, mask: np.ndarray, monitor: Monitor | None) -> None:
        context, name = self.context, f"{self.key.candidate}-{len(self.networks)}"
        is_held_out = mask[self.cases.case_indices]
        rows = self.cases.rows[is_held_out]
        # Only the first network validates after each epoch, and has curves in the report.
        inner = replace(
            context,
            train=self.cases.rows[~is_held_out],
            validation=rows if monitor else None,
            seed=derive_seed(context.seed, name),
            checkpoints=context.checkpoints and context.checkpoints / name,
            logs=context.logs if monitor else None,
            monitor=monitor,
            record=context.record if monitor else {},
        )
        self.networks.append(network := deepcopy(self.template).fit(inner))
        logits = self.blend.logits[self.key]
        logits[mask] = self._compute_case_logits(
            mask, network.predict_outputs(context.samples, rows)
        )
        is_validated = ~np.isnan(logits).any(1)
        self.skill = self.blend.compute_skill(logits[is_validated], is_validated)
