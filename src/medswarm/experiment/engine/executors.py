"""Executors for folds and trials: in process, in a local process pool, or on a Ray cluster."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any

import torch

from medswarm.errors import MedswarmError, RunError, get_first_line, import_extra
from medswarm.experiment.engine.study import Study
from medswarm.models.hardware import release_gpu_memory, resolve_device, resolve_network_device
from medswarm.models.training.lockstep import run_in_lockstep
from medswarm.processes import keep_freed_memory, start_pool

Task = Callable[..., Any]
CallArgs = Sequence[tuple[Any, ...]]

_MAX_RETRIES = 3
_MAX_AUTO_LOCKSTEP_FOLDS = 16
_worker_study: list[Study] = []


class Executor:
    """Runs every task in this process."""

    def __init__(self, study: Study) -> None:
        self.study, self.worker_count = study, study.config.cluster.workers
        self.cleanup = ExitStack()

    def map(self, task: Task, calls: CallArgs) -> Iterator[Any]:
        """Yield `task(study, *args)` for each `args` in `calls`, in order of completion."""
        return (task(self.study, *args) for args in calls)

    def run_drivers(self, driver: Callable[[Any], None], folds: Iterable[Any]) -> None:
        """Call `driver` for each fold. A driver submits its expensive work through `map`."""
        if self.worker_count == 1:
            for fold in folds:
                driver(fold)
            return
        with _open_thread_pool(self.worker_count) as pool:
            list(pool.map(driver, folds))


class InterleavedExecutor(Executor):
    """Runs every task in this process, and interleaves the tasks' network trainings."""

    def __init__(self, study: Study) -> None:
        from medswarm.models.training.scheduler import open_scheduler  # imports Lightning

        super().__init__(study)
        fit_count = study.config.cluster.concurrent_fits
        scheduler = open_scheduler(resolve_network_device(study.config.device), fit_count)
        self.scheduler = self.cleanup.enter_context(scheduler)
        study.concurrent_fold_count = self.scheduler.max_fit_count

    def map(self, task: Task, calls: CallArgs) -> Iterator[Any]:
        return self.scheduler.map(lambda args: task(self.study, *args), calls)

    def run_drivers(self, driver: Callable[[Any], None], folds: Iterable[Any]) -> None:
        list(self.scheduler.map(driver, folds))


class LockstepExecutor(Executor):
    """Runs every task in this process, and the generations of the folds' swarms together."""

    def run_drivers(self, driver: Callable[[Any], None], folds: Iterable[Any]) -> None:
        fit_count = self.study.config.cluster.concurrent_fits
        fold_count = _MAX_AUTO_LOCKSTEP_FOLDS if fit_count == "auto" else fit_count
        self.study.concurrent_fold_count = fold_count
        run_in_lockstep(driver, folds, fold_count)


class ProcessExecutor(Executor):
    """Uses one pool per worker, so a crash loses one task, which resumes from its checkpoint."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.thread_count = max(1, torch.get_num_threads() // self.worker_count)
        self.is_closed = False
        self.cleanup.callback(self._kill_workers)
        self.pools = [self._start_pool(slot) for slot in range(self.worker_count)]
        self.idle_slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(self.worker_count):
            self.idle_slots.put(slot)

    def _start_pool(self, slot: int) -> Any:
        environment = {"OMP_NUM_THREADS": str(self.thread_count)}
        if (
            ":" not in (device := self.study.config.device)
            and resolve_device(device).type == "cuda"
        ):
            visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu_ids = visible_ids.split(",") if visible_ids else range(torch.cuda.device_count())
            environment["CUDA_VISIBLE_DEVICES"] = str(gpu_ids[slot % len(gpu_ids)])
        return start_pool(1, environment, _init_worker, self.study)

    def map(self, task: Task, calls: CallArgs) -> Iterator[Any]:
        with _open_thread_pool(self.worker_count) as pool:
            for future in as_completed(
                [pool.submit(self._run_with_retries, task, args) for args in calls]
            ):
                yield future.result()

    def _run_with_retries(self, task: Task, args: tuple[Any, ...]) -> Any:
        slot = self.idle_slots.get()
        try:
            for _ in range(_MAX_RETRIES + 1):
                try:
                    future = self.pools[slot].submit(_run_task, self.thread_count, task, args)
                    return future.result()
                except BrokenProcessPool:
                    if self.is_closed:
                        raise
                    self.pools[slot] = self._start_pool(slot)
        finally:
            self.idle_slots.put(slot)
        raise RunError(
            f"A worker died {_MAX_RETRIES + 1} times on one task, probably out of memory: "
            f"resume with cluster.workers below {self.worker_count}."
        )

    def _kill_workers(self) -> None:
        self.is_closed = True
        for pool in self.pools:
            pool.shutdown(kill_workers=True)


class RayExecutor(Executor):
    """Connects to a cluster and never starts one, since a Ray head requests cloud metadata."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.ray = ray = import_extra("ray", "ray")
        address, device = study.config.cluster.address, study.config.device
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise RunError(f"Cannot connect to a Ray cluster at {address}: {error}") from error
            self.cleanup.callback(ray.shutdown)
        self.study_ref, resources = ray.put(study), ray.cluster_resources()
        self.thread_count = max(1, int(resources["CPU"]) // self.worker_count)
        # A task that requests no GPU sees all GPUs of its node, so cuda:N keeps its meaning.
        gpus = resources.get("GPU", 0) if device in ("auto", "cuda") else 0
        self.submit = ray.remote(
            num_cpus=self.thread_count,
            # Ray's resolution is 1e-4, and rounding up would leave a worker unscheduled.
            num_gpus=gpus and math.floor(1e4 / math.ceil(self.worker_count / gpus)) / 1e4,
            max_retries=_MAX_RETRIES,
            # A reused worker would keep its CUDA context allocated during the next task.
            max_calls=int(bool(gpus) or device.startswith("cuda")),
        )(_run_task).remote

    def map(self, task: Task, calls: CallArgs) -> Iterator[Any]:
        futures = [self.submit(self.thread_count, task, args, self.study_ref) for args in calls]
        while futures:
            ready_refs, futures = self.ray.wait(futures)
            try:
                result = self.ray.get(ready_refs[0])
            except self.ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, MedswarmError) else error from None
            except self.ray.exceptions.RayError as error:
                cause = get_first_line(error)
                raise RunError(f"Ray lost a task {_MAX_RETRIES + 1} times: {cause}") from error
            yield result


@contextmanager
def _open_thread_pool(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that does not wait on exit: the executor's cleanup kills running tasks."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _init_worker(study: Study) -> None:
    _worker_study.append(study)


def _run_task(threads: int, task: Task, args: tuple[Any, ...], study: Study | None = None) -> Any:
    torch.set_num_threads(threads)
    keep_freed_memory()
    try:
        return task(study or _worker_study[0], *args)
    finally:
        release_gpu_memory()


@contextmanager
def open_executor(study: Study) -> Iterator[Executor]:
    cluster = study.config.cluster
    can_interleave = study.classifier.trains_network and study.config.train.devices == 1
    can_interleave &= not study.extensions.has_callbacks  # which run under a Trainer
    local_type: type[Executor] = InterleavedExecutor if can_interleave else Executor
    # Each fold's search.minutes would also count the time of the other folds.
    if study.classifier.can_share_generations(study.samples) and not study.config.search.minutes:
        local_type = LockstepExecutor
    local_type = ProcessExecutor if cluster.workers > 1 else local_type
    executor = RayExecutor(study) if cluster.address else local_type(study)
    with executor.cleanup:
        yield executor
