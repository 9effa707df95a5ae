"""Water Cycle Algorithm (Eskandar et al., 2012)."""

from math import inf

import torch
from torch import Tensor

from medswarm.optimizers.base import Optimizer
from medswarm.optimizers.steps import normalize_fitness, take_rows


class WCA(Optimizer):
    """Streams move towards their river or the sea, and rivers towards the sea.

    Row 0 of `x` is the sea, which does not move; the rivers follow, then the streams. A follower
    with lower fitness than its leader swaps rows with it. A basin is a leader and its streams.
    """

    min_population = 3
    stored_keys = Optimizer.stored_keys | {
        "leader_count": "leaders",
        "indices": "slot",
        "leader_index": "leader",
    }

    evaporation: float = 0.1  # probability that a river's streams are resampled

    def initialize_state(self) -> None:
        self.leader_count = 4 if self.population >= 12 else 2
        self.indices = torch.arange(self.population, device=self.x.device)
        self.reorder_agents(self.fitness.argsort(stable=True))
        leader_rows, stream_leaders = self.indices[: self.leader_count], self.allocate_streams()
        self.leader_index = torch.cat([torch.zeros_like(leader_rows), stream_leaders])
        self.outside_basin = torch.cat([leader_rows, stream_leaders]) != leader_rows[:, None]

    def allocate_streams(self) -> Tensor:
        """Return each stream's leader, in proportion to its fitness margin over the best stream."""
        cost = normalize_fitness(self.fitness)
        advantage = (cost[self.leader_count] - cost[: self.leader_count] + 1e-12).cumsum(0)
        stream_count = self.population - self.leader_count
        position = (self.indices[:stream_count] + 0.5) / stream_count
        return (position.unsqueeze(1) * advantage[-1] > advantage[:-1]).sum(1)

    def propose(self) -> Tensor:
        new_x = self.move_agents()
        return (self.apply_evaporation(new_x) if self.evaporation else new_x)[1:]

    def get_leaders(self) -> Tensor:
        return take_rows(self.x, self.leader_index)

    def move_agents(self) -> Tensor:
        """Return x + 2r(L − x), where L is the agent's leader."""
        return self.x.lerp(self.get_leaders(), self.sample_uniform(0, 2))

    def apply_evaporation(self, new_x: Tensor) -> Tensor:
        """Resample the streams of each river that evaporates, at random or on reaching the sea."""
        count = self.leader_count
        sea_mask = torch.linalg.vector_norm(self.x[:count] - self.x[0], dim=-1) < 1e-16
        rain_mask = (sea_mask | (self.rand(count) < self.evaporation)) & (self.indices[:count] > 0)
        resample_mask = take_rows(rain_mask, self.leader_index).unsqueeze(-1)
        return torch.where(resample_mask, self.sample_points(self.population), new_x)

    def update(self, x: Tensor, fitness: Tensor) -> None:
        self.x = torch.cat([self.x[:1], x])
        self.fitness = torch.cat([self.fitness[:1], fitness])
        self.reorder_agents(self.compute_promotion_order())

    def compute_promotion_order(self) -> Tensor:
        """Return the permutation that makes each basin's best its leader, and the best the sea."""
        leader_rows = self.indices[: self.leader_count]
        finite_fitness = self.fitness.nan_to_num()  # a failed member must rank before non-members
        scores, best_rows = torch.where(self.outside_basin, inf, finite_fitness).min(1)
        order = self.indices.scatter(0, best_rows, leader_rows).scatter_(0, leader_rows, best_rows)
        best_basin = scores.argmin(0, keepdim=True)
        sea_row = take_rows(best_rows, best_basin)
        return order.scatter(0, best_basin, best_rows[:1]).scatter_(0, leader_rows[:1], sea_row)

    def reorder_agents(self, order: Tensor) -> None:
        self.x, self.fitness = take_rows(self.x, order), take_rows(self.fitness, order)
