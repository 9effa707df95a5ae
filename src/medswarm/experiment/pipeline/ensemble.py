"""The description of a fit that averages several variants of its settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medswarm.models.fit_record import EnsembleMethod


@dataclass(frozen=True)
class Member:
    name: str  # unique in its ensemble; names the checkpoints and derives the seed
    settings: dict[str, Any]  # those that differ from the first member's
    weight: float
    pretrained_path: Path | None  # the pretrained weights of its backbone


@dataclass(frozen=True)
class Ensemble:
    method: EnsembleMethod
    members: list[Member]
