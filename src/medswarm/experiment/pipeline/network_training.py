"""Trains the image networks of one fit, and estimates the cost of that."""

from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import nn

from medswarm.data.modules.batches import compute_channel_statistics
from medswarm.data.modules.datamodule import ImageDataModule
from medswarm.data.splits.sampling import make_inner_splits
from medswarm.experiment.pipeline.cost import Cost, RateTimer
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.network_factory import create_network
from medswarm.models.hardware import resolve_network_device
from medswarm.models.network.batch_norm import has_stale_statistics
from medswarm.models.network.image_network import ImageNetwork
from medswarm.models.network.learning_rates import get_frozen_parameters
from medswarm.models.network.network_module import BATCH_NORM_IMAGE_COUNT, NetworkModule
from medswarm.models.network.resizing import ResizingSchedule
from medswarm.models.trainer import fit_module
from medswarm.models.training.scheduler import fit_many
from medswarm.models.training.spec import FitSpec
from medswarm.seeds import derive_seed

ChannelStats = tuple[list[float], list[float]]

_FORWARD_FRACTION = 1 / 3  # of the operations of a training step
_STOPPING_FOLD_COUNT = 5  # early stopping validates on one such fold of the training patients
_MIN_TIMED_EPOCHS = 8  # so that a fit with one step per epoch has steps after the warm-up


def train_networks(context: FitContext, member_count: int) -> list[ImageNetwork]:
    """Train `member_count` networks, and add their curves to `context.record`.

    If `context.ensemble` averages weights, each network is the average of one training per member.
    """
    config, device = context.config, resolve_network_device(context.config.device)
    variants = context.split_ensemble("weights") or [context]
    specs = [spec for variant in variants for spec in _create_specs(variant, member_count)]
    if config.train.devices > 1 or context.extensions.has_callbacks:
        modules = [_fit_under_trainer(spec, device, context) for spec in specs]
    else:
        modules = fit_many(specs, device, config.cluster.concurrent_fits)
    counts = [module.micro_batch_count for module in modules]
    context.record["pieces"] = max(*counts, context.record.get("pieces", 1))
    if reduced_sizes := modules[0].resizing.list_reduced_sizes(config.train.epochs, device):
        context.record["initial_size"] = reduced_sizes[0]
    context.record.setdefault("curves", {}).update(modules[0].curves)
    networks: list[Any] = [module.network.eval() for module in modules]
    if len(variants) > 1:
        groups = [networks[index::member_count] for index in range(member_count)]
        networks = [_average_weights(group, context.member_weights) for group in groups]
    if context.weights:
        for network in networks:
            _round_to_half(network, get_frozen_parameters(network, config.train))
    return networks


def _create_specs(context: FitContext, member_count: int) -> list[FitSpec]:
    if context.config.train.early_stopping:
        context = _split_for_early_stopping(context)
    statistics = _get_channel_statistics(context)
    return [_create_spec(context, index, member_count, statistics) for index in range(member_count)]


@torch.no_grad()
def _average_weights(networks: list[ImageNetwork], weights: list[float]) -> ImageNetwork:
    """Store the weighted mean in the first network. A tensor that all share stays bit-exact."""
    first_state, *other_states = (network.state_dict() for network in networks)
    for name, tensor in first_state.items():
        if tensor.is_floating_point():
            pairs = zip(other_states, weights[1:], strict=True)
            tensor += sum(weight * (state[name] - tensor) for state, weight in pairs)
    return networks[0]


def _split_for_early_stopping(context: FitContext) -> FitContext:
    """Return a context that validates on the data's validation split, or on part of `train`.

    An inner `context.validation` is left alone: it scores trials and calibrates the outputs, so
    it must not also select the epoch.
    """
    folds = context.outer_folds
    fixed_rows = None if folds.current is None else folds.splits[folds.current].validation
    validation = context.validation
    if not (fixed_rows is None or validation is None) and np.array_equal(fixed_rows, validation):
        return context
    train, validation = make_inner_splits(
        context.train,
        context.samples.labels,
        context.groups,
        _STOPPING_FOLD_COUNT,
        derive_seed(context.seed, "early stopping"),
        allow_missing_classes=True,
    )[0]
    return replace(context, train=train, validation=validation, monitor=None)


