"""A search trial: its execution, pruning rule and stored record."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

from medswarm.errors import DamagedFileError, DataError, RunError, TrialError, get_first_line
from medswarm.models.training.lockstep import read_task_clock
from medswarm.optimizers.surrogate.forecast import Curve, Forecaster
from medswarm.storage.atomic import read_json, write_json

# Before this fraction of a trial, its validation loss is too noisy for median pruning.
_WARMUP_FRACTION = 0.3
_MIN_REFERENCE_COUNT = 2
# Key in a trial's JSON file -> attribute of `Trial`.
_STORED_KEYS = {
    **{key: key for key in ("number", "settings", "state", "fitness", "curve", "error", "seconds")},
    "clock": "elapsed_seconds",
    **{key: key for key in ("epochs", "latency", "parameters")},
    "resampled": "bootstrap_losses",
    "chosen": "is_selected",
}


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    state: Literal["complete", "stopped", "failed"]
    fitness: float | None = None
    curve: Curve = field(default_factory=list)
    error: str = ""
    seconds: float = 0.0
    elapsed_seconds: float = 0.0  # the search's elapsed time at the end of the trial
    epochs: int | None = None  # the epochs run, if it trained a network
    latency: float | None = None  # of its backbone, in milliseconds
    parameters: float | None = None  # of its backbone, in millions
    bootstrap_losses: list[float | None] = field(default_factory=list)  # on shared resamples
    is_selected: bool = False  # whether the search selected this trial

    @property
    def loss(self) -> float:
        """The fitness, or infinity for a pruned or failed trial, which therefore ranks last."""
        return math.inf if self.fitness is None else self.fitness


class TrialPruned(Exception):
    """Raised inside the objective to prune its trial."""


@dataclass
class Proposal:
    """A trial's settings and all inputs of its pruning rule, so that it runs as a pure task."""

    number: int
    settings: dict[str, Any]
    reference_curves: list[Curve]
    deadline: float | None
    forecaster: Forecaster | None = None  # with a surrogate, it replaces `reference_curves`
    curve: Curve = field(default_factory=list)
    bootstrap_losses: list[float | None] = field(default_factory=list)

    def report_curve(self, curve: Curve) -> None:
        """Record the loss curve so far, and raise if the trial should be pruned."""
        self.curve = curve
        if curve[-1][0] < 1 and self._should_prune(curve[-1][0]):
            raise TrialPruned

    def _should_prune(self, progress: float) -> bool:
        """Prune after the deadline, on a poor forecast, or above the median reference loss."""
        if self.deadline is not None and time.time() > self.deadline:
            return True
        if self.forecaster and (forecast := self.forecaster(self.curve)) and forecast.should_prune:
            return True
        losses = [_get_min_loss(c, progress) for c in self.reference_curves if c[-1][0] >= progress]
        is_comparable = progress >= _WARMUP_FRACTION and len(losses) >= _MIN_REFERENCE_COUNT
        return is_comparable and _get_min_loss(self.curve, progress) > median(losses)

    def run(self, objective: Callable[["Proposal"], float]) -> Trial:
        """Evaluate `objective`. Divergence or running out of memory fails only this trial."""
        start_time = read_task_clock()
        trial = Trial(self.number, self.settings, "failed", error="Its score is undefined.")
        try:
            if math.isfinite(fitness := objective(self)):
                trial = replace(trial, state="complete", fitness=fitness, error="")
                trial.bootstrap_losses = self.bootstrap_losses
        except TrialPruned:
            trial.state, trial.error = "stopped", ""
        except (ValueError, ArithmeticError, MemoryError, TrialError) as error:
            # Other errors (device, disk) abort the run, and `resume` retries the trial.
            if isinstance(error, DataError):
                raise
            trial.error = get_first_line(error) or type(error).__name__
        return replace(trial, curve=self.curve, seconds=read_task_clock() - start_time)


def _get_min_loss(curve: Curve, progress: float) -> float:
    return min((loss for fraction, loss in curve if fraction <= progress + 1e-9), default=math.inf)


def write_trial(directory: Path, trial: Trial) -> None:
    record = {key: getattr(trial, name) for key, name in _STORED_KEYS.items()}
    write_json(directory / f"{trial.number:04}.json", record)


def read_trials(directory: Path) -> dict[int, Trial]:
    """Return the recorded trials by number. A corrupt file is skipped, so its trial reruns."""
    trials = {}
    for path in sorted(directory.glob("*.json")):
        with suppress(DamagedFileError):
            trial = Trial(**{_STORED_KEYS[key]: value for key, value in read_json(path).items()})
            trials[trial.number] = trial
    return trials


def get_best_trial(trials: Iterable[Trial]) -> Trial:
    best = min(trials, key=lambda trial: (trial.loss, trial.number))
    if best.state != "complete":
        raise RunError(f"Every trial failed. The first: {best.error}")
    return best
