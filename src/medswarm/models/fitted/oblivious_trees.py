"""Boosted oblivious trees. Shapes: T trees, D levels, C classes."""

from dataclasses import dataclass, field
from typing import Any

from medswarm.models.fitted.base import Array, Fitted, softmax


@dataclass(eq=False)
class ObliviousTrees(Fitted):
    """Trees with one split per level, whose outcomes are the binary digits of the leaf index.

    The first level gives the most significant digit, which is 1 above the threshold.
    """

    kind = "oblivious-trees"

    features: Array = field(metadata={"key": "features"})  # [T, D]
    thresholds: Array = field(metadata={"key": "thresholds"})  # [T, D]
    leaf_values: Array = field(metadata={"key": "leaf_values"})  # [T · 2^D, C], as logits
    biases: Array = field(metadata={"key": "biases"})  # [C]

    def forward(self, values: Array, xp: Any) -> Array:
        tree_count, depth = self.features.shape
        leaves = xp.arange(tree_count, device=values.device)
        for level in range(depth):
            leaves = 2 * leaves + (values[:, self.features[:, level]] > self.thresholds[:, level])
        logits = [self.leaf_values[:, index][leaves].sum(1) for index in range(len(self.biases))]
        return softmax(xp.stack(logits, 1) + self.biases, xp)
