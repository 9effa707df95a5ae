"""One network training as a generator, so that a scheduler can interleave several."""

import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medswarm.data.modules.batches import upload_array
from medswarm.models.hardware import uses_bf16
from medswarm.models.loggers import create_logger
from medswarm.models.network.batch_norm import has_stale_statistics
from medswarm.models.network.isolated_rng import IsolatedRng
from medswarm.models.network.kernels.cuda_depthwise import use_triton_depthwise
from medswarm.models.network.network_module import AVERAGED_BATCH_NORM_IMAGE_COUNT
from medswarm.models.network.schedule import ScheduledOptimizer
from medswarm.models.trainer import load_checkpoint
from medswarm.models.training.compilation import run_compiled_forward, should_compile
from medswarm.models.training.cuda_graph import Function, Replayer, StreamSlot
from medswarm.models.training.evaluation import (
    Validation,
    load_unaugmented_batches,
    prepare_batch_norm,
)
from medswarm.models.training.spec import FitSpec
from medswarm.progress import open_progress_bar
from medswarm.progress.bars import ProgressBar, format_latest_losses
from medswarm.storage.state import save_state

# A capture and its verification cost about as much as this many eager steps.
_MIN_CAPTURED_STEPS = 30
_VERIFIED_STEPS = 2
# The host queues up to 4 chunks of 8 steps ahead of the GPU, which stays busy meanwhile.
_CHUNK_STEPS, _MAX_QUEUED_CHUNKS = 8, 4

Event = torch.cuda.Event | None  # what to wait for before the fit is advanced again


@dataclass
class Fallbacks:
    """Execution options that the scheduler downgrades after a failed attempt."""

    allow_graphs: bool = True
    allow_compilation: bool = True
    micro_batch_count: int = 1


