"""The optimiser loop that trains weights, in blocks of evaluations that can be checkpointed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from medswarm.optimizers import Optimizer
from medswarm.optimizers.group import OptimizerGroup
from medswarm.seeds import derive_seed

BLOCK_EVALUATIONS = 2000
# Size limit of the largest intermediate tensor. A CPU is fastest if it fits in the cache.
MAX_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}

Objective = Callable[[Tensor], Tensor]  # [members, candidates, size] -> [members, candidates]


class RowBatch(NamedTuple):
    inputs: Tensor  # [N, features]
    targets: Tensor  # [N, classes] one-hot, or the targets of an outcome
    weights: Tensor  # [N]

    def take(self, index: Tensor | slice) -> "RowBatch":
        return RowBatch(*(tensor[index] for tensor in self))


class SharedObjective(ABC):
    """An `Objective` that can be evaluated together with those of other trainings."""

    @abstractmethod
    def __call__(self, candidates: Tensor) -> Tensor: ...

    @abstractmethod
    def get_key(self, candidate_count: int) -> Hashable | None:
        """Return a key that is equal for objectives that `concatenate` accepts, or None."""

    @abstractmethod
    def concatenate(self, others: Sequence[Self]) -> Self:
        """Return the objective of all members. Each member's fitness must stay the same."""


def get_chunk_size(tensor: Tensor, candidate_numel: int) -> int:
    """Return the number of candidates that one call evaluates on the device of `tensor`."""
    return max(1, MAX_CHUNK_ELEMENTS["cuda" if tensor.is_cuda else "cpu"] // candidate_numel)


def evaluate_in_chunks(objective: Objective, candidates: Tensor, candidate_numel: int) -> Tensor:
    """Evaluate `candidates` [..., P, size] in chunks of at most `MAX_CHUNK_ELEMENTS` elements.

    `candidate_numel` is the size of the largest intermediate tensor for one candidate.
    """
    chunk_size = get_chunk_size(candidates, candidate_numel)
    if chunk_size >= candidates.shape[-2]:
        return objective(candidates)
    return torch.cat([objective(chunk) for chunk in candidates.split(chunk_size, dim=-2)], dim=-1)


@dataclass(eq=False)
class SwarmTraining:
    """Runs one optimiser per ensemble member, and evaluates all their candidates in one call.

    If `optimizers` is empty, the best weights remain `initial_weights` [members, size].
    """

    rows: RowBatch
    build_objective: Callable[[RowBatch], Objective]
    optimizers: list[Optimizer]
    initial_weights: Tensor
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        self.history: list[Tensor] = []
        is_full_batch = len(self.rows.inputs) <= self.batch_size
        self.full_batch_objective = self.build_objective(self.rows) if is_full_batch else None

    @property
    def block_count(self) -> int:
        return ceil(self.optimizers[0].budget / BLOCK_EVALUATIONS) if self.optimizers else 0

    @property
    def best_weights(self) -> Tensor:
        if not self.optimizers:
            return self.initial_weights
        return torch.stack([optimizer.best_x for optimizer in self.optimizers])

    def get_batch(self, step: int) -> RowBatch:
        """Return all rows if they fit `batch_size`, else a sample seeded by `seed` and `step`."""
        if self.full_batch_objective:
            return self.rows
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "batch", step))
        index = torch.randint(len(self.rows.inputs), (self.batch_size,), generator=generator)
        return self.rows.take(index.to(self.initial_weights.device, non_blocking=True))

    def run(self) -> None:
        """Run all blocks."""
        if self.optimizers:
            self.run_block(self.block_count - 1)

    @torch.inference_mode()
    def run_block(self, block_index: int) -> None:
        """Run generations until the optimisers are done or reach the end of `block_index`."""
        with closing(OptimizerGroup(self.optimizers)) as group:
            while group.has_budget((block_index + 1) * BLOCK_EVALUATIONS):
                self._run_generation(group)

    def _run_generation(self, group: OptimizerGroup) -> None:
        candidates = group.ask()
        if self.full_batch_objective is None and self.history:
            fitness, min_loss = self._score_against_best(group, candidates)
        else:
            objective = self.full_batch_objective or self.build_objective(self.get_batch(0))
            fitness, min_loss = objective(candidates), None
        group.tell(fitness)
        self.history.append(group.best_fitness if min_loss is None else min_loss)

    def _score_against_best(
        self, group: OptimizerGroup, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the fitness of `candidates` on a new minibatch, and the lowest loss on it.

        Losses on different minibatches are not comparable: a low-loss minibatch would fix the best
        weights permanently. So the best weights are re-evaluated, and a candidate's fitness is
        their fitness plus its loss difference from them.
        """
        objective = self.build_objective(self.get_batch(len(self.history)))
        losses = objective(torch.cat([group.best_x[:, None], candidates], dim=1))
        differences = losses[:, 1:] - losses[:, :1]
        return group.best_fitness[:, None] + differences, losses.amin(1).double()

    def state_dict(self) -> dict[str, Any]:
        history = torch.stack(self.history) if self.history else torch.empty(0)
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimizers": states, "history": history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self.history = list(state["history"].to(self.initial_weights.device))
