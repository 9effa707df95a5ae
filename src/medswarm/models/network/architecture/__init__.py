"""timm architectures: their names, their constructor arguments and what each one supports."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import timm
import torch

from medswarm.errors import ConfigError, format_list, format_suggestion, get_first_line
from medswarm.models.network.custom.traced_backbone import is_custom_backbone

# Arguments that medswarm sets itself, or that make timm read a file or return another model.
RESERVED_ARGS = frozenset(inspect.signature(timm.create_model).parameters) | {
    "device",
    "drop_rate",
    "dtype",
    "features_only",
    "in_chans",
    "num_classes",
    "pretrained_model_args",
}


@dataclass(frozen=True)
class Capabilities:
    """What an architecture supports. The defaults describe a CNN."""

    patch_size: int | None = None
    is_transformer: bool = False
    block_count: int = 0  # 0 unless `model.depth` can truncate it
    poolings: frozenset[str] = frozenset({"default"})  # the valid values of `model.pooling`


def check_backbone(name: str) -> None:
    """Raise `ConfigError` unless `name` is a custom backbone or a timm model with a valid tag."""
    if is_custom_backbone(name):
        return
    architecture, _, tag = name.partition(".")
    if not timm.is_model(name):
        hint = format_suggestion(architecture, timm.list_models())
        raise ConfigError(f"model.backbone '{name}' is not a timm model.{hint}")
    if tag and timm.is_model(architecture):
        try:
            timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            tags = [entry.partition(".")[2] for entry in timm.list_pretrained(f"{architecture}.*")]
            raise ConfigError(
                f"model.backbone '{name}' has a tag that timm does not know. The tags of "
                f"{architecture} are: {format_list(tags, 30) or 'none'}."
            ) from error


def create_meta_model(name: str, args: Mapping[str, Any]) -> Any:
    """Build the architecture without a classifier on the meta device, which allocates nothing."""
    check_backbone(name)
    if reserved_keys := args.keys() & RESERVED_ARGS:
        raise ConfigError(f"model.args cannot set {format_list(sorted(reserved_keys))}: remove it.")
    try:
        with torch.device("meta"):
            return timm.create_model(name, num_classes=0, **args)
    except Exception as error:
        raise ConfigError(
            f"timm cannot build {name} with model.args {json.dumps(args)} "
            f"({type(error).__name__}: {get_first_line(error)})."
        ) from error


def has_token_blocks(model: Any) -> bool:
    """Whether `model.blocks` is one sequence of blocks over the prefix tokens and a patch grid."""
    method = getattr(model, "forward_intermediates", None)
    return (
        method is not None
        and "return_prefix_tokens" in inspect.signature(method).parameters
        and all(hasattr(model, name) for name in ("blocks", "patch_embed", "num_prefix_tokens"))
    )


def has_feature_stages(model: Any) -> bool:
    """Whether `model.stages` is a sequence of stages whose feature maps it can return."""
    return all(hasattr(model, name) for name in ("stages", "feature_info", "forward_intermediates"))


def supports_attention_pooling(model: Any) -> bool:
    """Whether the model pools its tokens through a replaceable `attn_pool` module."""
    return has_token_blocks(model) and hasattr(model, "attn_pool")


def get_capabilities(name: str, args: Mapping[str, Any]) -> Capabilities:
    """Inspect the architecture `name` as built with the constructor arguments `args`."""
    if is_custom_backbone(name):
        if args:
            raise ConfigError(f"model.args {args} is for a timm backbone, not for an nn.Module.")
        return Capabilities()
    return _inspect_architecture(name, json.dumps(args))


@cache
def _inspect_architecture(name: str, args_json: str) -> Capabilities:
    model = create_meta_model(name, json.loads(args_json))
    patch_sides = getattr(getattr(model, "patch_embed", None), "patch_size", 0)
    patch_size = max(np.atleast_1d(patch_sides).tolist()) or None
    has_attention = any(hasattr(m, "attn") and hasattr(m, "mlp") for m in model.modules())
    has_layers = has_token_blocks(model) or has_feature_stages(model)
    poolings = {"default", "layers"} if has_layers else {"default"}
    with suppress(AssertionError):  # timm's response to an unsupported pooling
        model.reset_classifier(0, "avg")
        poolings |= {"mean", "attention"} if supports_attention_pooling(model) else {"mean"}
    return Capabilities(
        patch_size,
        is_transformer=has_attention and hasattr(model, "group_matcher"),
        block_count=len(model.blocks) if has_token_blocks(model) else 0,
        poolings=frozenset(poolings),
    )
