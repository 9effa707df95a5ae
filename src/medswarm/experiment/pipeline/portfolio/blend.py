"""The weights of a portfolio's sources, fitted to their out-of-fold logits."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from medswarm.experiment.pipeline.fusion.case_sources import BASE, fuse_logits
from medswarm.experiment.pipeline.fusion.fused import get_source_kind
from medswarm.models.fusion.source_weights import fit_fusion_weights
from medswarm.tasks.base import Task


class SourceKey(NamedTuple):
    candidate: str
    source: str  # a key of `SOURCES`, or `BASE` for a network


@dataclass
class OutOfFoldBlend:
    """Arrays have one row per training case. A network's logits are NaN outside its folds."""

    task: Task
    prior: np.ndarray
    targets: np.ndarray
    logits: dict[SourceKey, np.ndarray] = field(default_factory=dict)

    def fuse(self, weights: dict[SourceKey, float]) -> np.ndarray:
        logits = {key: self.logits[key] for key, weight in weights.items() if weight}
        return fuse_logits(logits, weights, self.prior, np.tile(self.prior, (len(self.targets), 1)))

    def compute_skill(self, logits: np.ndarray, mask: np.ndarray) -> float:
        """Return the fraction of the constant model's loss on `mask` that `logits` remove."""
        offset, scale = self.task.get_target_scale(self.targets)
        targets = self.task.standardize_targets(self.targets[mask], offset, scale)
        loss, constant_loss = (
            self.task.compute_loss((values - offset) / scale, targets)[0]
            for values in (logits, np.tile(self.prior, (len(logits), 1)))
        )
        return float(1 - loss / constant_loss) if constant_loss else 0.0

    def fit_weights(self, keys: Iterable[SourceKey]) -> dict[SourceKey, float]:
        """Weight the linear models on all cases, then the networks on the cases that they held out.

        The second fit has few cases, so it has one weight for each kind of linear model.
        """
        kinds = {key: get_source_kind(key.source) for key in keys}
        linear_keys = [key for key in kinds if key.source != BASE]
        network_keys = [key for key in kinds if key.source == BASE]
        logits = [self.logits[key] for key in linear_keys]
        weights = self._fit(logits, [kinds[key] for key in linear_keys])
        linear_weights = dict(zip(linear_keys, weights, strict=True))
        if not network_keys:
            return linear_weights
        groups = [*dict.fromkeys(kinds.values())]
        logits = [
            self.fuse({key: w for key, w in linear_weights.items() if kinds[key] == group})
            for group in groups
        ]
        logits += [self.logits[key] for key in network_keys]
        weights = self._fit(logits, groups + [kinds[key] for key in network_keys])
        return {
            **{key: w * weights[groups.index(kinds[key])] for key, w in linear_weights.items()},
            **dict(zip(network_keys, weights[len(groups) :], strict=True)),
        }

    def _fit(self, logits: list[np.ndarray], kinds: list[str]) -> list[float]:
        return fit_fusion_weights(logits, kinds, self.prior, self.task, self.targets)
