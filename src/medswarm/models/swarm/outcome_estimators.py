"""The swarm-trained MLP and the EELM with the loss of regression or survival.

`fit` takes the task's standardised targets as `y`, and `fitted_` has the task's one output.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from medswarm.models.fitted import (
    ElmEnsemble,
    Fitted,
    LinearPredictor,
    Perceptron,
    PerceptronPredictor,
)
from medswarm.models.ridge import approximate_loss, fit_ridge, fit_working_response
from medswarm.models.swarm.eelm import RidgeObjective
from medswarm.models.swarm.eelm_classifier import EelmEstimator
from medswarm.models.swarm.mlp import Architecture, MlpLoss, compute_normal_equations
from medswarm.models.swarm.rmo_classifier import MlpEstimator
from medswarm.models.swarm.swarm_training import RowBatch, SwarmTraining
from medswarm.tasks.outcome import OutcomeTask

_LM_TOLERANCE = 1e-5  # absolute, since outliers and risk sets add a large constant to the loss


class OutcomeMlpLoss(MlpLoss):
    """The task's mean loss of a network with no output activation, plus an L2 penalty."""

    def __init__(
        self, architecture: Architecture, rows: RowBatch, decay: float, task: OutcomeTask
    ) -> None:
        super().__init__(architecture, rows, decay)
        self.task = task

    def score_logits(self, logits: Tensor, squared_norms: Tensor) -> Tensor:
        losses = self.task.compute_population_loss(logits.mT, self.rows.targets)
        return losses + self.decay * squared_norms

    def compute_normal_equations(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.architecture.compute_logits(weights, self.rows.inputs.T)[0].T
        arrays = (tensor.cpu().double().numpy() for tensor in (logits, self.rows.targets))
        responses, row_weights = (
            torch.from_numpy(array).to(logits) for array in approximate_loss(self.task, *arrays)
        )
        rows = RowBatch(self.rows.inputs, responses, row_weights[:, 0] / 2)
        return compute_normal_equations(self.architecture, rows, weights, torch.positive)

    def has_converged(self, loss: float, improvement: float) -> bool:
        return improvement < _LM_TOLERANCE


@dataclass(eq=False, repr=False)
class OutcomeMlpEstimator(MlpEstimator):
    backpropagation_rate = 0.1  # the loss has about 16 times the curvature of a sigmoid's MSE

    task: OutcomeTask = field(kw_only=True)

    def _check_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(X), np.asarray(y)

    def _encode_targets(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y, np.ones(len(y))

    def _count_outputs(self, rows: RowBatch) -> int:
        return 1

    def _create_loss(self, rows: RowBatch) -> MlpLoss:
        return OutcomeMlpLoss(self._architecture, rows, self.decay_, self.task)

    def _convert_network(self, network: Perceptron) -> Fitted:
        return PerceptronPredictor(network.weights, network.biases, network.feedback)


class _ResponseObjective(RidgeObjective):
    def encode_targets(self, targets: Tensor) -> Tensor:
        return targets


@dataclass(eq=False, repr=False)
class OutcomeEelmEstimator(EelmEstimator):
    """The fitness is a quadratic approximation of the loss, so one solve scores a candidate.

    The output weights of the best candidates then minimise the loss itself.
    """

    objective_type = _ResponseObjective

    task: OutcomeTask = field(kw_only=True)

    def _check_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        self.targets_ = np.asarray(y)
        return np.asarray(X), self.targets_

    def _encode_targets(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        responses, weights = fit_working_response(self.task, inputs, y)
        return responses, weights[:, 0]

    def _finalize_model(self, training: SwarmTraining) -> Fitted:
        self.weights_ = training.best_weights.cpu().numpy()
        inputs = training.rows.inputs.cpu().numpy()
        outputs = np.zeros((self.members, self.units + 1, 1))
        for index in range(self.members):
            member = self._create_ensemble(outputs, slice(index, index + 1))
            activations = member.compute_activations(inputs, np)
            output = fit_ridge(self.task, activations, self.targets_, self.penalty)
            outputs[index] = np.r_[output.weights, output.biases[None]]
        model = self._create_ensemble(outputs, slice(None))
        model.output = LinearPredictor(model.output.weights, model.output.biases)
        return model

    def _create_ensemble(self, outputs: np.ndarray, members: slice) -> ElmEnsemble:
        weights, centres = self.weights_[members], self.centres_[members]
        return ElmEnsemble.from_members(weights, centres, self.width_, outputs[members])
