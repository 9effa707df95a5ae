"""RMO-NN, the wasp paper's network, as a scikit-learn classifier."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from medswarm.errors import ConfigError
from medswarm.models.fitted import Fitted, Perceptron
from medswarm.models.swarm import gradient_trainers
from medswarm.models.swarm.mlp import Architecture, MlpLoss, MlpObjective
from medswarm.models.swarm.swarm_classifier import SwarmClassifier, SwarmEstimator
from medswarm.models.swarm.swarm_training import Objective, RowBatch, SwarmTraining
from medswarm.models.swarm.trainer_names import TRAINER_STAGES
from medswarm.models.swarm.validation import check_choices


@dataclass(eq=False, repr=False)
class MlpEstimator(SwarmEstimator):
    """The parameters and training of `RMOClassifier`, whose loss a subclass may replace."""

    max_weight = 5.0
    backpropagation_rate = 1.0

    hidden: Sequence[int] = (5,)
    method: str = "rmo"
    budget: int = 10_000
    random_state: int | None = 0
    _: KW_ONLY
    trainer: str = "swarm"
    loss: str = "mse"
    steps: int | None = None
    learning_rate: float = 0.05
    penalty: float = 0.1

    @property
    def swarm_budget(self) -> int:
        return self.budget if self.trainer.startswith("swarm") else 0

    @property
    def _architecture(self) -> Architecture:
        return Architecture(self.widths_, self.trainer.endswith("ern"), self.loss == "log_loss")

    def _initialize_model(self, rows: RowBatch, seed: int) -> tuple[int, int]:
        check_choices(self, trainer=TRAINER_STAGES, loss=("mse", "log_loss"))
        if any(width < 1 for width in self.hidden):
            raise ConfigError(f"Each width in hidden must be at least 1, but got {self.hidden}.")
        self.widths_ = (rows.inputs.shape[1], *map(int, self.hidden), self._count_outputs(rows))
        self.decay_ = self.penalty / (len(rows.inputs) * self.widths_[-1])
        if "lm" in TRAINER_STAGES[self.trainer]:
            gradient_trainers.validate_lm_architecture(self._architecture)
        return 1, self._architecture.size

    def _count_outputs(self, rows: RowBatch) -> int:
        return rows.targets.shape[1]

    def _create_loss(self, rows: RowBatch) -> MlpLoss:
        return MlpLoss(self._architecture, rows, self.decay_)

    def _convert_network(self, network: Perceptron) -> Fitted:
        return network

    def _build_objective(self, rows: RowBatch) -> Objective:
        return MlpObjective([self._create_loss(rows)])

    def _finalize_model(self, training: SwarmTraining) -> Fitted:
        weights, losses = training.best_weights, []
        for stage in TRAINER_STAGES[self.trainer]:
            if stage != "swarm":
                weights, stage_losses = self._run_gradient_stage(stage, training, weights)
                losses += stage_losses
        self.weights_, self.loss_curve_ = weights[0].cpu().numpy(), np.array(losses)
        is_recurrent, sigmoid_outputs = self._architecture.recurrent, not self._architecture.softmax
        network = Perceptron.from_vector(self.weights_, self.widths_, is_recurrent, sigmoid_outputs)
        return self._convert_network(network)

    def _run_gradient_stage(
        self, stage: str, training: SwarmTraining, weights: Tensor
    ) -> tuple[Tensor, list[float]]:
        steps = self.steps or (100 if stage == "lm" else 300)
        if stage == "lm":
            return gradient_trainers.train_lm(self._create_loss(training.rows), weights, steps)
        weights = weights.clone().requires_grad_()
        if stage == "adam":
            optimizer: torch.optim.Optimizer = torch.optim.Adam([weights], lr=self.learning_rate)
        else:
            optimizer = torch.optim.SGD([weights], lr=self.backpropagation_rate, momentum=0.9)
        loss_fns = (self._create_loss(training.get_batch(step)) for step in range(steps))
        return gradient_trainers.run_gradient_descent(optimizer, loss_fns, weights)


class RMOClassifier(SwarmClassifier, MlpEstimator):
    """A tanh multilayer perceptron trained by a swarm optimiser, a gradient method, or both.

    Args:
        hidden: Units in each hidden layer.
        method: Optimiser name; "cs" and "abc" give the paper's CSNN and ABCNN.
        budget: Fitness evaluations.
        random_state: Random seed; None gives a different result on each `fit`.
        population: Population size; None uses the optimiser's default.
        trainer: "swarm", a gradient method, or both in sequence; see `TRAINER_STAGES`.
        loss: "mse" of sigmoid outputs, as in the paper, or "log_loss" of softmax outputs.
        steps: Steps per gradient method; None is 100 for Levenberg-Marquardt and 300 otherwise.
        learning_rate: Adam's learning rate.
        penalty: Adds penalty · ‖weights‖² / (rows · classes) to the loss.
        components: Principal components of the standardised inputs; None disables PCA.
        balanced: Weight samples inversely to their class frequency.
        batch_size: Rows sampled per generation or step, if the data has more rows than this.
        device: Torch device for training. Prediction runs on the CPU.

    Attributes:
        weights_: The network's weights as one vector.
        history_: Best fitness after each generation.
        loss_curve_: Loss at each step of the gradient methods.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> RMOClassifier(hidden=(5,), budget=1000).fit(X, y).predict_proba(X).shape
        (150, 3)
    """
