"""WCA-PSO, which the mammogram paper names and does not define."""

import torch
from torch import Tensor

from medswarm.optimizers.algorithms.particles.wca import WCA
from medswarm.optimizers.steps import take_rows


class WCAPSO(WCA):
    """Our interpretation: `WCA` with v ← wv + c·r(p − x) + c·r(L − x) and x ← x + v."""

    stored_keys = WCA.stored_keys | {"personal_best": "own_best", "personal_fitness": "own_fitness"}

    inertia: float = 0.6  # w
    pull: float = 1.8  # c, the acceleration coefficient

    def initialize_state(self) -> None:
        self.velocity = torch.zeros_like(self.x)
        self.personal_best, self.personal_fitness = self.x, self.fitness
        super().initialize_state()

    def move_agents(self) -> Tensor:
        self.velocity.mul_(self.inertia)
        self.velocity.addcmul_(self.rand(), self.personal_best - self.x, value=self.pull)
        self.velocity.addcmul_(self.rand(), self.get_leaders() - self.x, value=self.pull)
        return self.x + self.velocity

    def reorder_agents(self, order: Tensor) -> None:
        """Update the personal bests p, then permute them and the velocities by `order`."""
        is_better = (self.fitness <= self.personal_fitness).unsqueeze(-1)
        self.personal_best = take_rows(torch.where(is_better, self.x, self.personal_best), order)
        self.personal_fitness = take_rows(torch.minimum(self.fitness, self.personal_fitness), order)
        self.velocity = take_rows(self.velocity, order)
        super().reorder_agents(order)
