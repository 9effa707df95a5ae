"""Runs experiments on public data and stores their scores, or writes docs/results.md.

    python benchmarks/results.py --list
    python benchmarks/results.py --data DATA_DIRECTORY NAME...
    python benchmarks/results.py

A NAME may be a pattern, such as 'pima_*'. With no arguments, the page is written from the stored
scores.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from statistics import fmean

import pandas as pd
from experiments import DATASETS, EXPERIMENTS, GRADES, Experiment
from harness import RESULTS_DIRECTORY, save_results
from jinja2 import Template
from sklearn.metrics import cohen_kappa_score

import medswarm
from medswarm.evaluation.statistics.summary import get_case_metrics, summarize_predictions
from medswarm.experiment.runs.held_out import from_patient_table

BENCHMARK_DIRECTORY = Path(__file__).parent
METRICS = ("accuracy", "balanced_accuracy", "auroc", "mse")
# By section, the titles of two metrics. The first gets an interval.
OUTCOME_METRICS = {
    "survival": {"harrell_c": "Harrell's C", "integrated_brier": "Integrated Brier score"},
    "regression": {"mae": "Mean absolute error", "interval_coverage": "Coverage of 90% intervals"},
}
EXTRA_ROWS = {"by_sample": "per image", "without_overlap": "without duplicates of training images"}


def run_experiment(
    experiment: Experiment, seed: int, data_directory: Path, runs_directory: Path
) -> medswarm.Run:
    _, path, data_settings = DATASETS[experiment.dataset]
    command, recipe = experiment.command.split()
    settings = {"data.path": data_directory / path, "seed": seed, "train.final": False}
    run_directory = runs_directory / f"{experiment.name}_{seed}"
    if (run_directory / "run.json").exists():
        return medswarm.resume(run_directory)
    return getattr(medswarm, command)(
        recipe, settings | data_settings | experiment.settings, out=run_directory
    )


def measure_experiment(experiment: Experiment, data_directory: Path, runs_directory: Path) -> dict:
    """Treat seeds as repeats, so the interval resamples each patient with all its predictions."""
    runs = [
        run_experiment(experiment, seed, data_directory, runs_directory)
        for seed in range(experiment.seed_count)
    ]
    info = runs[0].info
    repeats = [
        from_patient_table(run.patients).eval(f"fold = fold + {n * info['folds']}")
        for n, run in enumerate(runs)
    ]
    scores = summarize_predictions(
        pd.concat(repeats, ignore_index=True),
        positive=info["positive"],
        patients_known=info["patients_known"],
        overlap=[],
        folds_per_repeat=info["folds"],
        seed=0,
        task=runs[0].config.task,
    )

    def average_metrics(summaries: list[dict]) -> dict[str, float]:
        return {
            name: round(fmean(part["pooled"][name] for part in summaries), 4) for name in METRICS
        }

    overlap_free = [get_case_metrics(run.metrics)["without_overlap"] for run in runs]
    is_ordinal = experiment.section == "grades"
    by_case = (
        "unit" in get_case_metrics(runs[0].metrics) and not runs[0].metrics["shares_case_answer"]
    )
    return {
        **average_metrics([get_case_metrics(run.metrics) for run in runs]),
        **({"kappa": round(fmean(map(compute_kappa, repeats)), 4)} if is_ordinal else {}),
        "interval": [round(bound, 4) for bound in scores["intervals"]["accuracy"]],
        "without_overlap": average_metrics(overlap_free) if overlap_free[0] else None,
        "by_sample": average_metrics([run.metrics for run in runs]) if by_case else None,
    }


def measure_outcome(experiment: Experiment, data_directory: Path, runs_directory: Path) -> dict:
    """Return the scores of one seed of a survival or regression experiment."""
    metrics = run_experiment(experiment, 0, data_directory, runs_directory).metrics
    metrics = get_case_metrics(metrics)
    interval = metrics["intervals"][next(iter(OUTCOME_METRICS[experiment.section]))]
    return {
        **{name: round(value, 4) for name, value in metrics["pooled"].items()},
        "interval": [round(bound, 4) for bound in interval],
    }


def store_experiment(experiment: Experiment, data_directory: Path, runs_directory: Path) -> None:
    measure = measure_outcome if experiment.section in OUTCOME_METRICS else measure_experiment
    start = time.process_time()
    scores = measure(experiment, data_directory, runs_directory)
    seconds = (time.process_time() - start) / experiment.seed_count
    scores |= {"seed_count": experiment.seed_count, "cpu_seconds": round(seconds, 1)}
    save_results(f"accuracy/{experiment.name}", scores)


def compute_kappa(cases: pd.DataFrame) -> float:
    return cohen_kappa_score(cases["label"], cases["predicted"], labels=GRADES, weights="quadratic")


def list_results(section: str) -> Iterator[tuple[str, dict]]:
    """Yield the first two table cells and the scores of each stored experiment of `section`."""
    for experiment in EXPERIMENTS:
        path = RESULTS_DIRECTORY / "accuracy" / f"{experiment.name}.json"
        if experiment.section == section and path.exists():
            content = json.loads(path.read_text())
            device_note = " (GPU)" * ("NVIDIA" in content["hardware"])
            title = DATASETS[experiment.dataset][0]
            yield f"| {title} | `{experiment.command_line}`{device_note}", content["figures"]


def format_interval(scores: dict, metric: str) -> str:
    low, high = scores["interval"]
    return f"{scores[metric]:.3f} ({low:.3f}–{high:.3f})"


def render_table(section: str) -> str:
    """Return the Markdown table of a section's classification scores, or "" if it has none."""
    columns = {"balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
    columns |= {"kappa": "Quadratic kappa"} if section == "grades" else {}
    lines = [
        f"| Data | Command | Seeds | Accuracy | {' | '.join(columns.values())} |",
        "|---" * (4 + len(columns)) + "|",
    ]
    for cells, scores in list_results(section):
        values = " | ".join(f"{scores[name]:.3f}" for name in columns)
        accuracy = format_interval(scores, "accuracy")
        lines.append(f"{cells} | {scores['seed_count']} | {accuracy} | {values} |")
        for key, title in EXTRA_ROWS.items():
            if extra_scores := scores.get(key):
                values = " | ".join(f"{extra_scores[name]:.3f}" for name in METRICS[:3])
                lines.append(f"| | {title} | | {values} |")
    return "\n".join(lines) if lines[2:] else ""


def render_outcome_table(section: str) -> str:
    """Return the Markdown table of a section's survival or regression scores, or "" if none."""
    (main_metric, main_title), (metric, title) = OUTCOME_METRICS[section].items()
    lines = [f"| Data | Command | {main_title} | {title} |", "|---|---|---|---|"]
    for cells, scores in list_results(section):
        lines.append(f"{cells} | {format_interval(scores, main_metric)} | {scores[metric]:.3f} |")
    return "\n".join(lines) if lines[2:] else ""


def write_page() -> None:
    source = (BENCHMARK_DIRECTORY / "results.md.jinja").read_text()
    template = Template(source, keep_trailing_newline=True)
    text = template.render(table=render_table, outcome_table=render_outcome_table)
    (BENCHMARK_DIRECTORY.parent / "docs" / "results.md").write_text(re.sub(r"\n{3,}", "\n\n", text))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="experiments to run, or patterns of their names")
    parser.add_argument("--list", action="store_true", help="print the names of all experiments")
    parser.add_argument("--data", type=Path, help="the directory that holds the data sets")
    parser.add_argument("--runs", type=Path, help="keep the runs here, and resume existing ones")
    parser.add_argument("--seeds", type=int, help="override the experiments' number of seeds")
    options = parser.parse_args()
    if options.list:
        print(*(experiment.name for experiment in EXPERIMENTS), sep="\n")
        return
    if not options.names:
        write_page()
        return
    if options.data is None:
        parser.error("--data is required to run an experiment")
    selected = []
    for pattern in options.names:
        matches = [experiment for experiment in EXPERIMENTS if fnmatch(experiment.name, pattern)]
        if not matches:
            parser.error(f"no experiment matches {pattern!r}; see --list")
        selected += matches
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs_directory = (options.runs or Path(temporary_directory)).absolute()
        for experiment in selected:
            if options.seeds and experiment.section not in OUTCOME_METRICS:
                experiment = replace(experiment, seed_count=options.seeds)
            store_experiment(experiment, options.data.absolute(), runs_directory)


if __name__ == "__main__":
    main()
