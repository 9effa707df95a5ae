"""The hyperparameter search: convergence, importances, and score against latency and size."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from medswarm.evaluation.formatting import format_metric_name, redact_path
from medswarm.evaluation.output.blocks import Block, Figure, FigureGrid, Paragraph
from medswarm.evaluation.output.curves import add_legend, label_step_axes
from medswarm.evaluation.output.plotting import COLORS, elide_text
from medswarm.evaluation.output.result_table import RoundedFloat, Table
from medswarm.evaluation.report.sections.trial_averages import tabulate_averages
from medswarm.evaluation.results import RunResults
from medswarm.metrics.scoring import ALL_METRIC_TITLES, LOWER_IS_BETTER

_COSTS = {"latency": "Latency (ms)", "parameters": "Parameters (millions)"}


def build_search_section(results: RunResults) -> Iterator[Block]:
    trials, search = results.trials, results.config["search"]
    if trials.empty or (complete_trials := trials[trials["state"] == "complete"]).empty:
        return
    states = ", ".join(f"{count} {name}" for name, count in trials["state"].value_counts().items())
    strategy = "ran as published, with no guide"
    if search["guide"] == "gp":
        strategy = "proposed the trials, and a Gaussian process chose among them"
    yield Paragraph(
        f"{redact_path(search['method']).upper()} {strategy}. Trials: {states}. Fitness rests on "
        f"inner validation {format_metric_name(search['objective'])}; lower is better."
    )
    caption = "The best fitness so far inside each training set."
    figures = [Figure("search", partial(_draw_progress, results), "Search convergence", caption)]
    if importances := results.statistics.get("setting_importances"):
        caption = "Each one's share of the variation in fitness, by a model of the trials."
        caption += " With few trials it is rough."
        plot = partial(_draw_importances, importances)
        figures.append(Figure("setting_importance", plot, "Which settings mattered", caption))
        yield Table("setting_importance", ["Setting", "Share"], [*importances.items()], max_rows=0)
    best_trials = trials[trials["chosen"]]
    for name in _COSTS:
        if name in complete_trials and complete_trials[name].notna().any():
            plot = partial(_draw_tradeoff, complete_trials, best_trials, name, search)
            caption = "Each dot is a finished trial, without its penalties. Rings were chosen."
            heading = f"Validation score against {'size' if name == 'parameters' else name}"
            figures.append(Figure(f"search_{name}", plot, heading, caption))
    yield FigureGrid(figures)
    history = trials.filter(["fold", "trial", "state", "fitness", "epochs", *_COSTS, "chosen"])
    yield Table("search_trials", [*history], [*history.itertuples(index=False)], max_rows=0)
    yield Paragraph("The trial that each search ended on", "heading")
    names = [name for name in trials if name in search["space"]]
    rows = []
    for row in best_trials.to_dict("records"):
        settings = (_format_setting(row[name]) for name in names)
        rows.append([results.get_fold_name(row["fold"]), row["trial"], row["fitness"], *settings])
    yield Table("search", ["Fold", "Trial", "Fitness", *names], rows)
    yield from tabulate_averages(results)


def track_best_fitness(trials: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each fold with its trials in order, and their cumulative minimum fitness in `best`."""
    for fold, rows in trials.sort_values("trial").groupby("fold"):
        fitness = rows["fitness"].astype(float).where(rows["state"] == "complete")
        yield str(fold), rows.assign(best=fitness.cummin().ffill())


def _format_setting(value: Any) -> Any:
    if value is None or value != value:
        return "default"
    if isinstance(value, float):
        return int(value) if value.is_integer() else RoundedFloat(value)
    return redact_path(value)


def _draw_progress(results: RunResults, axes: Axes) -> None:
    by_epochs = "epochs" in results.trials and results.trials["epochs"].sum() > 0
    labels = []
    for fold, rows in track_best_fitness(results.trials):
        budget = rows["epochs"].fillna(0).cumsum() if by_epochs else np.arange(len(rows)) + 1
        axes.step(budget, rows["best"], ".-", where="post", markersize=3)
        name = results.get_fold_name(fold)
        labels.append(elide_text(name.replace("Site", "Without site", 1), 24))
    add_legend(axes, labels, "upper right")
    label_step_axes(axes, "Epochs spent" if by_epochs else "Trials", "Best fitness so far")


def _draw_importances(importances: dict[str, float], axes: Axes) -> None:
    names = [elide_text(name, 22) for name in importances]
    axes.barh(range(len(names)), list(importances.values()), height=0.6, tick_label=names)
    axes.set(xlabel="Share of the variation", ylim=(max(len(names), 4) - 0.5, -0.5))
    axes.figure.subplots_adjust(left=0.06 + 0.016 * max(map(len, names)))


def _draw_tradeoff(
    rows: pd.DataFrame, best_trials: pd.DataFrame, cost: str, search: dict[str, Any], axes: Axes
) -> None:
    objective = search["objective"]
    dots: dict[str, Any] = {"alpha": 0.5, "markersize": 4}
    rings: dict[str, Any] = {"color": COLORS[1], "fillstyle": "none", "markersize": 8}
    for trials, style in ((rows, dots), (best_trials, rings)):
        costs = trials.reindex(columns=list(_COSTS)).astype(float).fillna(0)
        loss = trials["fitness"] - costs @ [search["latency_weight"], search["parameter_weight"]]
        axes.plot(trials[cost], loss if objective in LOWER_IS_BETTER else 1 - loss, "o", **style)
    axes.set(xlabel=_COSTS[cost], ylabel=f"{ALL_METRIC_TITLES[objective]} on inner validation")
