"""A multilayer perceptron with a flat weight vector, evaluated for a whole population at once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from sklearn.utils import gen_batches
from torch import Tensor
from torch.nn.functional import pad

from medswarm.models.fitted.layers import RECURRENT_STEPS, get_layer_shapes
from medswarm.models.swarm.swarm_training import (
    RowBatch,
    SharedObjective,
    evaluate_in_chunks,
    get_chunk_size,
)

_LM_TOLERANCE = 1e-4  # stop when a step reduces the loss by less than this fraction
_MAX_JACOBIAN_ELEMENTS = 2**24  # per chunk of rows


@dataclass(frozen=True)
class Architecture:
    widths: tuple[int, ...]  # from inputs to outputs
    recurrent: bool = False  # each hidden layer is an Elman layer
    softmax: bool = False  # softmax with log-loss if true, else sigmoid with squared error

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return get_layer_shapes(self.widths, self.recurrent)

    @property
    def size(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    def compute_logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """Return logits [P, outputs, N] for `weights` [P, size], `inputs` [F, N] or [P, F, N]."""
        return self.apply_layers(self.unpack_layers(weights), append_bias_input(inputs))

    def unpack_layers(self, weights: Tensor) -> list[Tensor]:
        """Return the layers' operands [P, ...], which do not depend on the inputs.

        A layer is Wx/√fan_in + b, so the same weight bounds apply to layers of any width.
        Hidden units are tanh(z) = 2·sigmoid(2z) − 1, since a sigmoid costs a third as much: a
        hidden layer's gain of 2 gives the 2z, and the next layer applies the scale and shift.

        The first layer is one matrix, whose last column is the bias. The matrices and biases of
        the other layers follow, then any feedback matrices.
        """
        chunks = weights.split_with_sizes([rows * columns for rows, columns in self.shapes], dim=1)
        blocks = [chunk.view(-1, *shape) for chunk, shape in zip(chunks, self.shapes, strict=True)]
        for layer in range(1, len(self.widths) - 1):
            blocks[2 * layer + 1] = _shift_biases(*blocks[2 * layer : 2 * layer + 2])
        first_layer = torch.cat(blocks[:2], dim=2).mul_(self._gains[0] * self.widths[0] ** -0.5)
        return [first_layer, *blocks[2:]]

    def apply_layers(self, layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """Return logits [P, outputs, N] for the results of `unpack_layers`, `append_bias_input`."""
        z = layers[0] @ inputs
        hidden_count = len(self.widths) - 2
        for layer in range(1, hidden_count + 1):
            if self.recurrent:
                z = _unroll_elman(layers[2 * hidden_count + layer], z)
            matrices, biases = layers[2 * layer - 1 : 2 * layer + 1]
            z = _apply_next_layer(matrices, biases, z.sigmoid_(), self._gains[layer])
        return z

    @cached_property
    def _gains(self) -> list[int]:
        return [2] * (len(self.widths) - 2) + [1]


def append_bias_input(inputs: Tensor) -> Tensor:
    """Append a row of √F to `inputs` [..., F, N], so that one product also adds the biases."""
    return pad(inputs, (0, 0, 0, 1), value=inputs.shape[-2] ** 0.5).contiguous()


def _shift_biases(matrices: Tensor, biases: Tensor) -> Tensor:
    return biases.sub(matrices.sum(2, keepdim=True), alpha=matrices.shape[2] ** -0.5)


def _apply_next_layer(matrices: Tensor, biases: Tensor, activations: Tensor, gain: int) -> Tensor:
    alpha = 2 * gain * matrices.shape[2] ** -0.5
    return torch.baddbmm(biases, matrices, activations, beta=gain, alpha=alpha)


def _unroll_elman(feedback: Tensor, z: Tensor) -> Tensor:
    """Return an Elman layer's final pre-activation. Rows are unordered, so each starts at 0."""
    state, biases = z, _shift_biases(feedback, z / 2)
    for _ in range(RECURRENT_STEPS - 1):
        state = _apply_next_layer(feedback, biases, state.sigmoid(), gain=2)
    return state


