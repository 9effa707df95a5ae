"""RMO, the wasp colony optimiser of the wasp paper (RMO-NN)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from medswarm.optimizers.base import Optimizer


class RMO(Optimizer):
    """Queens move towards the best point, while workers search around their current position.

    The paper gives the two moves but no constant, queen threshold or acceptance rule, and with
    fixed step sizes its workers only random-walk. We make the best 80% queens, scale both step
    sizes by `decay` over the run and use greedy selection. `as_printed` overrides the other options
    with fixed steps, 20% queens, δ = 0.01R and no acceptance test.
    """

    network_options: ClassVar[dict[str, Any]] = {"alpha": 0.9, "delta": 0.03, "decay": 0.1}
    stored_keys = Optimizer.stored_keys | {"step_decay": "shrink"}

    alpha: float = 0.5  # α, a queen's attraction to the best point
    beta: float = 0.1  # β, a worker's initial step size, as a fraction of the span
    delta: float = 0.25  # δ₀, a queen's initial jitter, as a fraction of the span
    decay: float | None = None  # k, final over initial step size; None derives it from `budget`
    queens: float = 0.8
    greedy: bool = True
    as_printed: bool = False

    def initialize_state(self) -> None:
        if self.as_printed:
            self.queens, self.delta, self.decay, self.greedy = 0.2, 0.01, 1.0, False
        # With a small `budget`, a strong decay causes premature convergence.
        default_decay = min(max(5 / self.budget, 0.0004), 0.3)
        self.step_decay = default_decay if self.decay is None else self.decay

    def propose(self) -> Tensor:
        """Queens: x + α(g − x) + U(−δ, δ). Workers: x + β·U(−1, 1)·R."""
        rank = self.fitness.argsort(dim=0, stable=True).argsort(0).unsqueeze(-1)
        is_queen = (rank < max(round(self.queens * self.population), 1)).to(self.x.dtype)
        step = (self.beta + (self.delta - self.beta) * is_queen) * self.step_decay**self.progress
        new_x = torch.lerp(self.x, self.best, self.alpha * is_queen)
        return new_x.addcmul_(self.sample_uniform(-1, 1).mul_(step), self.span)

    def update(self, x: Tensor, fitness: Tensor) -> None:
        if self.greedy:
            self.select_greedily(x, fitness)
        else:
            super().update(x, fitness)
