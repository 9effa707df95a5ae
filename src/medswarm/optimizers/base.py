"""The ask/tell base class, which manages budget, bounds, seeds, best point and state."""

from copy import deepcopy
from inspect import get_annotations
from math import inf, sqrt
from typing import Any, ClassVar, get_origin

import torch
from torch import Tensor

from medswarm.errors import ConfigError, RunError, format_suggestion
from medswarm.optimizers.rng import RandomMixin
from medswarm.optimizers.steps import take_rows
from medswarm.seeds import derive_seed


class Optimizer(RandomMixin):
    """Base class of ask/tell minimisers over a bounded box.

    The caller repeats `ask`, evaluation and `tell` until `done`. A subclass implements `propose`,
    and may override `sample_initial_points`, `initialize_state` and `update`. Its annotated class
    attributes with defaults are its options. Its public instance attributes are its state.

    Args:
        lower: Lower bounds [D]. Their device and dtype are those of the candidates.
        upper: Upper bounds [D].
        budget: Total number of evaluations.
        population: Number of agents, by default derived from `budget`.
        seed: Seed of the optimiser's private random generator.
        start: Points [K, D] that replace the first K candidates.
        **options: Options of the subclass.

    Example:
        >>> class LocalSearch(Optimizer):
        ...     def propose(self):
        ...         return self.best + 0.1 * self.span * self.randn()
        >>> optimizer = LocalSearch(torch.zeros(2), torch.ones(2), budget=20)
        >>> while not optimizer.done:
        ...     optimizer.tell(optimizer.ask().sum(1))
    """

    sequential: ClassVar[bool] = False  # if true, `population` is the batch size of `ask`
    min_population: ClassVar[int] = 2
    network_options: ClassVar[dict[str, Any]] = {}
    search_options: ClassVar[dict[str, Any]] = {}  # defaults of a search without a surrogate
    # Population and generation count when it maximises a surrogate's acquisition function.
    acquisition_budget: ClassVar[tuple[int, int]] = (96, 16)
    # Attribute name -> `state_dict` key, where they differ. The keys are part of the run format.
    stored_keys: ClassVar[dict[str, str]] = {"failure_count": "failed"}

    x: Tensor  # [N, D] agent positions
    fitness: Tensor  # [N] agent fitness, float64, +inf for a failed evaluation
    improved: Tensor  # [1] whether the last batch lowered `best_score`

    def __init__(
        self,
        lower: Tensor,
        upper: Tensor,
        *,
        budget: int,
        population: int | None = None,
        seed: int = 0,
        start: Tensor | None = None,
        **options: Any,
    ) -> None:
        self.lower, self.upper = _validate_bounds(lower, upper)
        self.span = self.upper - self.lower
        self.dimensions = len(self.span)
        self.budget = _validate_count("budget", budget)
        requested_size = self.get_default_population() if population is None else population
        self.population = max(_validate_count("population", requested_size), self.min_population)
        self.seed = derive_seed(seed, "optimizer")
        self.start = None if start is None else self._validate_start(start)
        self.check_options(options)
        vars(self).update(options)

        self.evaluations = self.generation = 0
        self.pending: Tensor | None = None
        self.best = self.lower + self.span / 2
        self.best_score = self.span.new_full((1,), inf, dtype=torch.float64)
        self.failure_count = self.span.new_zeros((), dtype=torch.long)
        self._device, self._dtype = self.span.device, self.span.dtype
        self._generator = torch.Generator(self._device)

    # Methods that subclasses override

    def get_default_population(self) -> int:
        """Return 1 for a sequential method, else sqrt(`budget`), capped at 30."""
        return 1 if self.sequential else min(round(sqrt(self.budget)), 30)

    def sample_initial_points(self) -> Tensor:
        return self.sample_points(self.population)

    def initialize_state(self) -> None:
        """Initialise subclass state after `x` and `fitness` are set to the initial population."""

    def propose(self) -> Tensor:
        """Return the next candidates [n, D], which `ask` clips to the bounds.

        Example:
            >>> def propose(self):
            ...     return self.best + 0.1 * self.span * self.randn()
        """
        raise NotImplementedError

    def update(self, x: Tensor, fitness: Tensor) -> None:
        """Update the population from the evaluated candidates. `best` is already updated.

        Args:
            x: Candidates [n, D].
            fitness: Their fitness [n], with +inf for a failed evaluation.

        Example:
            >>> def update(self, x, fitness):
            ...     self.select_greedily(x, fitness)
        """
        self.x, self.fitness = x, fitness

    # Caller interface

    @property
    def done(self) -> bool:
        return self.evaluations >= self.budget

    @property
    def best_x(self) -> Tensor:
        return self.best.clone()

    @property
    def best_fitness(self) -> Tensor:
        """The lowest finite score so far, or +inf."""
        return self.best_score[0].clone()

    @property
    def failures(self) -> int:
        """The number of evaluations whose fitness was NaN or infinite."""
        return int(self.failure_count)

    def ask(self) -> Tensor:
        """Return candidates [n, D] within the budget. Idempotent until `tell` is called.

        Example:
            >>> optimizer = medswarm.optimizers.create("pso", [0.0], [1.0], budget=100)
            >>> candidates = optimizer.ask()
        """
        if self.done:
            raise RunError(f"budget={self.budget} is exhausted; check `done` before `ask`.")
        if self.pending is None:
            with torch.inference_mode():
                self.pending = self._generate_batch()
        return self.pending.clone()

    def tell(self, fitness: Tensor) -> None:
        """Report the fitness of the candidates that the last `ask` returned.

        Args:
            fitness: One value per candidate [n]. Lower is better, and non-finite values rank last.

        Example:
            >>> optimizer = medswarm.optimizers.create("pso", [0.0], [1.0], budget=100)
            >>> optimizer.tell(optimizer.ask().square().sum(1))
        """
        x = self.pending
        if x is None:
            raise RunError("No candidates are pending; call `ask` before `tell`.")
        with torch.inference_mode():
            fitness = torch.as_tensor(fitness, dtype=torch.float64, device=self._device)
            if fitness.shape != x.shape[:-1]:
                shapes = f"shape [{len(x)}], but has shape {list(fitness.shape)}"
                raise ConfigError(f"fitness must have one value per candidate, {shapes}.")
            self._record_batch(x, fitness.nan_to_num(inf, inf, inf))

    def state_dict(self) -> dict[str, Any]:
        """Return a deep copy of the state that determines all later candidates.

        Example:
            >>> optimizer = medswarm.optimizers.create("pso", [0.0], [1.0], budget=100)
            >>> optimizer.load_state_dict(optimizer.state_dict())
        """
        keys = self.stored_keys
        state = {keys.get(name, name): item for name, item in vars(self).items() if name[0] != "_"}
        return {"method": type(self).__name__, "state": self._copy_state(state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, moving its tensors to this optimiser's device."""
        actual = f"{state['method']} in {state['state']['dimensions']} dimensions"
        expected = f"{type(self).__name__} in {self.dimensions} dimensions"
        if actual != expected:
            raise RunError(f"Expected the state of {expected}, but got {actual}.")
        names = {key: name for name, key in self.stored_keys.items()}
        for key, value in self._copy_state(state["state"]).items():
            setattr(self, names.get(key, key), value)
        self._dtype = self.span.dtype

    # Helpers for subclasses, in addition to those of `RandomMixin`

    @property
    def progress(self) -> float:
        """τ, the fraction of `budget` that has been evaluated."""
        return self.evaluations / self.budget

    def sample_points(self, count: int) -> Tensor:
        """Return points [count, D] sampled uniformly within the bounds."""
        return self.lower.addcmul(self.rand(count, self.dimensions), self.span)

    def repair_bounds(self, moved: Tensor, previous: Tensor) -> Tensor:
        """Move each out-of-bounds coordinate midway between `previous` and the violated bound."""
        clipped_x = moved.clamp(self.lower, self.upper)
        return clipped_x.lerp(previous, (clipped_x - moved).sign_().abs_().mul_(0.5))

    def select_greedily(self, x: Tensor, fitness: Tensor) -> Tensor:
        """Replace each agent whose candidate is no worse, and return the acceptance mask [N, 1]."""
        accept_mask = (fitness <= self.fitness).unsqueeze(-1)
        self.x = torch.where(accept_mask, x, self.x)
        self.fitness = torch.minimum(fitness, self.fitness)
        return accept_mask

    def _seed_generator(self, offset: int) -> None:
        self._generator.manual_seed(self.seed + offset)

    def _generate_batch(self) -> Tensor:
        self._seed_generator(2 * self.generation)
        x = self.propose() if self.generation else self.sample_initial_points()
        if self.start is not None:
            x = torch.cat([self.start[: len(x)], x[len(self.start) :]])
            self.start = None
        remaining_count = self.budget - self.evaluations
        x = x if x.shape[0] <= remaining_count else x[:remaining_count]
        return x.clamp(self.lower, self.upper)

    def _record_batch(self, x: Tensor, fitness: Tensor) -> None:
        score, index = fitness.min(0, keepdim=True)
        self.improved = score < self.best_score
        best_row = take_rows(x, index)[0]
        if self.generation:
            best_row = torch.where(self.improved.t(), best_row, self.best)
        self.best = best_row
        self.best_score = torch.minimum(score, self.best_score)
        self.failure_count = self.failure_count + fitness.isposinf().sum(0)
        self.evaluations += x.shape[0]
        self.pending = None
        if not self.done:  # the last batch may be truncated, and needs no update
            # Reseed, so that a state saved between `ask` and `tell` resumes exactly.
            self._seed_generator(2 * self.generation + 1)
            if self.generation:
                self.update(x, fitness)
            else:
                self.x, self.fitness = x, fitness
                self.initialize_state()
        self.generation += 1

    def _copy_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self._device, copy=True) if torch.is_tensor(value) else deepcopy(value)
            for name, value in state.items()
        }

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> None:
        """Raise `ConfigError` if a key of `options` is not an option of this class."""
        valid_names = [
            name
            for base in cls.__mro__
            for name, annotation in get_annotations(base).items()
            if name in vars(base) and name[0] != "_" and get_origin(annotation) is not ClassVar
        ]
        for name in options:
            if name not in valid_names:
                hint = f"Valid options: {valid_names}.{format_suggestion(name, valid_names)}"
                raise ConfigError(f"{cls.__name__} has no option '{name}'. {hint}")

    def _validate_start(self, start: Tensor) -> Tensor:
        start = torch.as_tensor(start, dtype=self.span.dtype, device=self.span.device).detach()
        if start.ndim != 2 or start.shape[1] != self.dimensions or not start.isfinite().all():
            raise ConfigError(f"start must be finite with shape [K, {self.dimensions}]: {start=}.")
        return start.clone()


def _validate_bounds(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    lower = lower if torch.is_tensor(lower) else torch.as_tensor(lower)
    if not lower.is_floating_point():
        lower = lower.to(torch.get_default_dtype())
    upper = torch.as_tensor(upper, dtype=lower.dtype, device=lower.device)
    if lower.ndim != 1 or lower.shape != upper.shape or not len(lower):
        raise ConfigError(f"Expected one bound per dimension: {lower.shape=}, {upper.shape=}.")
    if not ((upper - lower).isfinite() & (lower <= upper)).all():
        raise ConfigError(f"Bounds must be finite with lower <= upper, but got {lower=}, {upper=}.")
    return lower.detach().clone(), upper.detach().clone()


def _validate_count(name: str, count: int) -> int:
    if not 1 <= count < inf or count != int(count):
        raise ConfigError(f"{name} must be an integer >= 1, but got {count}.")
    return int(count)