class MlpLoss:
    """Weighted mean error over rows and outputs against one-hot targets, plus an L2 penalty."""

    def __init__(self, architecture: Architecture, rows: RowBatch, decay: float) -> None:
        self.architecture, self.rows, self.decay = architecture, rows, decay
        self.inputs = append_bias_input(rows.inputs.T)
        self.targets = rows.targets.T.contiguous()
        self.error_weights = (rows.weights / self.targets.numel()).expand_as(self.targets).flatten()

    def __call__(self, weights: Tensor) -> Tensor:
        """Return the loss [P] of `weights` [P, size]."""
        logits = self.architecture.apply_layers(
            self.architecture.unpack_layers(weights), self.inputs
        )
        return self.score_logits(logits, (weights * weights).sum(1))

    def score_logits(self, logits: Tensor, squared_norms: Tensor) -> Tensor:
        """Return the loss [P] of networks with these `logits` and squared norms of weights."""
        if self.architecture.softmax:
            errors = logits.log_softmax(1) * -self.targets
        else:
            errors = logits.sigmoid_()
            errors = errors - self.targets if errors.requires_grad else errors.sub_(self.targets)
            errors.square_()
        return torch.addmv(squared_norms, errors.flatten(1), self.error_weights, beta=self.decay)

    def compute_normal_equations(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return JᵀJ and Jᵀe, for the errors e whose squares sum to the loss × rows × outputs."""
        return compute_normal_equations(self.architecture, self.rows, weights)

    def has_converged(self, loss: float, improvement: float) -> bool:
        """Whether Levenberg-Marquardt stops after a step that gained `improvement`."""
        return improvement < _LM_TOLERANCE * loss


class MlpObjective(SharedObjective):
    """The fitness of M populations of one architecture, each with the rows of its own loss."""

    def __init__(self, losses: Sequence[MlpLoss]) -> None:
        self.losses, self.architecture = losses, losses[0].architecture
        row_count = max(len(loss.rows.inputs) for loss in losses)
        self.candidate_numel = row_count * max(self.architecture.widths[1:])

    def __call__(self, candidates: Tensor) -> Tensor:
        return evaluate_in_chunks(self._evaluate, candidates, self.candidate_numel)

    def _evaluate(self, candidates: Tensor) -> Tensor:
        if len(self.losses) == 1:
            return self.losses[0](candidates[0])[None]
        weights = candidates.flatten(0, 1)
        operands = (weights * weights).sum(1), *self.architecture.unpack_layers(weights)
        parts = zip(self.losses, *(item.chunk(len(self.losses)) for item in operands), strict=True)
        # One population at a time, since its activations then stay in the CPU's cache.
        return torch.stack(
            [
                loss.score_logits(self.architecture.apply_layers(layers, loss.inputs), norms)
                for loss, norms, *layers in parts
            ]
        )

    def get_key(self, candidate_count: int) -> Hashable | None:
        inputs = self.losses[0].inputs
        is_one_chunk = candidate_count <= get_chunk_size(inputs, self.candidate_numel)
        # On CUDA, the order of a sum's terms depends on the number of sums.
        return self.architecture if is_one_chunk and inputs.is_cpu else None

    def concatenate(self, others: Sequence[Self]) -> Self:
        return type(self)([loss for objective in (self, *others) for loss in objective.losses])


@torch.enable_grad()
def compute_normal_equations(
    architecture: Architecture,
    rows: RowBatch,
    weights: Tensor,
    activation: Callable[[Tensor], Tensor] = torch.sigmoid,
) -> tuple[Tensor, Tensor]:
    """Return JᵀJ and Jᵀe for the weighted errors e, accumulated over chunks of `rows`."""
    size = architecture.size
    hessian, gradient = weights.new_zeros(size, size), weights.new_zeros(size, 1)
    for chunk in gen_batches(len(rows.inputs), _MAX_JACOBIAN_ELEMENTS // size):
        inputs, targets, row_weights = rows.take(chunk)
        # With one copy of the weights per row, one backward pass gives every row of J.
        row_parameters = weights.expand(len(inputs), -1).clone().requires_grad_()
        outputs = activation(
            architecture.compute_logits(row_parameters, inputs[:, :, None])[..., 0]
        )
        for errors in ((outputs - targets) * row_weights.sqrt()[:, None]).T:
            (jacobian,) = torch.autograd.grad(errors.sum(), row_parameters, retain_graph=True)
            hessian.addmm_(jacobian.T, jacobian)
            gradient.addmm_(jacobian.T, errors.detach()[:, None])
    return hessian, gradient
