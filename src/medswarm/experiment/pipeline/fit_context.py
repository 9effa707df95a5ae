"""The inputs of one fit."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from medswarm.data.splits.folds import Split
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.ensemble import Ensemble
from medswarm.experiment.pipeline.samples import Samples
from medswarm.models.fit_record import EnsembleMethod, FitRecord
from medswarm.models.training.extensions import TrainingExtensions
from medswarm.models.training.spec import Monitor
from medswarm.seeds import derive_seed


@dataclass
class OuterFolds:
    """The run's folds, for a stage that is fitted once per fold. None is the final model."""

    splits: list[Split]
    current: int | None
    requested: list[int | None]
    train: np.ndarray  # all training rows of `current`


@dataclass
class FitContext:
    """Stages fit on the `train` rows. The `validation` rows serve for learning curves."""

    config: Config
    samples: Samples
    groups: np.ndarray  # group id per sample; an inner split never separates a group
    train: np.ndarray
    validation: np.ndarray | None
    seed: int
    outer_folds: OuterFolds
    weights: Path | None = None  # the backbone's pretrained weights
    provider_weights: Path | None = None  # those of the mask provider
    # Those of a portfolio's other backbones, by name.
    candidate_weights: dict[str, Path] = field(default_factory=dict)
    checkpoints: Path | None = None
    logs: Path | None = None
    monitor: Monitor | None = None
    # Fitted feature steps, shared by the trials of a search that vary only the head.
    cache: dict[Any, Any] | None = None
    # Fits in the run with the same architecture and batch shape, which share a compilation.
    similar_fit_count: float = 1
    extensions: TrainingExtensions = field(default_factory=TrainingExtensions)
    record: FitRecord = field(default_factory=FitRecord)
    ensemble: Ensemble | None = None  # the variants of `config` that the fit averages

    @property
    def is_trial(self) -> bool:
        return self.cache is not None

    def split_ensemble(self, method: EnsembleMethod) -> list["FitContext"]:
        """Return one context per member if the ensemble uses `method`, and else none.

        The first member keeps this context's seed, logs and record. The others get their own
        seeds, for diversity, unless their weights are averaged.
        """
        if self.ensemble is None or self.ensemble.method != method:
            return []
        contexts = [replace(self, ensemble=None)]
        for member in self.ensemble.members[1:]:
            config = self.config.with_overrides(member.settings)
            context = replace(contexts[0], config=config, logs=None, monitor=None, record={})
            context.weights = member.pretrained_path
            context.checkpoints = self.checkpoints and self.checkpoints / member.name
            if method != "weights":
                context.seed = derive_seed(self.seed, member.name)
            contexts.append(context)
        return contexts

    @property
    def member_weights(self) -> list[float]:
        return [member.weight for member in self.ensemble.members] if self.ensemble else [1.0]

    def select_device(self, operation_count: float) -> str:
        """Return the device for a stage of `operation_count` multiply-adds per step."""
        from medswarm.models.hardware import describe_device, select_device

        device = str(select_device(self.config.device, operation_count))
        if self.samples.is_table and self.record.get("device", "CPU") == "CPU":
            self.record["device"] = describe_device(device)
        return device

    def get_checkpoint_path(self, name: str) -> Path | None:
        return self.checkpoints / f"{name}.safetensors" if self.checkpoints else None
