"""Describes an image network for the methods section of the report."""

import re
from collections.abc import Iterator

from medswarm.evaluation.formatting import format_count, redact_path
from medswarm.evaluation.report.references import cite
from medswarm.experiment.config.run_config import Config
from medswarm.models.network.custom.traced_backbone import is_custom_backbone

_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop"}
_POOLINGS = {
    "mean": ", with mean pooling",
    "attention": ", with attention pooling",
    "layers": ", at several depths",
}
_WEIGHT_SOURCES: dict[object, str] = {True: "pretrained weights", False: "random weights"}
# Reference key -> a pattern for the timm names of that architecture.
_BACKBONE_PATTERNS = {
    "mnasnet": r"\w*mnasnet",
    "efficientnet": "efficientnet_b",
    "resnet": r"resnet\d",
    "dinov2": r"\w*dinov2",
}


def cite_backbone(template: str, config: Config) -> str:
    """Insert a description of the backbone into `template`, and cite its architecture."""
    model = config.model
    truncation = f", cut to the first {model.depth:.0%} of its blocks" * (model.depth < 1)
    resizing = f", on images resized to {model.size} px" if model.size else ""
    pooling = truncation + resizing + _POOLINGS.get(model.pooling, "")
    source = _WEIGHT_SOURCES.get(model.pretrained, "supplied weights")
    source = "supplied weights" if is_custom_backbone(model.backbone) else source
    name = redact_path(model.backbone)
    references = [key for key, regex in _BACKBONE_PATTERNS.items() if re.match(regex, name.lower())]
    phrase = f"an image network ({name}{pooling}), started from {source}"
    return cite(template.format(phrase), *references)


def describe_augmentation(config: Config) -> str:
    return "an albumentations pipeline" if config.augment.albumentations else config.augment.policy


def describe_training(config: Config) -> Iterator[str]:
    train = config.train
    batch = f", batch size {train.batch_size}" if train.batch_size else ""
    limit = "at most " if train.early_stopping else ""
    references = [train.optimizer] if train.optimizer in ("adam", "adamw") else []
    yield cite(
        f"It was trained for {limit}{format_count(train.epochs, 'epoch')} with "
        f"{_OPTIMIZERS[train.optimizer]} "
        f"(peak learning rate {train.lr:g}, {train.schedule} decay, weight decay "
        f"{train.weight_decay:g}{batch}; augmentation: {describe_augmentation(config)}).",
        *references,
    )
    if train.early_stopping:
        yield (
            f"Training stopped after {format_count(train.early_stopping, 'epoch')} without a lower "
            "loss on validation patients, who were not held out, and the best epoch was kept."
        )
    if train.frozen:
        yield f"The first {train.frozen:.0%} of the layers below its classifier were frozen."
    if train.frozen_mlp:
        yield "The matrices of its MLPs were frozen."
    if train.head_rate != 1:
        yield f"Its new last layers learned at {train.head_rate:g} times the rate."
    if train.layer_decay < 1 and train.frozen < 1:
        yield f"Each layer's learning rate was {train.layer_decay:g} times the next one's."
    if train.average:
        caveat = ", if the last one was the best" if train.early_stopping else ""
        yield f"Its weights were averaged over the last {train.average:.0%} of the epochs{caveat}."
    if train.balance and config.task.has_classes:
        yield "Classes were drawn equally often."
