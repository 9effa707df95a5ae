"""The two families of backbones that `auto` uses, and the settings that a backbone supports."""

from collections.abc import Mapping
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from medswarm.experiment.config.run_config import Config

if TYPE_CHECKING:
    from medswarm.models.network.architecture import Capabilities

_CNN_STRIDE = 32


class _Budget(NamedTuple):
    min_size: int  # in pixels
    max_size: int
    sample_count: int  # the total over all epochs of one network
    max_epochs: int
    member_count: int


class _ModelFamily(NamedTuple):
    backbone: str
    lr: float
    settings: dict[str, Any]
    budgets: dict[str, _Budget]


TRANSFORMER = _ModelFamily(
    "vit_small_patch14_dinov2.lvd142m",
    lr=3e-4,
    settings={
        "model.pooling": "attention",
        "model.depth": 0.75,
        "train.layer_decay": 0.8,
        "train.frozen": 0.4,
        "train.frozen_mlp": True,
        "train.head_rate": 5,
    },
    budgets={"cpu": _Budget(112, 112, 7_000, 10, 2), "cuda": _Budget(112, 224, 30_000, 15, 3)},
)
CNN = _ModelFamily(
    "efficientnet_b0.ra_in1k",
    lr=1e-3,
    settings={},
    budgets={"cpu": _Budget(96, 160, 30_000, 30, 1), "cuda": _Budget(160, 256, 75_000, 30, 3)},
)


def compute_input_size(
    images: list[np.ndarray], backbone: "Capabilities", min_size: int, max_size: int
) -> int:
    """Return twice the median image size, clipped, and rounded to the stride of `backbone`.

    A pretrained network has a coarse stride, so small images gain from upscaling.
    """
    size = np.clip(2 * median(max(image.shape[:2]) for image in images), min_size, max_size)
    stride = backbone.patch_size or _CNN_STRIDE
    return stride * round(size / stride)


def can_use_transformer(config: Config, overrides: Mapping[str, Any]) -> bool:
    """Whether a pretrained transformer is available, and its patch size divides `data.size`."""
    if "model.backbone" in overrides:
        backbone = inspect_backbone(config, config.model.backbone)
        return bool(config.model.pretrained and backbone.is_transformer)
    if config.model.pretrained is not True:
        return False
    if {"model.backbone", "data.size"} & config.search.space.keys():
        return False
    patch_size = inspect_backbone(config, TRANSFORMER.backbone).patch_size or 1
    return "data.size" not in overrides or config.data.size % patch_size == 0


def inspect_backbone(config: Config, name: str) -> "Capabilities":
    from medswarm.models.network.architecture import get_capabilities  # which loads timm

    return get_capabilities(name, config.model.args)


def filter_settings(settings: Mapping[str, Any], backbone: "Capabilities") -> dict[str, Any]:
    """Drop the depth and the pooling if `backbone` lacks them. Pooling falls back to mean."""
    valid_settings = dict(settings)
    if not backbone.block_count:
        valid_settings.pop("model.depth", None)
    if valid_settings.get("model.pooling", "default") not in backbone.poolings:
        valid_settings["model.pooling"] = "mean" if "mean" in backbone.poolings else "default"
    return valid_settings
