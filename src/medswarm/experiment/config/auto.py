"""The candidates and settings of the `auto` recipe, which depend on the data and the device."""

from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np

from medswarm.data.cases import get_case_indices
from medswarm.data.cohort import Cohort
from medswarm.declaration import EXECUTION_SETTINGS
from medswarm.experiment.config.model_families import (
    CNN,
    TRANSFORMER,
    can_use_transformer,
    compute_input_size,
    filter_settings,
    inspect_backbone,
)
from medswarm.experiment.config.recipes import resolve_recipe_settings
from medswarm.experiment.config.run_config import Config
from medswarm.models.hardware import resolve_device

_PROBE_IMAGE_COUNT = 16
_MIN_EPOCHS = 3
_TRAINING_PREFIXES = ("train.", "augment.", "model.dropout", "model.init")
_ARCHITECTURE_SETTINGS = {
    f"model.{key}" for key in ("backbone", "pooling", "depth", "args", "size")
}
_SECOND_BACKBONE = "convnext_tiny.fb_in22k"
_LAYER_POOLING = {"model.pooling": "layers"}
_PORTFOLIO_MEMBER_COUNTS = {"cpu": 2, "cuda": 5}  # networks, each without another inner fold
# Below both counts, one inner fold is too small to tell whether a network improves the blend.
_MIN_NETWORK_CASE_COUNT, _MIN_NETWORK_IMAGE_COUNT = 300, 2000
_MIN_SPATIAL_CASE_COUNT, _MAX_SPATIAL_IMAGE_COUNT = 100, 2500  # a map has 0.4 MB at 224 px
_TRIM_RANGE = (0.45, 0.8)  # the range of the median retained area in which to trim
_CHROMA_TOLERANCE = 0.03  # of the value range; compression noise stays below it
_MIN_COLOUR_AREA = 0.1  # in the median image; burned-in annotations stay below it
_MAX_SLICE_COUNT = 20_000  # a pooled head holds the features of all slices in memory
_MAX_UPSCALED_COUNT = {"cpu": 2500, "cuda": _MAX_SLICE_COUNT}  # images, at 224 px
# Settings that the chosen head does not read are dropped from the space.
_OUTCOME_SPACE: dict[str, Any] = {
    "head.depth": [2, 3, 4, 6],
    "head.c": {"low": 0.001, "high": 10, "log": True},
    "head.penalty": {"low": 0.05, "high": 50, "log": True},
}


class _CohortStructure(NamedTuple):
    case_count: int
    image_count: int
    has_bags: bool  # some case has several images
    has_volumes: bool  # and those are slices of a volume
    has_whole_volumes: bool
    has_views: bool

    @classmethod
    def from_cohort(cls, cohort: Cohort, config: Config) -> Self:
        keys = get_case_indices(cohort, config.data.per)
        case_count = int(keys.max()) + 1
        has_bags = case_count < len(keys)
        has_volumes, has_views = (has_bags and key in cohort.samples for key in ("volume", "view"))
        has_whole_volumes = has_volumes and config.data.slices == "all"
        return cls(case_count, len(keys), has_bags, has_volumes, has_whole_volumes, has_views)

    @property
    def can_validate_network(self) -> bool:
        has_enough_cases = self.case_count > _MIN_NETWORK_CASE_COUNT
        return has_enough_cases or self.image_count > _MIN_NETWORK_IMAGE_COUNT


