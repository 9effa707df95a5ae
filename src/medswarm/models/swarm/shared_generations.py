"""Runs the generations of several small trainings together, such as those of a run's folds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import cast

import torch

from medswarm.models.swarm.swarm_training import SharedObjective, SwarmTraining
from medswarm.optimizers.group import get_stack_key

# Trainings that share generations end together, so a killed run loses all of them.
_MAX_BUDGET = 1_000_000

# Returns once it has passed its training to `run_trainings`, with those of other coroutines.
training_submitter: ContextVar[Callable[[SwarmTraining], None] | None] = ContextVar(
    "training_submitter", default=None
)


def run_training(training: SwarmTraining) -> None:
    """Run `training`, together with others if it can and `training_submitter` is set."""
    submit = training_submitter.get()
    if submit and _get_key(training):
        submit(training)
    else:
        training.run()


def run_trainings(trainings: Sequence[SwarmTraining]) -> None:
    """Run all `trainings`. Each gives the result that it gives alone."""
    groups = defaultdict(list)
    for training in trainings:
        groups[_get_key(training) or id(training)].append(training)
    for group in groups.values():
        if len(group) == 1:
            group[0].run()
        else:
            _run_as_members(group)


def _get_key(training: SwarmTraining) -> Hashable | None:
    """Return a key that is equal for trainings that can share generations, or None."""
    objective = training.full_batch_objective
    if not isinstance(objective, SharedObjective) or len(training.optimizers) != 1:
        return None
    (optimizer,) = training.optimizers
    keys = objective.get_key(optimizer.population), get_stack_key(optimizer)
    return keys if all(keys) and optimizer.budget <= _MAX_BUDGET else None


def _run_as_members(trainings: Sequence[SwarmTraining]) -> None:
    first, *others = (cast(SharedObjective, item.full_batch_objective) for item in trainings)
    ensemble = replace(
        trainings[0],
        build_objective=lambda _: first.concatenate(others),
        optimizers=[training.optimizers[0] for training in trainings],
    )
    ensemble.run()
    histories = torch.stack(ensemble.history).split(1, dim=1)
    for training, history in zip(trainings, histories, strict=True):
        training.history = list(history)
