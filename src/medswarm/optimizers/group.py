"""Steps several optimisers as one, so that they share the overhead of each tensor operation.

A stacked optimiser has one more dimension, of size M, after the agents: `x` is [N, M, D], `fitness`
is [N, M] and `best` is [M, D]. An algorithm whose steps index agents from the front and coordinates
from the back therefore runs on a stack unchanged.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from medswarm.optimizers.base import Optimizer
from medswarm.optimizers.registry import resolve_optimizer

STACKABLE_METHODS = ("rmo", "pso", "apso", "wca", "wca-pso", "wca-apso", "iwca-apso")
# From this many coordinates in a population, a CPU's arithmetic outweighs the overhead.
_MAX_CPU_ELEMENTS = 2**14


@cache
def _get_stackable_types() -> frozenset[type[Optimizer]]:
    return frozenset(map(resolve_optimizer, STACKABLE_METHODS))


def get_stack_key(optimizer: Optimizer) -> tuple[object, ...] | None:
    """Return a key that is equal for optimisers that can be stacked, or None if it runs alone."""
    span = optimizer.span
    is_large = span.is_cpu and optimizer.population * optimizer.dimensions >= _MAX_CPU_ELEMENTS
    if type(optimizer) not in _get_stackable_types() or span.dtype != torch.float32 or is_large:
        return None
    scalars = tuple(
        (name, value)
        for name, value in vars(optimizer).items()
        if name != "seed" and isinstance(value, int | float)
    )
    return type(optimizer), span.device, scalars


def _get_member_dim(state: Tensor) -> int:
    """Coordinates (float32) stay last. Fitness values, indices and masks get a new last dim."""
    return -2 if state.dtype == torch.float32 else -1


class _StackMixin(Optimizer):
    """Holds the state of `members`. Each member draws the random values that it draws alone."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members
        for name, value in vars(members[0]).items():
            if torch.is_tensor(value):
                value = torch.stack([vars(m)[name] for m in members], _get_member_dim(value))
            setattr(self, name, value)

    def update_members(self) -> None:
        for name, value in vars(self).items():
            if name == "seed" or name[0] == "_":
                continue
            values = [value] * len(self._members)
            if torch.is_tensor(value):
                parts = value.unbind(_get_member_dim(value))
                values = [part.contiguous() for part in parts]
            for member, member_value in zip(self._members, values, strict=True):
                setattr(member, name, member_value)

    def _seed_generator(self, offset: int) -> None:
        for member in self._members:
            member._seed_generator(offset)

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        samples = [member.sample_uniform(low, high, *shape) for member in self._members]
        return torch.stack(samples, 1)


@cache
def _create_stack_type(optimizer_type: type[Optimizer]) -> Callable[..., Any]:
    return type(f"Stacked{optimizer_type.__name__}", (_StackMixin, optimizer_type), {})


class OptimizerGroup:
    """The ask/tell interface of M optimisers whose batches have equal sizes.

    Each gives the result that it gives alone. Its own state is outdated until `close` is called.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members
        keys = set(map(get_stack_key, members)) if len(members) > 1 else {None}
        self._can_stack = len(keys) == 1 and None not in keys
        self._stack: _StackMixin | None = None

    def has_budget(self, limit: int) -> bool:
        """Return whether fewer than `limit` evaluations are done, and the budget allows more."""
        optimizer = self._stack or self._members[0]
        return not optimizer.done and optimizer.evaluations < limit

    @property
    def best_x(self) -> Tensor:
        """The best points [M, D]."""
        return self._stack.best_x if self._stack else torch.stack([m.best for m in self._members])

    @property
    def best_fitness(self) -> Tensor:
        """The best scores [M]."""
        if self._stack:
            return self._stack.best_fitness
        return torch.cat([member.best_score for member in self._members])

    def ask(self) -> Tensor:
        """Return the candidates [M, n, D]."""
        first_member = self._members[0]
        # The first generation creates the state that is stacked.
        if self._can_stack and not self._stack and first_member.generation:
            member_type: type = type(first_member)
            self._stack = _create_stack_type(member_type)(self._members)
        if self._stack:
            return self._stack.ask().transpose(0, 1).contiguous()
        return torch.stack([member.ask() for member in self._members])

    def tell(self, fitness: Tensor) -> None:
        """Report the `fitness` [M, n] of the last candidates."""
        if self._stack:
            self._stack.tell(fitness.T)
            return
        for member, scores in zip(self._members, fitness.unbind(), strict=True):
            member.tell(scores)

    def close(self) -> None:
        """Copy the stacked state back to the members."""
        if self._stack:
            self._stack.update_members()
            self._stack = None
