"""Initial network weights: from timm, a checkpoint, a previous run or a custom module."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from medswarm.data.audit.cohort_audit import Audit
from medswarm.errors import ConfigError, DamagedFileError, DataError, format_list
from medswarm.experiment.config.candidates import build_candidate_configs
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.config.search_space import list_searched_backbones
from medswarm.experiment.engine.study import Study
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.provenance import TrainingFingerprints, load_training_fingerprints
from medswarm.experiment.runs.run import Run
from medswarm.experiment.runs.shared_weights import load_model_state
from medswarm.models.hub_names import parse_repository_id
from medswarm.progress import emit_diagnostic

if TYPE_CHECKING:
    from medswarm.models.network.pretrained.sources import Checkpoint

_BACKBONE_KEY, _PRETRAINED_KEY, _DEPTH = "model.backbone", "model.pretrained", "model.depth"


@dataclass
class PretrainedSource:
    module: Any = None
    checkpoint: Checkpoint | None = None  # of model.pretrained; set by `load_checkpoint`
    depth: float = 1.0  # the fraction of a transformer's blocks in the checkpoint
    inherited: list[TrainingFingerprints] = field(default_factory=list)

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the source, and `overrides` with a `Run` or `nn.Module` replaced by a string."""
        settings, torch = dict(overrides), sys.modules.get("torch")
        if isinstance(source_run := settings.get(_PRETRAINED_KEY), Run):
            settings[_PRETRAINED_KEY] = str(source_run.path)
        if not (torch and isinstance(module := settings.get(_BACKBONE_KEY), torch.nn.Module)):
            return cls(), settings
        from medswarm.models.network.custom.traced_backbone import CUSTOM_PREFIX

        if not isinstance(settings.get(_PRETRAINED_KEY, True), bool):
            raise ConfigError(
                f"{_BACKBONE_KEY} is a module with its own weights: omit {_PRETRAINED_KEY}."
            )
        name = CUSTOM_PREFIX + re.sub(r"\W", "", type(module).__name__)
        return cls(module), settings | {_BACKBONE_KEY: name, _PRETRAINED_KEY: True}

    def load_checkpoint(self, config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Read `model.pretrained`, and return the settings that it implies."""
        if self.module is not None:  # it may be untrained, so auto must not freeze it by default
            should_train = config.recipe == "auto" and "head.name" not in overrides
            return {"head.name": "network"} if should_train else {}
        settings: dict[str, Any] = {}
        source, backbone = config.model.pretrained, overrides.get(_BACKBONE_KEY)
        if source is True and "/" in config.model.backbone:  # a repository or a directory
            source = settings[_PRETRAINED_KEY] = config.model.backbone
            backbone = None
        if not isinstance(source, str):
            return {}
        checkpoint = self.checkpoint = self._read_checkpoint(source, backbone)
        if (architecture := checkpoint.architecture) is None:
            return {}
        if backbone is None:
            settings[_BACKBONE_KEY] = architecture
        elif backbone.partition(".")[0] != architecture.partition(".")[0]:
            raise ConfigError(
                f"{source} is a {architecture}, not a {backbone}: omit {_BACKBONE_KEY}."
            )
        if self.depth < 1 and _DEPTH not in overrides:
            settings[_DEPTH] = self.depth
        if checkpoint.args:
            settings["model.args"] = checkpoint.args | config.model.args
        return settings

    def _read_checkpoint(self, source: str, backbone: str | None) -> Checkpoint:
        from medswarm.models.network.pretrained import sources
        from medswarm.models.network.pretrained.normalization import Normalization

        path = Path(source)
        if repository := parse_repository_id(source):
            return sources.download_checkpoint(repository)
        if path.is_dir() and not (path / sources.CONFIG_FILE).exists():
            run = Run.open(path)
            if not (folds := run.list_serving_folds()):
                raise ConfigError(f"{path} has no model yet: run 'medswarm resume {path}'.")
            path = run.get_fold_files(folds[0]).model
        if (model := _load_saved_model(path)) is None:
            return sources.read_checkpoint(path, backbone)
        if (match := next(_iter_network_states(model["classifier"], {}), None)) is None:
            raise ConfigError(f"{source} contains no image network.")
        if (path.parents[1] / "run.json").exists():
            self.inherited = load_training_fingerprints(Run.open(path.parents[1]))
        else:
            message = "The pretrained model has no run directory."
            advice = f"Check that {source} was not trained on a held-out patient."
            emit_diagnostic("unknown_pretraining_data", message, advice, "warning")
        state, overrides = match
        model_overrides = {key.removeprefix("model."): value for key, value in overrides.items()}
        settings = model["config"]["model"] | model_overrides
        self.depth = float(settings.get("depth", 1.0))
        normalization = Normalization.from_state(state, ("mean", "deviation"))
        args = settings.get("args", {})
        return sources.Checkpoint(state, settings["backbone"], args, normalization)

    def export_weights(self, config: Config, samples: Samples) -> dict[str, bytes]:
        """Return each backbone's pretrained weights as safetensors, for the run to store."""
        from medswarm.models.network.backbones import fetch_weights, serialize_weights
        from medswarm.models.network.custom.traced_backbone import is_custom_backbone

        model, shape = config.model, samples.get_images(config).pixels.shape[1:3]
        if is_custom_backbone(model.backbone):
            if tuned_keys := config.search.space.keys() & {"data.size", "data.channels"}:
                raise ConfigError(f"Cannot search {min(tuned_keys)}: a module has a fixed shape.")
            if not model.pretrained:
                fetch_weights(model.backbone, {}, False, None)  # raises the missing-weights error
        states, files = {}, {}
        if self.module is not None:
            from medswarm.models.network.custom.tracing import trace_module

            files[model.backbone] = trace_module(self.module, *shape)
        elif model.pretrained:
            for name in list_searched_backbones(config):
                state = fetch_weights(name, model.args, model.pretrained, self.checkpoint)
                files[name] = serialize_weights(state)
                states[name] = state
        for other in build_candidate_configs(config).values() if model.pretrained else ():
            if (name := other.model.backbone) not in files:
                state = fetch_weights(name, other.model.args, True, None)
                files[name] = serialize_weights(state)
        if model.pretrained or model.mean:
            text = _describe_normalization(config, states.get(model.backbone, {}), shape[0])
            emit_diagnostic("pixel_normalization", f"Pixels are normalised by {text}.")
        return files

    def check_overlap(self, study: Study, audit: Audit) -> None:
        """Raise `DataError` if the source run was trained on any held-out sample."""
        rows = np.unique(np.concatenate([split.test for split in study.splits]))
        for fingerprints in self.inherited:
            if overlap := fingerprints.find_overlap(study.samples, audit, study.config, rows):
                description, names = overlap
                raise DataError(
                    f"{study.config.model.pretrained} cannot start this run, which would hold out "
                    f"{description} ({format_list(names, 10)}). Remove them, or mark them as "
                    "training in a split column. If ids match by coincidence, prefix one set."
                )


def _describe_normalization(config: Config, state: Mapping[str, Any], channel_count: int) -> str:
    """Describe the normalisation that `ImageNetwork` uses with `state`, and its source."""
    from medswarm.models.network.architecture import create_meta_model
    from medswarm.models.network.custom.traced_backbone import TracedBackbone, is_custom_backbone
    from medswarm.models.network.pretrained.normalization import Normalization

    model = config.model
    if normalization := Normalization.from_settings(model, channel_count):
        return f"{normalization}, from model.mean and model.std"
    if build_classifier(config, is_table=False).trains_network and not config.head.candidates:
        return "each training fold's mean and SD"
    if normalization := Normalization.from_state(state):
        return f"{normalization}, from {model.pretrained}"
    backbone = (
        TracedBackbone
        if is_custom_backbone(model.backbone)
        else create_meta_model(model.backbone, {})
    )
    normalization = Normalization.from_config(backbone.pretrained_cfg)
    if model.pretrained is True and not is_custom_backbone(model.backbone):
        return f"{normalization}, from timm's config for {model.backbone}"
    return (
        f"{normalization}, the default for {model.backbone}. If these weights were trained with "
        "other values, set model.mean and model.std"
    )


def _load_saved_model(path: Path) -> dict[str, Any] | None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            is_medswarm_file = "outline" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return None
    state = load_model_state(path) if is_medswarm_file else None
    if is_medswarm_file and "classifier" not in (state or {}):
        raise DamagedFileError(f"{path} is not a model: pass the run directory.")
    return state


def _iter_network_states(
    state: Any, overrides: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each network's state, with the settings in which its member differs from the model."""
    if isinstance(state, dict) and any(str(key).startswith("backbone.") for key in state):
        yield state, overrides
    elif isinstance(state, dict | list | tuple):
        settings = state.get("settings", {}) if isinstance(state, dict) else {}
        for child in state.values() if isinstance(state, dict) else state:
            yield from _iter_network_states(child, overrides | settings)