def compute_auto_settings(
    cohort: Cohort, config: Config, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings for `cohort`. The caller applies the user's `overrides` on top."""
    if cohort.images is None:
        space = {"head.balanced": [False, True]} if config.task.has_classes else _OUTCOME_SPACE
        return {"head.name": "auto", "search.space": dict(space)}
    from medswarm.imaging.io.reading import read_source

    sources = cohort.images[:: -(-len(cohort.images) // _PROBE_IMAGE_COUNT)]
    images = [np.atleast_3d(read_source(source, config.data.window)) for source in sources]
    mask_defaults = _select_mask_settings(cohort, config, overrides)
    config = config.with_overrides(mask_defaults)
    measures = mask_defaults | {"data.measures": config.uses_masks}
    config = config if "data.measures" in overrides else config.with_overrides(measures)
    head_name = overrides.get("head.name") or _select_head(cohort, config, overrides)
    if head_name == "pooled":
        return measures | _select_pooled_settings(cohort, config, overrides, images)
    if head_name == "portfolio":
        return measures | _select_portfolio_settings(cohort, config, overrides, images)
    return measures | _select_network_settings(cohort, config, overrides, images)


def _select_head(cohort: Cohort, config: Config, overrides: Mapping[str, Any]) -> str:
    """Return `portfolio`, unless the data and `overrides` call for one candidate."""
    if overrides.keys() & {"head.candidates", "head.per_image"}:
        return "portfolio"
    structure = _CohortStructure.from_cohort(cohort, config)
    is_too_large = structure.image_count > _MAX_SLICE_COUNT and not structure.has_whole_volumes
    # A portfolio's networks lose an inner fold each, which frozen features may not make up for.
    is_large = structure.image_count > _MIN_NETWORK_IMAGE_COUNT and config.task.has_classes
    prefers_network = is_large and not (structure.has_volumes or structure.has_views)
    if _requests_training(overrides) or is_too_large or prefers_network:
        return "network"
    if not config.model.pretrained:  # only texture features remain, which need bags or masks
        has_texture = structure.has_bags or config.uses_masks
        has_texture &= "model.backbone" not in overrides
        needs_pooling = structure.has_whole_volumes or structure.has_views
        is_pooled = has_texture and (needs_pooling or not structure.can_validate_network)
        return "pooled" if is_pooled else "network"
    has_candidates = _adds_second_backbone(config, overrides) or _adds_network(structure, config)
    return "portfolio" if has_candidates and config.features.method == "cnn" else "pooled"


def _adds_second_backbone(config: Config, overrides: Mapping[str, Any]) -> bool:
    is_default = not _ARCHITECTURE_SETTINGS & {*overrides, *config.search.space}
    return is_default and can_use_transformer(config, overrides)


def _adds_network(structure: _CohortStructure, config: Config) -> bool:
    """A network sees a volume one slice at a time, so only a GPU tries it on volumes."""
    is_affordable = not structure.has_volumes or resolve_device(config.device).type == "cuda"
    return structure.can_validate_network and is_affordable


def _select_portfolio_settings(
    cohort: Cohort, config: Config, overrides: Mapping[str, Any], images: list[np.ndarray]
) -> dict[str, Any]:
    """Return the settings of the pooled head, with the candidates that compete with it."""
    structure = _CohortStructure.from_cohort(cohort, config)
    overrides = {**overrides, "head.name": "portfolio"}
    pooled = _select_pooled_settings(cohort, config, overrides, images)
    network = _select_network_settings(cohort, config, overrides | {"head.name": "network"}, images)
    candidates: dict[str, dict[str, Any]] = {}
    if _adds_second_backbone(config, overrides):
        pooling = filter_settings(_LAYER_POOLING, inspect_backbone(config, _SECOND_BACKBONE))
        candidates["convnext"] = {"model.backbone": _SECOND_BACKBONE, **pooling}
    architecture = {"model.pooling": network.pop("model.pooling", "default")}
    architecture |= {"model.depth": network.pop("model.depth")} if "model.depth" in network else {}
    if network["data.size"] < pooled["data.size"] and "data.size" not in overrides:
        architecture["model.size"] = network["data.size"]
    if _adds_network(structure, config) or _requests_training(overrides):
        # The user's own values apply to the network too, unless they are for frozen features.
        changes = {k: v for k, v in architecture.items() if overrides.get(k, "layers") == "layers"}
        candidates["fine-tuned"] = {"head.name": "network", **changes}
    if "head.candidates" in overrides:
        candidates = config.head.candidates or {}
    settings = pooled | {"head.name": "portfolio", "head.candidates": candidates}
    has_network = any(entry.get("head.name") == "network" for entry in candidates.values())
    data = config.data
    needs_cases = structure.has_volumes or data.view or data.clinical or data.measures
    is_plain = config.task.has_classes and not needs_cases and "head.poolings" not in overrides
    if config.head.per_image if "head.per_image" in overrides else has_network and is_plain:
        settings |= {"head.per_image": True, "head.poolings": ["mean"]}
    if not has_network:
        return settings
    member_count = _PORTFOLIO_MEMBER_COUNTS[resolve_device(config.device).type]
    settings |= {"search.space": network["search.space"], "train.members": member_count}
    return network | settings


def _select_network_settings(
    cohort: Cohort, config: Config, overrides: Mapping[str, Any], images: list[np.ndarray]
) -> dict[str, Any]:
    """Return the settings of a fine-tuned backbone or, for another head, of its features."""
    family = TRANSFORMER if can_use_transformer(config, overrides) else CNN
    budget = family.budgets[resolve_device(config.device).type]
    backbone = inspect_backbone(config, overrides.get("model.backbone", family.backbone))
    epochs = np.clip(budget.sample_count / len(cohort.samples), _MIN_EPOCHS, budget.max_epochs)
    # Colour images (histology, skin) have no canonical orientation; greyscale radiographs do.
    has_channels = config.data.sequences or config.data.channels
    is_colour = not has_channels and median(map(_get_colour_fraction, images)) > _MIN_COLOUR_AREA
    is_frozen = overrides.get("head.name", "network") != "network" and not config.features.finetune
    base = {"model.pooling": "mean"} if is_frozen and family is TRANSFORMER else family.settings
    keeps_borders = is_frozen or config.data.crop_to_mask or config.task.may_be_size
    should_trim = not keeps_borders and _has_wide_borders(images)
    return {
        **filter_settings(base, backbone),
        **({"data.resize": "trim"} if should_trim else {}),
        "model.backbone": family.backbone,
        "data.size": compute_input_size(images, backbone, budget.min_size, budget.max_size),
        "augment.policy": "full+turn" if is_colour else "full",
        "train.lr": family.lr,
        "train.epochs": round(epochs),
        "train.members": budget.member_count,
        "search.space": {
            "train.lr": {"low": family.lr / 5, "high": 4 * family.lr, "log": True},
            "augment.strength": {"low": 0.5, "high": 2.0},
            "model.dropout": {"low": 0.0, "high": 0.5},
        },
    }


def _select_mask_settings(
    cohort: Cohort, config: Config, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Use estimated masks for the crops and the slices, unless `overrides` set those."""
    if not config.data.estimates_masks:
        return {}
    settings: dict[str, Any] = {"data.crop_to_mask": True}
    settings |= {"data.slices": "mask"} if "volume" in cohort.samples else {}
    return {name: value for name, value in settings.items() if name not in overrides}


def _get_colour_fraction(image: np.ndarray) -> float:
    """Return the fraction of non-black pixels of `image` [H, W, C] whose channels differ."""
    values = image.astype(np.float32) - image.min()
    tolerance = _CHROMA_TOLERANCE * values.max()
    foreground_count = int((values.max(axis=2) > tolerance).sum())
    return int((np.ptp(values, axis=2) > tolerance).sum()) / max(foreground_count, 1)


def _has_wide_borders(images: list[np.ndarray]) -> bool:
    """Whether to trim black borders. A small object is not trimmed: its size may be diagnostic."""
    from medswarm.imaging.preprocessing.resize import find_content_box

    offset_images = (image.astype(np.float32) - image.min() for image in images)
    fraction = median(image[find_content_box(image)].size / image.size for image in offset_images)
    return _TRIM_RANGE[0] < fraction < _TRIM_RANGE[1]


def _select_pooled_settings(
    cohort: Cohort, config: Config, overrides: Mapping[str, Any], images: list[np.ndarray]
) -> dict[str, Any]:
    """Return the settings of the pooled head and its frozen features."""
    structure, pretrained = _CohortStructure.from_cohort(cohort, config), config.model.pretrained
    image_count, has_volumes = structure.image_count, structure.has_whole_volumes
    fits_in_memory = image_count <= _MAX_SLICE_COUNT or not (has_volumes and pretrained)
    poolings = ["mean", "max", "attention"] * fits_in_memory if structure.has_bags else ["mean"]
    settings: dict[str, Any] = {"head.name": "pooled", "head.poolings": poolings}
    settings["search.space"] = {"head.components": {"low": 4, "high": 128, "log": True}}
    is_portfolio = overrides.get("head.name") == "portfolio"
    if not (pretrained or is_portfolio or "model.backbone" in overrides):
        return settings | {"features.method": "texture", "data.size": 64}
    settings["head.poolings"] += ["views"] * has_volumes
    family = TRANSFORMER if can_use_transformer(config, overrides) else CNN
    backbone = inspect_backbone(config, name := overrides.get("model.backbone", family.backbone))
    if family is TRANSFORMER:
        settings |= filter_settings(_LAYER_POOLING, backbone)
    has_tokens = overrides.get("model.pooling", settings.get("model.pooling")) == "layers"
    has_tokens &= backbone.block_count > 0
    has_tokens &= config.features.method == "cnn" and not config.features.finetune
    if config.task.may_be_size and has_tokens and not has_volumes:
        has_enough_cases = structure.case_count >= _MIN_SPATIAL_CASE_COUNT
        is_in_range = has_enough_cases and image_count <= _MAX_SPATIAL_IMAGE_COUNT
        settings["head.poolings"] += ["spatial"] * is_in_range
    max_count = _MAX_UPSCALED_COUNT[resolve_device(config.device).type]
    max_size = 224 if image_count <= max_count and not config.data.crop_to_mask else 112
    size = compute_input_size(images, backbone, 112, max_size)
    return settings | {"model.backbone": name, "data.size": size}


def _requests_training(overrides: Mapping[str, Any]) -> bool:
    """Whether `overrides` change or search a setting that only network training reads."""
    defaults = resolve_recipe_settings("auto", {})
    return overrides.get("model.pooling") == "attention" or any(
        overrides.get(name, ...) != defaults.get(name)
        for name in [*overrides, *overrides.get("search.space", {})]
        if name.startswith(_TRAINING_PREFIXES) and not name.startswith(EXECUTION_SETTINGS)
    )
