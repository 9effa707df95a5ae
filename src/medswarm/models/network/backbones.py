"""Creates backbones, and fetches the pretrained weights that a run stores for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from medswarm.errors import ConfigError, DamagedFileError
from medswarm.models.network.architecture import get_capabilities
from medswarm.models.network.custom.traced_backbone import TracedBackbone, is_custom_backbone
from medswarm.models.network.pretrained.matching import create_loaded_model, extract_backbone_state
from medswarm.models.network.pretrained.normalization import Normalization
from medswarm.models.network.pretrained.sources import (
    Checkpoint,
    describe_download_error,
    limit_hub_timeouts,
    read_checkpoint,
)
from medswarm.models.network.pretrained.weight_files import Weights
from medswarm.models.settings import ModelSettings


def has_pretrained_weights(name: str) -> bool:
    return timm.is_model_pretrained(name)


def create_backbone(
    settings: ModelSettings,
    size: int,
    weights: Path | None = None,
    graph: Tensor | None = None,
    **options: Any,
) -> nn.Module:
    """Build a backbone for images of one size, from a run's `weights` or `settings.pretrained`."""
    name, args = settings.backbone, settings.args
    state = _read_stored_weights(weights) if weights else {}
    backbone: Any
    if is_custom_backbone(name):
        backbone = TracedBackbone.from_state(
            {"graph": graph} if graph is not None else state, **options
        )
    else:
        get_capabilities(name, args)  # validates `name` and `args`
        if "img_size" in args or getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = size
        if not weights and (source := settings.pretrained):
            checkpoint = None if source is True else read_checkpoint(Path(source), name)
            state = fetch_weights(name, args, source, checkpoint)
        if state:
            backbone = create_loaded_model(name, state, args, **options)
        else:
            backbone = timm.create_model(name, **args | options)
    if normalization := Normalization.from_state(state):
        backbone.pretrained_cfg = backbone.pretrained_cfg | normalization._asdict()
    _truncate_blocks(backbone, settings)
    return backbone


def _read_stored_weights(path: Path) -> Weights:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFileError(f"{path} is missing or damaged: restore it from a copy.") from error


def _truncate_blocks(backbone: Any, settings: ModelSettings) -> None:
    name = settings.backbone
    if block_count := get_capabilities(name, settings.args).block_count:
        block_depth, max_count = max(1, round(settings.depth * block_count)), len(backbone.blocks)
        if block_depth > max_count:
            raise ConfigError(
                f"model.pretrained holds {max_count} of the {block_count} blocks of "
                f"{name}: set model.depth {max_count / block_count:.2g} or less."
            )
        backbone.blocks = backbone.blocks[:block_depth]
    elif settings.depth < 1:
        raise ConfigError(f"model.depth is for a plain vision transformer, not {name}.")


def serialize_weights(state: dict[str, Tensor]) -> bytes:
    """Return `state` as safetensors, which rejects strided tensors and shared storage."""
    return save({name: tensor.contiguous().clone() for name, tensor in state.items()})


def fetch_weights(
    name: str, args: Mapping[str, Any], source: object, checkpoint: Checkpoint | None
) -> Weights:
    """Return the backbone's tensors from `checkpoint`, or download timm's if that is None."""
    if is_custom_backbone(name):
        if checkpoint is None or "backbone.graph" not in checkpoint.state:
            raise ConfigError(
                f"model.backbone {name} was an nn.Module: give it again from Python, or name a "
                "run that used it with --model.pretrained."
            )
        items = ((key.removeprefix("backbone."), value) for key, value in checkpoint.state.items())
        state = {key: value for key, value in items if key.startswith(("graph", "body."))}
    elif checkpoint is None:
        state = _download_weights(name)
        origin = f"timm's checkpoint for {name}"
        return extract_backbone_state(name, args, state, origin) if args else state
    else:
        state = extract_backbone_state(name, args, checkpoint.state, source)
    return state | (checkpoint.normalization.to_state() if checkpoint.normalization else {})


def _download_weights(name: str) -> Weights:
    try:
        with torch.random.fork_rng(devices=[]), limit_hub_timeouts():
            return timm.create_model(name, pretrained=True, num_classes=0).state_dict()
    except Exception as error:
        raise ConfigError(
            f"The pretrained weights of {name} cannot be downloaded "
            f"({describe_download_error(error)}). Give a file with --model.backbone {name} "
            "--model.pretrained FILE, or start from scratch with --model.pretrained false."
        ) from error
