"""The configs of a portfolio's candidates, from `head.candidates`."""

from typing import Any

from medswarm.errors import ConfigError
from medswarm.experiment.config.run_config import Config

FIRST_CANDIDATE = "frozen"  # the pooled head, with the run's own settings
_VALID_PREFIXES = ("model.", "train.", "augment.", "head.name", "head.poolings", "head.components")
# These name files, or apply to the whole run.
_RUN_SETTINGS = ("model.pretrained", "augment.albumentations", "train.members", "train.minutes")


def build_candidate_configs(config: Config) -> dict[str, Config]:
    """Return each candidate's config, the pooled head's first. Other heads have no candidates."""
    if config.head.name != "portfolio":
        return {}
    _check_portfolio(config)
    first = config.with_overrides({"head.name": "pooled"})
    configs = {FIRST_CANDIDATE: first}
    for name, settings in (config.head.candidates or {}).items():
        _check_candidate(name, settings)
        poolings = [pooling for pooling in first.head.poolings if pooling != "spatial"]
        defaults: dict[str, Any] = {"head.poolings": poolings or ["mean"], "train.members": 1}
        if "model.backbone" in settings:  # it has timm's weights, and none of the other's options
            defaults |= {"model.pretrained": bool(config.model.pretrained), "model.args": {}}
            defaults |= {"model.pooling": "default", "model.depth": 1}
        elif settings.get("head.name") == "network" and config.model.pooling == "layers":
            defaults["model.pooling"] = "default"
        configs[name] = first.with_overrides(defaults | settings)
    return configs


def list_further_backbones(config: Config) -> list[str]:
    """Return the backbones of the candidates, apart from `model.backbone`."""
    names = dict.fromkeys(c.model.backbone for c in build_candidate_configs(config).values())
    return [*names][1:]


def _check_portfolio(config: Config) -> None:
    if config.features.method != "cnn":
        raise ConfigError(
            f"head.name portfolio needs features.method cnn, but got {config.features.method}."
        )
    data, head = config.data, config.head
    has_case_inputs = data.clinical or data.measures or data.view
    if head.per_image and (has_case_inputs or not config.task.has_classes):
        raise ConfigError(
            "head.per_image needs classes, and excludes data.clinical, data.measures and data.view."
        )
    if head.per_image and head.poolings != ["mean"]:
        raise ConfigError(f"head.per_image needs head.poolings [mean], but got {head.poolings}.")


def _check_candidate(name: str, settings: dict[str, Any]) -> None:
    if name == FIRST_CANDIDATE or not name.replace("-", "_").isidentifier():
        raise ConfigError(
            f"head.candidates cannot have the name {name!r}: use a word other than "
            f"{FIRST_CANDIDATE}, of letters, digits and hyphens."
        )
    for key in settings:
        if not key.startswith(_VALID_PREFIXES) or key in _RUN_SETTINGS:
            raise ConfigError(f"head.candidates cannot set {key} for {name} alone.")
    if (head_name := settings.get("head.name", "pooled")) not in ("pooled", "network"):
        raise ConfigError(
            f"head.candidates needs head.name pooled or network for {name}, but got {head_name}."
        )
