"""The trials' outputs on inner validation cases, stored so that an average needs no new fit."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medswarm.data.splits.sampling import InnerSplit
from medswarm.errors import DamagedFileError, DataError, TrialError
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.pipeline.ensemble import Ensemble
from medswarm.experiment.runs.saved_model import fit_classifier
from medswarm.storage.state import load_state, save_state


@dataclass(frozen=True)
class Validation:
    """The fits of one trial, or of an ensemble, on one part of a fold's inner splits.

    Part 0 is the splits that score every trial, and part n is the nth split after those.
    """

    name: str
    part: int
    settings: dict[str, Any]
    ensemble: Ensemble | None = None

    @property
    def key(self) -> str:
        return f"{self.name}-{self.part}"


def get_part_splits(study: Study, fold: FoldName, part: int) -> list[InnerSplit]:
    return [study.get_further_splits(fold)[part - 1]] if part else study.get_inner_splits(fold)


def get_part_rows(study: Study, fold: FoldName, part: int) -> np.ndarray:
    return np.concatenate([rows for _, rows in get_part_splits(study, fold, part)])


def _get_path(study: Study, fold: FoldName, validation: Validation) -> Path:
    return study.run.get_fold_files(fold).trials / "outputs" / f"{validation.key}.safetensors"


def write_outputs(
    study: Study,
    fold: FoldName,
    validation: Validation,
    blocks: list[np.ndarray] | None,
    seconds: float = 0.0,
) -> None:
    """Store the mean per case of the output `blocks` of the part's splits; None if a fit failed."""
    cases = study.samples.get_cases(get_part_rows(study, fold, validation.part))
    outputs = cases.compute_mean(np.concatenate(blocks)).astype(np.float32) if blocks else None
    save_state(_get_path(study, fold, validation), {"outputs": outputs, "seconds": seconds})


def read_outputs(study: Study, fold: FoldName, validation: Validation) -> dict[str, Any] | None:
    """Return what `write_outputs` stored, or None if the file is missing or damaged."""
    with suppress(FileNotFoundError, DamagedFileError):
        return load_state(_get_path(study, fold, validation))
    return None


def run_validation(study: Study, fold: FoldName, validation: Validation) -> None:
    """Fit `validation` and store its outputs. Divergence fails it, and not the run."""
    start_time = time.perf_counter()
    checkpoints = study.run.get_fold_files(fold).checkpoints / validation.key
    blocks = None
    try:
        blocks = _predict_splits(study, fold, validation, checkpoints)
    except (ValueError, ArithmeticError, MemoryError, TrialError) as error:
        if isinstance(error, DataError):
            raise
    write_outputs(study, fold, validation, blocks, time.perf_counter() - start_time)
    shutil.rmtree(checkpoints, ignore_errors=True)


def _predict_splits(
    study: Study, fold: FoldName, validation: Validation, checkpoints: Path
) -> list[np.ndarray]:
    config = study.config.with_overrides({**validation.settings, "train.devices": 1})
    blocks = []
    for index, (train, rows) in enumerate(get_part_splits(study, fold, validation.part)):
        context = study.create_trial_context(config, fold, train, rows)
        context = replace(
            context, checkpoints=checkpoints / str(index), ensemble=validation.ensemble
        )
        if validation.part:  # nothing reads its learning curve
            context.validation = None
        blocks.append(fit_classifier(context).predict_outputs(study.samples, rows))
    return blocks
