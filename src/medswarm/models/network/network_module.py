"""The LightningModule that trains MnasNet, or any other image network."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from medswarm.data.modules.batches import Batch, BatchSource
from medswarm.errors import ConfigError, TrialError
from medswarm.models.hardware import (
    autocast_bf16,
    is_out_of_memory,
    release_gpu_memory,
    run_in_micro_batches,
    uses_bf16,
)
from medswarm.models.network.batch_norm import has_stale_statistics, measure_statistics
from medswarm.models.network.early_stopping import EarlyStopping
from medswarm.models.network.isolated_rng import IsolatedRng
from medswarm.models.network.kernels.fast_layers import use_cpu_kernels
from medswarm.models.network.learning_rates import build_parameter_groups, get_frozen_parameters
from medswarm.models.network.resizing import ResizingSchedule
from medswarm.models.network.schedule import (
    ScheduledOptimizer,
    create_optimizer,
    get_learning_rate_factor,
    restore_moment_layout,
)
from medswarm.models.network.weight_average import WeightAverage
from medswarm.models.settings import TrainSettings
from medswarm.models.trainer import log_test_scores
from medswarm.progress import emit_diagnostic
from medswarm.seeds import derive_seed
from medswarm.tasks.base import Task
from medswarm.tasks.multiclass import MULTICLASS

# Sample sizes for re-estimating batch-norm statistics: in short fits, and after weight averaging.
BATCH_NORM_IMAGE_COUNT, AVERAGED_BATCH_NORM_IMAGE_COUNT = 128, 512
_EMPTY_BATCH = Batch(torch.empty(0), torch.empty(0))


class _RestoreNetworkCallback(Callback):
    """Install the CPU kernels and freeze parameters for `fit`; undo both on teardown or error."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.stack = ExitStack()
        if stage == "fit":
            is_cpu = trainer.strategy.root_device.type == "cpu"
            self.stack.enter_context(module.prepare_training(cpu_kernels=is_cpu))

    def teardown(self, *_: Any, **__: Any) -> None:
        if stack := vars(self).pop("stack", None):
            stack.close()

    on_exception = teardown


def split_micro_batches(micro_batch_count: int, batch_size: int) -> int:
    """Return the micro-batch count to retry with after an out-of-memory error."""
    max_count = batch_size // 2  # batch norm needs two images
    if micro_batch_count >= max_count:
        raise TrialError(
            "Out of device memory at the minimum micro-batch size of 2. Free device memory and "
            "resume, or start a new run with a smaller data.size or model.backbone."
        )
    count = min(2 * micro_batch_count, max_count)
    emit_diagnostic(
        "training_fallback",
        f"Out of device memory: each batch of {batch_size} is split into {count} micro-batches.",
    )
    return count


