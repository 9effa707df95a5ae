"""Settings of the search that `tune` runs inside each training fold."""

from dataclasses import dataclass
from typing import Any, Literal

from medswarm.declaration import setting
from medswarm.errors import ConfigError


@dataclass
class SearchSettings:
    method: str = setting("asco", "The optimiser that proposes trials.")
    guide: Literal["gp", "none"] = setting(
        "gp", "The surrogate that ranks proposals; none is the optimiser as published."
    )
    population: int | None = setting(
        None, "Population size, on the surrogate or, without one, of the trials.", ge=1
    )
    options: dict[str, Any] = setting({}, "The optimiser's options, such as {inertia: 0.6}.")
    trials: int = setting(20, "Trials per fold. The first uses the recipe's settings.", ge=1)
    space: dict[str, Any] = setting({}, "A list of choices, or {low, high, log}, per setting.")
    objective: str = setting(
        "log_loss", "The validation metric; mae in regression, and harrell_c in survival analysis."
    )
    folds: int = setting(5, "Inner folds. A network is validated on the first only.", ge=2)
    ensemble_size: Literal["auto"] | int = setting(
        "auto", "The most trials that the tuned model averages. auto is up to 5, where that pays."
    )
    parallel: int = setting(1, "Trials proposed per batch, which can run in parallel.", ge=1)
    stop_early: bool = setting(True, "Prune trials that score worse than the earlier ones.")
    minutes: float | None = setting(None, "Timeout of each fold's search, across resumes.", gt=0)
    latency_weight: float = setting(0.0, "λ₁: fitness added per millisecond of latency.", ge=0)
    parameter_weight: float = setting(0.0, "λ₂: fitness added per million parameters.", ge=0)
    max_latency: float | None = setting(None, "Maximum latency per image, in milliseconds.", gt=0)
    max_parameters: float | None = setting(None, "Maximum parameter count, in millions.", gt=0)
    filter_backbones: bool = setting(True, "Skip backbones over a limit; else their trials fail.")
    latency: float | dict[str, float] | None = setting(
        None, "Latency in milliseconds to use instead of measuring: one, or one per backbone."
    )

    def __post_init__(self) -> None:
        if (size := self.ensemble_size) != "auto" and size < 1:
            raise ConfigError(f"search.ensemble_size must be auto or at least 1, not {size}.")
