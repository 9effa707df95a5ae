"""A swarm-trained estimator as a LightningModule."""

from typing import Any

import torch
from lightning import LightningModule
from numpy.typing import ArrayLike
from sklearn.base import clone
from torch import Tensor
from torch.utils.data import DataLoader

from medswarm.data.modules.batches import Batch
from medswarm.errors import RunError
from medswarm.models.swarm.swarm_classifier import SwarmEstimator
from medswarm.models.trainer import log_test_scores


class SwarmModule(LightningModule):
    """Trains a clone of `estimator` to the same weights as `estimator.fit(X, y)`.

    An epoch is one step, which runs one block of generations on the estimator's device.

    Args:
        estimator: An `RMOClassifier` or `EELMClassifier`. It is not modified.
        X: Features [N, F].
        y: Class labels [N].

    Attributes:
        blocks: Number of epochs that use up the estimator's `budget`.

    Example:
        >>> module = SwarmModule(medswarm.RMOClassifier(), torch.rand(20, 3), [0, 1] * 10)
        >>> Trainer(max_epochs=module.blocks).fit(module)
        >>> classifier = module.get_fitted_estimator()
    """

    def __init__(self, estimator: SwarmEstimator, X: ArrayLike, y: ArrayLike) -> None:
        super().__init__()
        self.automatic_optimization = self.strict_loading = False
        self.estimator = clone(estimator)
        self.swarm = self.estimator.start_training(X, y)
        self.blocks = self.swarm.block_count
        self.completed_blocks = 0
        self._fitted_block_count: int | None = None

    def train_dataloader(self) -> DataLoader:
        return DataLoader(range(1), generator=torch.Generator())  # type: ignore[arg-type]

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: Any) -> None:
        self.swarm.run_block(self.completed_blocks)
        self.completed_blocks += 1
        self.log("fitness", self.swarm.history[-1].mean(), prog_bar=True)
        # Lightning checkpoints only when `global_step` changes, which counts optimiser steps.
        self.optimizers().step()  # type: ignore[union-attr]
        self.trainer.should_stop |= self.completed_blocks >= self.blocks

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {}  # an extractor is frozen, so its weights are not saved
        checkpoint["swarm"] = {"blocks_done": self.completed_blocks, **self.swarm.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.completed_blocks = checkpoint["swarm"]["blocks_done"]
        self.swarm.load_state_dict(checkpoint["swarm"])

    def can_resume(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether the optimisers in `checkpoint` have this estimator's number of weights."""
        dimension = self.swarm.initial_weights.shape[1]
        states = checkpoint["swarm"]["optimizers"]
        return all(state["state"]["dimensions"] == dimension for state in states)

    def get_fitted_estimator(self) -> Any:
        """Return the estimator with the best weights so far, after any gradient stages."""
        if self.blocks and not self.completed_blocks:
            raise RunError("The module is not trained yet: call Trainer.fit on it first.")
        if self._fitted_block_count != self.completed_blocks:
            self.estimator.finish_training(self.swarm)
            self._fitted_block_count = self.completed_blocks
        return self.estimator

    def test_step(self, batch: Batch) -> None:
        log_test_scores(self, self(batch[0]), batch[1])

    def predict_step(self, batch: Batch) -> Tensor:
        return self(batch[0])

    def forward(self, features: Tensor) -> Tensor:
        """Return the class probabilities of `features` [N, F]."""
        return torch.from_numpy(self.get_fitted_estimator().predict_proba(features.cpu().numpy()))