class NetworkModule(LightningModule):
    """Trains on batches of (images in 0..1, labels), with the loss of `task`.

    `fit_many` calls `run_step`, and a Lightning Trainer calls the hooks; both compute the same
    update. `curves` holds the losses per epoch, and `validation_probabilities` the latest
    predictions. A batch that does not fit in memory is split into `micro_batch_count` parts,
    whose gradients are accumulated.

    Args:
        network: A module that maps images to logits.
        settings: The optimiser, schedule and precision. The default is `TrainSettings()`.
        seed: The seed of dropout.
        task: Defines the loss and the outputs.
        target_scale: The result of `task.get_target_scale` for the training labels. The network
            learns standardised targets, and the module predicts in the unit of the labels.
        loss: Maps logits and standardised targets to a batch's mean loss. It replaces the task's
            loss in training steps, and not in validation.

    Example:
        >>> module = NetworkModule(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)))
        >>> module.predict_step((torch.rand(4, 1, 8, 8), None)).shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        network: nn.Module,
        settings: TrainSettings | None = None,
        seed: int = 0,
        task: Task = MULTICLASS,
        target_scale: tuple[float, float] = (0.0, 1.0),
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.task, self.target_scale, self.custom_loss = task, target_scale, loss
        self.network, self.settings, self.seed = network, settings or TrainSettings(), seed
        self.curves: dict[str, list[float]] = {}
        self.validation_probabilities: Tensor | None = None
        self.micro_batch_count = 1
        self.parameter_groups = build_parameter_groups(network, self.settings)
        # Replaces `network(images)` in training steps, as a compiled version does.
        self.training_forward: Callable[[Any, Tensor], Tensor] = nn.Module.__call__
        self.weight_average = WeightAverage(network, self.settings.average)
        self.early_stopping = EarlyStopping(network, self.settings.early_stopping)
        self.resizing = ResizingSchedule(network, self.settings)
        self._rng: IsolatedRng | None = None
        self._losses: list[Tensor] = []
        self._validation_outputs: list[tuple[Tensor, Tensor]] = []
        self._recent_images: deque[Tensor] = deque()
        self._batch: Batch = _EMPTY_BATCH
        self._detached_logits: list[Tensor] = []

    def forward(self, images: Tensor) -> Tensor:
        return self._compute_logits(nn.Module.__call__, images)

    def _compute_logits(self, forward: Callable[[Any, Tensor], Tensor], images: Tensor) -> Tensor:
        if not uses_bf16(self.settings.precision, images.device):
            return forward(self.network, images)
        with autocast_bf16(images.device):
            return forward(self.network, images).float()

    @contextmanager
    def prepare_training(self, cpu_kernels: bool) -> Iterator[None]:
        """Disable the frozen parameters' gradients, and install the CPU kernels, until exit."""
        with ExitStack() as stack:
            stack.callback(self._release_buffers)
            stack.callback(self.resizing.restore_size)
            if cpu_kernels:
                stack.enter_context(use_cpu_kernels(self.network))
            for parameter in get_frozen_parameters(self.network, self.settings):
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            yield

    def _release_buffers(self) -> None:
        self._recent_images.clear()
        self._batch, self._rng = _EMPTY_BATCH, None
        self.weight_average.means, self._detached_logits = [], []
        self.zero_grad()

    @property
    def should_stop_early(self) -> bool:
        return self.early_stopping.should_stop(self.curves.get("validation_loss", []))

    def get_dropout_seed(self, epoch: int, rank: int = 0) -> int:
        return derive_seed(self.seed, "dropout", epoch, rank)

    def run_step(
        self, source: BatchSource, targets: Tensor, optimizer: ScheduledOptimizer, losses: Tensor
    ) -> None:
        """Gather and augment a batch, backpropagate its loss, and update the weights.

        It reads and writes device tensors alone, so a CUDA graph can replay it. `targets` is
        [steps per epoch, B, ...], and the loss is written to `losses` [steps per epoch].
        """
        batch_index = optimizer.step_index % source.batch_count
        batch = Batch(source.gather_batch(batch_index), targets[batch_index][0])
        optimizer.optimizer.zero_grad()
        loss = self._accumulate_gradients(batch, self._compute_loss(batch, 0))
        losses.index_copy_(0, batch_index, loss[None])
        optimizer.step()

    def _compute_loss(self, batch: Batch, micro_batch_index: int) -> Tensor:
        count = self.micro_batch_count
        if count > 1 and (self.task.has_relative_outputs or self.custom_loss is not None):
            return self._compute_coupled_loss(batch, micro_batch_index)
        images, labels = (part.tensor_split(count)[micro_batch_index] for part in batch)
        logits = self._compute_logits(self.training_forward, images)
        loss = self._compute_training_loss(logits, labels, self.settings.label_smoothing)
        return loss if count == 1 else loss * (len(images) / len(batch.inputs))

    def _compute_coupled_loss(self, batch: Batch, micro_batch_index: int) -> Tensor:
        """Return one micro-batch's term of a loss that is not a sum over samples, such as Cox's.

        The loss is evaluated on the whole batch, with the other micro-batches' logits detached.
        """
        micro_batches = batch.inputs.tensor_split(self.micro_batch_count)
        if micro_batch_index == 0:
            with torch.no_grad():
                self._detached_logits = [self.forward(images) for images in micro_batches]
        logits, images = list(self._detached_logits), micro_batches[micro_batch_index]
        logits[micro_batch_index] = self._compute_logits(self.training_forward, images)
        loss = self._compute_training_loss(torch.cat(logits), batch.labels)
        # The terms' values sum to the batch's loss, and so do their gradients.
        return loss - loss.detach() * (1 - 1 / self.micro_batch_count)

    def _compute_training_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float = 0
    ) -> Tensor:
        if self.custom_loss is None:
            return self._compute_task_loss(logits, labels, smoothing)
        loss = self.custom_loss(logits, self.task.standardize_targets(labels, *self.target_scale))
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise ConfigError(
                "loss must return a scalar tensor that is differentiable in the logits, such as "
                f"the mean over the batch, but got {getattr(loss, 'shape', type(loss))}."
            )
        return loss.float()

    def _compute_task_loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
        targets = self.task.standardize_targets(labels, *self.target_scale)
        return self.task.compute_torch_loss(logits, targets, smoothing).float()

    def _compute_outputs(self, logits: Tensor) -> Tensor:
        offset, scale = self.target_scale
        return self.task.compute_outputs(offset + scale * logits, torch)

    def _accumulate_gradients(
        self, batch: Batch, first_loss: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Backpropagate `first_loss` and the other micro-batches; return the batch's loss."""
        first_loss.backward(*args, **kwargs)
        total_loss = first_loss.detach()
        for index in range(1, self.micro_batch_count):
            loss = self._compute_loss(batch, index)
            loss.backward()
            total_loss = total_loss + loss.detach()
        return total_loss

    def measure_batch_norm(self, batches: Iterable[Tensor]) -> None:
        count = self.micro_batch_count
        micro_batches = (part for images in batches for part in images.tensor_split(count))
        measure_statistics(self.network, self.forward, micro_batches)

    def record_loss(self, name: str, loss: Tensor, epoch: int) -> dict[str, float]:
        """Append `loss` to the curve `name`, and return it as a metric."""
        if not loss.isfinite():
            raise TrialError(f"Training diverged in epoch {epoch + 1}: lower train.lr.")
        self.curves.setdefault(name, []).append(float(loss))
        return {name: float(loss)}

    def record_validation(self, logits: Tensor, labels: Tensor, epoch: int) -> dict[str, float]:
        """Store an epoch's validation probabilities and loss, and return its metrics."""
        self.validation_probabilities = self._compute_outputs(logits).cpu()
        loss = self._compute_task_loss(logits, labels)
        metrics = self.record_loss("validation_loss", loss, epoch)
        self.early_stopping.update(self.curves["validation_loss"])
        if self.task.has_class_logits:
            metrics["validation_accuracy"] = float((logits.argmax(1) == labels).float().mean())
        return metrics

    # Hooks of a Lightning Trainer.

    def configure_callbacks(self) -> Callback:
        return _RestoreNetworkCallback()

    def configure_optimizers(self) -> Any:
        optimizer = create_optimizer(self.parameter_groups, self.settings)
        step_count = int(self.trainer.estimated_stepping_batches)
        factor = partial(get_learning_rate_factor, step_count=step_count, settings=self.settings)
        # A lambda, since LambdaLR would put a callable object's attributes into checkpoints.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        restore_moment_layout(self.trainer.optimizers[0])
        self._apply_early_stopping()  # the checkpoint may be that of the last epoch

    def on_train_epoch_start(self) -> None:
        self.resizing.set_epoch(self.current_epoch, self.trainer.max_epochs or 0, self.device)

    def _apply_early_stopping(self) -> None:
        if self.settings.early_stopping and self.trainer.strategy.broadcast(self.should_stop_early):
            self.trainer.should_stop = True

    def on_fit_end(self) -> None:
        self.early_stopping.restore_best_state()

    def _get_rng(self) -> IsolatedRng:
        if self._rng is None:
            seed = self.get_dropout_seed(self.current_epoch, self.global_rank)
            self._rng = IsolatedRng(self.device, seed)
        return self._rng

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._batch = Batch(*batch)
        with self._get_rng().activate():
            loss = self._compute_loss(self._batch, 0)
        self._loss = loss.detach()
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._get_rng().activate():
            total_loss = self._accumulate_gradients(self._batch, loss, *args, **kwargs)
        if self.micro_batch_count > 1:  # otherwise the Trainer may have scaled `loss`
            self._loss = total_loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        while True:
            try:
                return super().optimizer_step(*args, **kwargs)
            except RuntimeError as error:
                trainer = self.trainer
                can_retry = trainer.accumulate_grad_batches == trainer.world_size == 1
                can_retry &= trainer.precision == "32-true"
                if not (is_out_of_memory(error) and can_retry):
                    raise
            batch_size = len(self._batch.inputs)
            self.micro_batch_count = split_micro_batches(self.micro_batch_count, batch_size)
            self.zero_grad()
            release_gpu_memory()

    def on_train_batch_end(self, *_: Any) -> None:
        self._losses.append(self._loss)
        recent_images = self._recent_images
        recent_images.append(self._batch.inputs)
        while (len(recent_images) - 1) * len(recent_images[0]) >= BATCH_NORM_IMAGE_COUNT:
            recent_images.popleft()
        trainer = self.trainer
        epoch, epoch_count = self.current_epoch, trainer.max_epochs or -1
        is_averaged = trainer.is_last_batch and self.weight_average.update(epoch, epoch_count)
        is_final = trainer.is_last_batch and epoch + 1 == epoch_count
        is_final |= self.global_step == trainer.max_steps
        is_evaluated = is_final or (trainer.is_last_batch and any(trainer.num_val_batches))
        if is_averaged or (is_evaluated and has_stale_statistics(self.network, self.global_step)):
            count = AVERAGED_BATCH_NORM_IMAGE_COUNT if is_averaged else BATCH_NORM_IMAGE_COUNT
            with self._get_rng().activate():
                self.measure_batch_norm(self._iterate_batch_norm_images(count))

    def _iterate_batch_norm_images(self, image_count: int) -> Iterable[Tensor]:
        """Augmented images are smoother than those to be predicted, so prefer unaugmented ones."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if iterate_batches := getattr(data, "iterate_unaugmented_batches", None):
            return (batch.inputs for batch in iterate_batches(image_count))
        return self._recent_images

    def on_train_epoch_end(self) -> None:
        self._recent_images.clear()
        self._rng = None
        self._apply_early_stopping()
        if self._losses:
            loss = self.trainer.strategy.reduce(torch.stack(self._losses).mean())
            self._losses.clear()
            metrics = self.record_loss("train_loss", loss, self.current_epoch)
            self.log_dict(metrics, rank_zero_only=True)

    def validation_step(self, batch: Batch) -> None:
        self._validation_outputs.append((run_in_micro_batches(self, batch[0]), batch[1]))

    def on_validation_epoch_end(self) -> None:
        logits, labels = map(torch.cat, zip(*self._validation_outputs, strict=True))
        self._validation_outputs.clear()
        if not self.trainer.sanity_checking:
            metrics = self.record_validation(logits, labels, self.current_epoch)
            self.log_dict(metrics, rank_zero_only=True)

    def test_step(self, batch: Batch) -> None:
        if self.task.has_classes:
            log_test_scores(self, self.predict_step(batch), batch[1])
        else:
            loss = self._compute_task_loss(run_in_micro_batches(self, batch[0]), batch[1])
            self.log("test_loss", loss, batch_size=len(batch[1]))

    def predict_step(self, batch: Batch) -> Tensor:
        return self._compute_outputs(run_in_micro_batches(self, batch[0]))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["weight_average"] = self.weight_average.means
        checkpoint["best_state"] = self.early_stopping.best_state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.weight_average.means = checkpoint.get("weight_average", [])
        self.early_stopping.best_state = checkpoint.get("best_state", {})

    # As extra state, the curves are saved in checkpoints and returned from DDP's processes.
    def get_extra_state(self) -> dict[str, list[float]]:
        return self.curves

    def set_extra_state(self, state: dict[str, list[float]]) -> None:
        self.curves = state