class Fit:
    """One attempt at `spec`. On CUDA, it must be built and advanced on `slot.stream`."""

    def __init__(
        self, spec: FitSpec, fallbacks: Fallbacks, device: torch.device, slot: StreamSlot | None
    ) -> None:
        self.spec, self.slot = spec, slot
        self.module = module = spec.create_module().to(device)
        self.data, self.settings = data, settings = spec.data, module.settings
        self.is_compiled = fallbacks.allow_compilation and should_compile(spec, settings, device)
        if self.is_compiled:
            module.training_forward = run_compiled_forward
        module.micro_batch_count = fallbacks.micro_batch_count
        self.step_count = settings.epochs * data.steps_per_epoch
        self.optimizer = ScheduledOptimizer(
            module.parameter_groups, settings, self.step_count, device
        )
        rows = np.resize(data.train_rows, (data.steps_per_epoch, data.batch_size))
        self.source = data.create_batch_source(rows.size, data.batch_size, device, augmented=True)
        self.targets = torch.tensor(data.targets[rows], device=device)
        self.losses = torch.zeros(data.steps_per_epoch, device=device)
        self.curve: list[tuple[float, float]] = []
        self.first_epoch = self._load_checkpoint()
        is_long = self.step_count - self.first_epoch * data.steps_per_epoch >= _MIN_CAPTURED_STEPS
        uses_graphs = is_long and settings.cuda_graphs and fallbacks.allow_graphs
        self.replayer = Replayer(slot if uses_graphs else None, IsolatedRng(device, module.seed))
        self.logger: Any = None
        self._queue: deque[tuple[Event, Function | None]] = deque()
        self._chunk_count = 0

    def run(self) -> Generator[Event]:
        """Train to the last epoch. The first item is yielded once the memory is allocated."""
        epochs = range(self.first_epoch, self.settings.epochs)
        if self.spec.monitor and self.curve:
            self.spec.monitor.report_curve(self.curve)
        if not epochs or self.module.should_stop_early:
            yield None
        else:
            with (
                self._install_kernels(),
                open_progress_bar(
                    "epochs", self.settings.epochs, self.first_epoch, parent_steps=1
                ) as bar,
            ):
                status = "failed"
                try:
                    yield from self._train_epochs(epochs, bar)
                    status = "success"
                finally:
                    self._queue.clear()  # its callbacks refer back to this fit
                    if self.slot:
                        self.slot.stream.synchronize()  # before the tensors in use are freed
                    if self.logger:
                        self.logger.finalize(status)
        self.module.cpu().early_stopping.restore_best_state()

    @contextmanager
    def _install_kernels(self) -> Iterator[None]:
        """A compiled network keeps its standard layers, which the compiler can trace."""
        device = self.module.device
        device_type = None if self.is_compiled else device.type
        with ExitStack() as stack:
            stack.enter_context(self.module.prepare_training(cpu_kernels=device_type == "cpu"))
            if device_type == "cuda":
                is_bf16 = uses_bf16(self.settings.precision, device)
                dtype = torch.bfloat16 if is_bf16 else torch.float32
                stack.enter_context(use_triton_depthwise(self.module.network, device, dtype))
            yield

    def _train_epochs(self, epochs: range, bar: ProgressBar) -> Iterator[Event]:
        module, data, settings = self.module, self.data, self.settings
        run_step = self._run_first_step()
        validation = None
        if data.validation_rows is not None:
            validation = Validation(module, data, self.replayer, len(epochs))
        evaluated_epochs = epochs if validation else epochs[-1:]
        lagging_epochs = [
            epoch
            for epoch in evaluated_epochs
            if has_stale_statistics(module.network, (epoch + 1) * data.steps_per_epoch)
        ]
        measure_batch_norm = prepare_batch_norm(module, data, self.replayer, len(lagging_epochs))
        yield None
        if settings.logger and self.spec.log_directory:
            self.logger = create_logger(settings.logger, self.spec.log_directory)
        last_save_time = time.monotonic()
        bar(1 / data.steps_per_epoch)
        for epoch in epochs:
            if epoch != self.first_epoch:
                self._load_epoch(epoch)
            for index in range(epoch == self.first_epoch, data.steps_per_epoch):
                self.source.stage_batch(index)
                run_step()
                if self.spec.should_stop and self.spec.should_stop():
                    return
                bar(1 / data.steps_per_epoch)
                if (index + 1) % _CHUNK_STEPS == 0:
                    yield from self._enqueue_callback(None)
            if module.weight_average.update(epoch, settings.epochs):
                image_count = AVERAGED_BATCH_NORM_IMAGE_COUNT
                batches = load_unaugmented_batches(data, image_count, module.device)
                self.replayer.call_eagerly(partial(module.measure_batch_norm, batches))
            elif epoch in lagging_epochs:
                measure_batch_norm()
            results = [self.losses.mean(), *([validation.compute_logits()] if validation else [])]
            results = [tensor.to("cpu", non_blocking=bool(self.slot)) for tensor in results]
            is_save_due = time.monotonic() - last_save_time >= settings.checkpoint_seconds
            record_epoch = partial(self._record_epoch, epoch, bar, validation, *results)
            # Early stopping reads this epoch's weights, so the next epoch must not be queued yet.
            drain = is_save_due or epoch == epochs[-1] or bool(settings.early_stopping)
            yield from self._enqueue_callback(record_epoch, drain)
            if is_save_due:
                self._save_checkpoint(epoch)
                last_save_time = time.monotonic()
            if module.should_stop_early:
                return

    def _load_epoch(self, epoch: int) -> None:
        rows, seed = self.data.get_epoch_sampling(epoch)
        self.source.load(rows, seed)
        self.module.resizing.set_epoch(epoch, self.settings.epochs, self.module.device)
        upload_array(self.targets, self.data.targets[rows])
        self.replayer.rng.generator.manual_seed(self.module.get_dropout_seed(epoch))

    def _run_first_step(self) -> Function:
        """Run one eager step, which creates the optimiser state; return the step function."""
        module, optimizer = self.module, self.optimizer
        step = partial(module.run_step, self.source, self.targets, optimizer, self.losses)
        self._load_epoch(self.first_epoch)
        self.source.stage_batch(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*constructed with capturable=True")
            self.replayer.call_eagerly(step)
        moments = optimizer.optimizer.state.values()
        return self.replayer.prepare(
            step,
            should_capture=True,
            outputs={
                "learning rates": [optimizer.learning_rates],
                "step indices": [optimizer.step_index],
                "losses": [self.losses],
                "weights": [tensor for tensor in module.parameters() if tensor.requires_grad],
            },
            other_state=[*module.buffers(), *(x for entry in moments for x in entry.values())],
            call_count=_VERIFIED_STEPS,
        )

    def _enqueue_callback(self, callback: Function | None, drain: bool = False) -> Iterator[Event]:
        """Call `callback` once the device has done the work so far, and limit the queued work."""
        self._queue.append((self.slot.stream.record_event() if self.slot else None, callback))
        while self._queue:
            event, callback = self._queue[0]
            if event and not event.query():
                if not drain and len(self._queue) <= _MAX_QUEUED_CHUNKS:
                    break
                yield event
            self._queue.popleft()
            if callback:
                callback()
        self._chunk_count += 1
        if not self.slot or self._chunk_count % _MAX_QUEUED_CHUNKS == 0:
            yield None

    def _record_epoch(
        self,
        epoch: int,
        bar: ProgressBar,
        validation: Validation | None,
        loss: Tensor,
        *logits: Tensor,
    ) -> None:
        module, monitor, metrics = self.module, self.spec.monitor, {}
        if validation:
            metrics = module.record_validation(logits[0], validation.labels, epoch)
        if monitor and module.validation_probabilities is not None:
            fitness = monitor.compute_loss(module.validation_probabilities.numpy())
            self.curve.append(((epoch + 1) / self.settings.epochs, fitness))
            monitor.report_curve(self.curve)
        metrics |= module.record_loss("train_loss", loss, epoch)
        bar.status = format_latest_losses(module.curves)
        if self.logger:
            self.logger.log_metrics(
                metrics | {"epoch": epoch}, (epoch + 1) * self.data.steps_per_epoch - 1
            )
            self.logger.save()

    # A checkpoint has the keys of a Lightning checkpoint, so a fit resumes from either kind.

    def _save_checkpoint(self, epoch: int) -> None:
        if not self.spec.checkpoint:
            return
        state = {
            "global_step": (epoch + 1) * self.data.steps_per_epoch,
            "state_dict": self.module.state_dict(),
            "optimizer_states": [{"state": self.optimizer.optimizer.state_dict()["state"]}],
            "callbacks": {"_Monitoring": {"curve": self.curve}},
        }
        self.module.on_save_checkpoint(state)
        save_state(self.spec.checkpoint, state)

    def _load_checkpoint(self) -> int:
        """Load the checkpoint, if there is an intact one, and return the first epoch to run."""
        if (state := load_checkpoint(self.spec.checkpoint)) is None:
            return 0
        self.module.load_state_dict(state["state_dict"])
        self.module.on_load_checkpoint(state)
        self.optimizer.load_state(state["optimizer_states"][0]["state"], state["global_step"])
        self.curve = state["callbacks"].get("_Monitoring", {}).get("curve", [])
        return state["global_step"] // self.data.steps_per_epoch
