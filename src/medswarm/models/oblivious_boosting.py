"""Gradient boosting of oblivious trees (Prokhorenkova et al. 2018), on several folds at once.

All nodes of one level share a split, which regularises a tree and lets one histogram serve the
whole level in every fold. With many classes, splits are chosen on a random projection of the
residuals (Iosipoi and Vakhrushev 2022).

Shapes: K folds, N rows, F features, B bins, C classes, S scores (C, or 1 for two classes).
"""

from math import prod

import numpy as np

from medswarm.models.fitted import ObliviousTrees
from medswarm.models.fitted.base import expand_binary_margins, softmax

_DEPTH = 4
_BIN_COUNT = 16
_LEARNING_RATE = 0.2
_LEAF_PENALTY = 3.0
_MIN_SAMPLED_FEATURES = 5
_MAX_SPLIT_SCORES = 3


class ObliviousBooster:
    """Adds one tree per fold in each round, by a Newton step on the log loss.

    Args:
        values: The features [N, F].
        labels: The class indices [N].
        train_masks: Whether each fold trains on each row, [K, N].
        seed: The seed for the feature samples and the split noise.
    """

    def __init__(
        self, values: np.ndarray, labels: np.ndarray, train_masks: np.ndarray, seed: int
    ) -> None:
        self.rng = np.random.default_rng(seed)
        self.thresholds = np.array([_compute_thresholds(column) for column in values.T])
        self.bins = (values.T[:, None] > self.thresholds[:, :, None]).sum(1)  # [F, N]
        self.row_weights = train_masks[:, None].astype(float)  # [K, 1, N]
        self.targets = np.eye(labels.max() + 1)[labels].T  # [C, N]
        self.prior_logits = np.log((self.row_weights * self.targets).sum(2) + 0.5)  # [K, C]
        self.logits = np.repeat(self.prior_logits[:, :, None], len(values), 2)  # [K, C, N]
        self.splits: list[np.ndarray] = []  # per round, flat indices into `thresholds`, [K, depth]
        self.leaf_values: list[np.ndarray] = []  # per round, [K · 2^depth, C]

    def add_trees(self) -> None:
        """Grow one tree per fold, and update the `logits` of every fold's model on every row."""
        scored_classes = slice(int(len(self.targets) == 2), None)
        probabilities = softmax(self.logits, np)[:, scored_classes]
        residuals = self.row_weights * (self.targets[scored_classes] - probabilities)  # [K, S, N]
        hessians = self.row_weights * probabilities * (1 - probabilities)
        fold_count, score_count, _ = residuals.shape
        split_residuals, split_hessians = residuals, hessians.mean(1)
        if score_count > _MAX_SPLIT_SCORES:
            projection = self.rng.normal(size=(_MAX_SPLIT_SCORES, score_count)) / score_count**0.5
            split_residuals = projection @ residuals
        # Leaves are numbered across folds, so a fold's index is the prefix of its leaves' indices.
        leaves, splits = np.indices((fold_count, self.bins.shape[1]))[0], []
        for level in range(_DEPTH):
            features, bins = self._select_splits(leaves, 2**level, split_residuals, split_hessians)
            leaves = 2 * leaves + (self.bins[features] > bins[:, None])
            splits.append(features * self.thresholds.shape[1] + bins)

        def sum_by_leaf(weights: np.ndarray) -> np.ndarray:
            leaf_count, scores = fold_count * 2**_DEPTH, weights.swapaxes(0, 1)
            return np.stack([np.bincount(leaves.ravel(), s.ravel(), leaf_count) for s in scores], 1)

        steps = sum_by_leaf(residuals) / (sum_by_leaf(hessians) + _LEAF_PENALTY)
        leaf_values = expand_binary_margins(_LEARNING_RATE * steps)
        self.logits += leaf_values.take(leaves, 0).swapaxes(1, 2)
        self.splits.append(np.stack(splits, 1))
        self.leaf_values.append(leaf_values)

    def _select_splits(
        self, leaves: np.ndarray, leaf_count: int, residuals: np.ndarray, hessians: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each fold's feature and bin with the highest gain, among sampled features."""
        sample_size = max(_MIN_SAMPLED_FEATURES, int(1.5 * len(self.bins) ** 0.5))
        features = self.rng.permutation(len(self.bins))[:sample_size]
        shape = len(leaves), leaf_count, len(features), _BIN_COUNT
        feature_bins = self.bins[features] + _BIN_COUNT * np.arange(len(features))[:, None]
        cells = (leaves * (len(features) * _BIN_COUNT) + feature_bins[:, None]).ravel()

        def sum_by_side(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            histogram = np.bincount(cells, np.tile(weights.ravel(), len(features)), prod(shape))
            sums = histogram.reshape(shape).cumsum(3)
            return sums[..., :-1], sums[..., -1:] - sums[..., :-1]

        left_hessians, right_hessians = (sums + _LEAF_PENALTY for sums in sum_by_side(hessians))
        gains = np.zeros((len(leaves), len(features), _BIN_COUNT - 1))
        for left, right in map(sum_by_side, residuals.swapaxes(0, 1)):
            gains += (left**2 / left_hessians + right**2 / right_hessians).sum(1)
        # Noise of about the size of a chance gain decorrelates the trees.
        dispersions = (residuals**2).sum((1, 2)) / (hessians.sum(1) * residuals.shape[1] + 1e-12)
        gains += leaf_count**0.5 * dispersions[:, None, None] * self.rng.normal(size=gains.shape)
        positions, bins = np.divmod(gains.reshape(len(gains), -1).argmax(1), _BIN_COUNT - 1)
        return features[positions], bins

    def build_mean_model(self, round_count: int) -> ObliviousTrees:
        """Return the model whose logits are the mean of the folds' logits after `round_count`."""
        splits = np.concatenate(self.splits[:round_count])
        return ObliviousTrees(
            splits // self.thresholds.shape[1],
            self.thresholds.take(splits),
            np.concatenate(self.leaf_values[:round_count]) / len(self.logits),
            self.prior_logits.mean(0),
        )


def _compute_thresholds(column: np.ndarray) -> np.ndarray:
    """Return B - 1 thresholds, each midway between a quantile and the next greater value.

    A midpoint gives the same split after rounding, as in an exported model. The threshold of a
    quantile at the maximum moves below it, so that a rare low value can be split off.
    """
    distinct_values = np.unique(column).astype(float)
    quantiles = np.sort(column)[np.arange(1, _BIN_COUNT) * len(column) // _BIN_COUNT]
    upper = np.minimum(distinct_values.searchsorted(quantiles, "right"), len(distinct_values) - 1)
    return (distinct_values[upper - 1] + distinct_values[upper]) / 2
