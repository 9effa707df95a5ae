"""Runs tasks, such as folds, in turn, so that their swarm trainings share each generation."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

from medswarm.models.training.coroutine import Coroutine, current_coroutine

if TYPE_CHECKING:
    from medswarm.models.swarm.swarm_training import SwarmTraining

_other_tasks_seconds: ContextVar[float] = ContextVar("other_tasks_seconds", default=0.0)


def read_task_clock() -> float:
    """Return `time.perf_counter()`, less the time that this task has waited for other tasks."""
    return time.perf_counter() - _other_tasks_seconds.get()


def run_in_lockstep(function: Callable[[Any], None], items: Iterable[Any], max_count: int) -> None:
    """Call `function` on each item, with at most `max_count` calls in progress.

    A call suspends when it reaches a swarm training that can share generations. Once all calls have
    suspended or ended, their trainings run together. The results are those of sequential calls.
    """
    for batch in batched(items, max_count):
        _Lockstep().run([partial(function, item) for item in batch])


class _Lockstep:
    def __init__(self) -> None:
        self._trainings: list[SwarmTraining] = []
        self._seconds_per_training = 0.0

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        # These import torch.
        from medswarm.models.swarm.shared_generations import run_trainings, training_submitter

        with ExitStack() as cleanup:
            cleanup.callback(training_submitter.reset, training_submitter.set(self._submit))
            coroutines = []
            for task in tasks:
                coroutines.append(Coroutine(task))
                cleanup.callback(coroutines[-1].cancel)
            while coroutines := [item for item in coroutines if not item.is_done]:
                for coroutine in coroutines:
                    coroutine.resume()
                    coroutine.get_result()  # raises the task's error, if any
                start_time = time.perf_counter()
                run_trainings(self._trainings)
                seconds = time.perf_counter() - start_time
                self._seconds_per_training = seconds / max(1, len(self._trainings))
                self._trainings.clear()

    def _submit(self, training: SwarmTraining) -> None:
        coroutine, start_time = current_coroutine.get(), time.perf_counter()
        assert coroutine
        self._trainings.append(training)
        coroutine.suspend(lambda: True)
        wait_seconds = time.perf_counter() - start_time - self._seconds_per_training
        _other_tasks_seconds.set(_other_tasks_seconds.get() + wait_seconds)
