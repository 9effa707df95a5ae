"""Nested progress: child bars give the completed fraction of their parent's current step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

# A first step of at least this fraction gives an estimate, although it includes the warm-up.
_MIN_FIRST_FRACTION = 0.05


def format_duration(seconds: float) -> str:
    """Format `seconds` as "45 s", "12 min" or "2 h 5 min"."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_latest_losses(curves: Mapping[str, Sequence[float]]) -> str:
    """Format the last value of each loss curve, as in "train loss 0.512"."""
    losses = {name: curve for name, curve in curves.items() if "loss" in name and len(curve)}
    return ", ".join(f"{name.replace('_', ' ')} {curve[-1]:.3f}" for name, curve in losses.items())


@dataclass(eq=False)
class ProgressBar:
    """The state of one progress bar. Calling it with a step count advances it.

    It estimates the remaining time itself, since rich's tasks do not nest: rich would have no
    estimate for a run until two of its folds had finished.
    """

    title: str
    total: int
    parent: ProgressBar | None = None
    parent_steps: float = 0  # the number of the parent's steps that this bar represents
    on_advance: Callable[[], None] = lambda: None
    completed_steps: float = 0
    status: str = ""
    children: list[ProgressBar] = field(default_factory=list)
    _start_time: float = field(default_factory=lambda: time.monotonic())
    _skipped_fraction: float = 0
    _max_fraction: float = 0
    _warm_up: tuple[float, float] | None = None  # the time and `_timed_fraction` of the first step

    def __call__(self, step_count: float) -> None:
        self.completed_steps += step_count
        bar: ProgressBar | None = self
        while bar and not bar._warm_up and bar._timed_fraction > 1e-9:
            bar._warm_up = time.monotonic(), bar._timed_fraction
            bar = bar.parent
        self.on_advance()

    def skip_steps(self, step_count: float) -> None:
        """Advance by steps that an earlier process completed, which do not count for the rate."""
        self.completed_steps += step_count
        bar: ProgressBar | None = self
        while bar:
            fraction = step_count / (bar.total or 1)
            bar._skipped_fraction += fraction
            step_count, bar = fraction * bar.parent_steps, bar.parent

    @property
    def fraction(self) -> float:
        """The completed fraction, including that of open child bars. It never decreases."""
        child_steps = sum(child.parent_steps * child.fraction for child in list(self.children))
        fraction = min(1, (self.completed_steps + child_steps) / (self.total or 1))
        self._max_fraction = max(self._max_fraction, fraction)
        return self._max_fraction

    @property
    def _timed_fraction(self) -> float:
        return self.fraction - self._skipped_fraction

    @property
    def remaining_time_text(self) -> str:
        """The remaining time at the mean rate, or "" if no rate has been measured.

        The rate excludes the first step, which includes imports, allocation and compilation.
        """
        if not self._warm_up or self.fraction == 1:
            return ""
        start_time, first_fraction = self._warm_up
        fraction = self._timed_fraction - first_fraction
        if fraction < first_fraction / 2:
            if first_fraction < _MIN_FIRST_FRACTION:
                return ""
            start_time, fraction = self._start_time, self._timed_fraction
        seconds = (time.monotonic() - start_time) * (1 - self.fraction) / fraction
        return f"about {format_duration(seconds)} left"

    @property
    def label(self) -> str:
        step_counter = f" {int(self.completed_steps + 1e-6)}/{self.total}" if self.total > 1 else ""
        return self.title + step_counter

    @property
    def detail(self) -> str:
        return ", ".join(
            filter(None, [self.status, "" if self.parent else self.remaining_time_text])
        )
