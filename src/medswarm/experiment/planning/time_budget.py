"""Fits the `auto` recipe into `train.minutes`, reducing the least important settings first.

The reduced values are stored as settings of the run, so its result does not depend on timing.
"""

import time
from collections.abc import Iterator
from typing import Any

from medswarm.errors import ConfigError
from medswarm.experiment.engine.request import Request, Setup
from medswarm.experiment.planning.estimate import estimate_run
from medswarm.experiment.planning.plan import Plan
from medswarm.progress import emit_diagnostic, hide_progress, log_info
from medswarm.progress.bars import format_duration

_USABLE_FRACTION = 0.9  # of the remaining time, as a margin for estimation error
_TOLERANCE_SECONDS = 60
_MIN_VALUES = {"search.trials": 1, "train.members": 1, "train.epochs": 3}  # in order of reduction
_IMAGE_SIZES = (112, 84, 56)


def apply_time_budget(
    request: Request, setup: Setup, start_time: float
) -> tuple[Setup, dict[str, Any]]:
    """Return the best setup that fits the budget, and the settings that it changes.

    The budget counts from `start_time`, a value of `time.monotonic`.
    """
    budget_seconds = 60 * (setup.study.config.train.minutes or 0)
    log_info(f"Timing a few steps, to see what fits in {format_duration(budget_seconds)}.")
    for overrides, candidate in _iterate_candidates(request, setup):
        plan = estimate_run(candidate)
        max_seconds = _USABLE_FRACTION * (budget_seconds - (time.monotonic() - start_time))
        reductions, seconds = _reduce_counts(candidate, plan, max_seconds, request.explicit_names)
        choices = overrides | reductions
        if seconds <= max_seconds:
            break
    required_seconds = time.monotonic() - start_time + seconds
    if required_seconds > budget_seconds + _TOLERANCE_SECONDS:
        raise ConfigError(
            f"train.minutes is {budget_seconds / 60:g}, but the fastest model of auto needs about "
            f"{format_duration(required_seconds)} on this machine. Raise train.minutes, or run one "
            "fold with --folds.only '[0]' --train.final false."
        )
    if reductions:
        with hide_progress():
            candidate = request.build_setup(choices)
    if choices:
        summary = ", ".join(f"{name} is {value}" for name, value in choices.items())
        emit_diagnostic(
            "setting_adjusted", f"To fit in {format_duration(budget_seconds)}, {summary}."
        )
    return candidate, choices


def _iterate_candidates(request: Request, setup: Setup) -> Iterator[tuple[dict[str, Any], Setup]]:
    """Yield `setup`, then setups with fewer candidates and smaller images, and their overrides."""
    yield {}, setup
    config, is_table = setup.study.config, setup.study.samples.is_table
    head_name = "logistic" if is_table else "pooled"
    is_head_fixed = "head.name" in request.explicit_names or config.head.name == head_name
    head_override: dict[str, Any] = {} if is_head_fixed else {"head.name": head_name}
    fallbacks = [] if is_head_fixed else [head_override]
    candidates = config.head.candidates or {}
    frozen = {name: c for name, c in candidates.items() if c.get("head.name") != "network"}
    if 0 < len(frozen) < len(candidates) and "head.candidates" not in request.explicit_names:
        fallbacks.insert(0, {"head.candidates": frozen})
    if not is_table and "data.size" not in request.explicit_names:
        sizes = [size for size in _IMAGE_SIZES if size < config.data.size]
        fallbacks += [head_override | {"data.size": size} for size in sizes]
    for overrides in fallbacks:
        try:
            with hide_progress():
                candidate = request.build_setup(overrides)
        except ConfigError:  # the overrides conflict with the user's other settings
            continue
        yield overrides, candidate


def _reduce_counts(
    setup: Setup, plan: Plan, max_seconds: float, fixed_names: set[str]
) -> tuple[dict[str, Any], float]:
    """Reduce trials, members and epochs to meet `max_seconds`; return them and the new time."""
    reductions, seconds, epoch_seconds = {}, plan.seconds, plan.epoch_seconds
    for name, min_count in _MIN_VALUES.items():
        is_search, count = name == "search.trials", setup.study.config.get(name)
        scalable_seconds = plan.search_seconds if is_search else epoch_seconds
        if seconds <= max_seconds:
            break
        if name in fixed_names or not scalable_seconds or count <= min_count:
            continue
        excess_fraction = (seconds - max_seconds) / scalable_seconds
        reductions[name] = max(min_count, int(count * (1 - excess_fraction)))
        saved_seconds = scalable_seconds * (1 - reductions[name] / count)
        epoch_seconds -= epoch_seconds * saved_seconds / seconds if is_search else saved_seconds
        seconds -= saved_seconds
    return reductions, seconds