def estimate_training(
    context: FitContext, member_count: int, output_count: float
) -> tuple[Cost, ImageNetwork]:
    """Time the first steps of one network, and extrapolate by the number of images processed.

    Each member also predicts `output_count` images. Returns the cost and the timed network.
    """
    epochs, timer = context.config.train.epochs, RateTimer()
    config = context.config.with_overrides(
        {"train.epochs": max(epochs, _MIN_TIMED_EPOCHS), "train.progressive_resizing": False}
    )
    device = resolve_network_device(config.device)
    timed_context = replace(context, config=config, validation=None)
    spec = _create_spec(timed_context, 0, member_count, _get_channel_statistics(context))
    data = spec.data
    spec.should_stop = partial(timer.record_items, data.batch_size)
    network: Any = fit_many([spec], device, 1)[0].network
    epoch_image_count: float = epochs * data.steps_per_epoch * data.batch_size
    if context.validation is not None:
        step_counts = range(
            data.steps_per_epoch, (epochs + 1) * data.steps_per_epoch, data.steps_per_epoch
        )
        lagging_count = sum(has_stale_statistics(network, step_count) for step_count in step_counts)
        batch_norm_count = lagging_count * min(BATCH_NORM_IMAGE_COUNT, len(context.train))
        forward_count = epochs * len(context.validation) + batch_norm_count
        epoch_image_count += _FORWARD_FRACTION * forward_count
    resizing = ResizingSchedule(network, context.config.train)
    epoch_image_count *= resizing.get_pixel_fraction(epochs, device)
    epoch_seconds = timer.seconds_per_item * epoch_image_count
    output_seconds = timer.seconds_per_item * _FORWARD_FRACTION * output_count
    fit_seconds = epoch_seconds + output_seconds + timeit(spec.create_module, number=1)
    # A pretrained network stores only its trained weights, in half precision.
    frozen_params = get_frozen_parameters(network, config.train) if context.weights else []
    weight_count = sum(tensor.numel() for tensor in set(network.parameters()) - set(frozen_params))
    model_bytes = member_count * weight_count * (2 if context.weights else 4)
    cost = Cost(fit_seconds, epoch_seconds, timer.warm_up_seconds, model_bytes)
    return cost.scale_fit(member_count), network


def get_target_scale(context: FitContext) -> tuple[float, float]:
    """Return the offset and scale that standardise the targets of the training cases."""
    samples = context.samples
    return samples.task.get_target_scale(
        samples.y_true[samples.get_cases(context.train).first_rows]
    )


def _get_channel_statistics(context: FitContext) -> ChannelStats:
    """Measure the training images once for all of a fold's trials."""
    images = context.samples.get_images(context.config)
    cache = {} if context.cache is None else context.cache
    if (key := ("channel statistics", images.key, context.train.tobytes())) not in cache:
        cache[key] = compute_channel_statistics(images.pixels, context.train)
    return cache[key]


def _create_spec(
    context: FitContext, index: int, member_count: int, statistics: ChannelStats
) -> FitSpec:
    config, seed = context.config, derive_seed(context.seed, "member", index)
    data = ImageDataModule(
        context.samples.get_images(config),
        context.samples.labels,
        context.train,
        context.validation,
        batch_size=config.train.batch_size,
        augment=config.augment,
        balance=config.train.balance and config.task.has_classes,
        cases=context.samples.case_keys,
        targets=context.samples.y_true,
        seed=seed,
    )
    return FitSpec(
        partial(_create_module, context, seed, statistics),
        data,
        checkpoint=context.get_checkpoint_path(f"network-{index}"),
        log_directory=context.logs,
        monitor=None if index else context.monitor,
        expected_fit_count=context.similar_fit_count * member_count,
    )


def _create_module(context: FitContext, seed: int, statistics: ChannelStats) -> NetworkModule:
    config, samples = context.config, context.samples
    sizes = len(statistics[0]), config.task.get_logit_count(len(samples.classes))
    network = create_network(config, seed, *sizes, weights=context.weights, statistics=statistics)
    task, target_scale = config.task, get_target_scale(context)
    targets = task.standardize_targets(samples.get_targets(context.train), *target_scale)
    if (bias := task.get_initial_bias(targets)) is not None:
        network.set_prior_logits(bias.tolist())
    loss = context.extensions.create_loss()
    return NetworkModule(network, config.train, seed, task, target_scale, loss)


def _fit_under_trainer(spec: FitSpec, device: torch.device, context: FitContext) -> NetworkModule:
    """Train under a Lightning Trainer, which DDP and a user's callbacks need."""
    module = spec.create_module()
    fit_module(
        module,
        spec.data,
        epochs=module.settings.epochs,
        device=device,
        settings=module.settings,
        checkpoint=spec.checkpoint,
        logs=spec.log_directory,
        user_callbacks=context.extensions.reset_callbacks(),
    )
    return module


@torch.no_grad()
def _round_to_half(network: ImageNetwork, frozen_params: list[nn.Parameter]) -> None:
    """Round trained weights to fp16, so that the half-size file equals the scored network."""
    for tensor in set(network.parameters()) - set(frozen_params):
        if tensor.ndim > 1 and (fp16_tensor := tensor.half()).isfinite().all():
            tensor.copy_(fp16_tensor)
