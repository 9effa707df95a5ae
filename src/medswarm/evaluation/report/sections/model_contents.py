"""The fitted model: ensemble weights, odds ratios, coefficients and selected features."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np

from medswarm.evaluation.formatting import format_count, get_group_noun
from medswarm.evaluation.output.blocks import Block, Paragraph
from medswarm.evaluation.output.result_table import Coefficient, OddsRatio, Table
from medswarm.evaluation.report.sections.candidates import tabulate_candidates
from medswarm.evaluation.results import RunResults
from medswarm.models.fit_record import SelectionRecord

_MIN_EVENTS_PER_FEATURE = 10
_WEIGHT_TABLES = {  # fold record key: (table name, first column, heading)
    "sources": ("source_weights", "Source", "The weight of each source"),
    "blend": ("blend", "Member", "The share of each member of the blend"),
}


def build_model_section(results: RunResults) -> Iterator[Block]:
    if size := results.statistics.get("events"):
        count = format_count(size["events"], get_group_noun(results.case_metrics))
        yield describe_events_per_feature(
            f"The smallest class, “{size['class']}”, has {count}", size
        )
    yield from tabulate_member_weights(results)
    if ratios := results.statistics.get("odds_ratios"):
        yield from _tabulate_odds_ratios(ratios, results)
    if coefficients := results.statistics.get("coefficients"):
        yield from _tabulate_coefficients(coefficients, results)


def describe_events_per_feature(subject: str, size: dict[str, Any]) -> Paragraph:
    ratio, features = size["events"] / size["features"], size["features"]
    text = f"{subject} for {format_count(features, 'candidate feature')}: "
    text += f"{ratio:.1f} events per feature."
    if ratio < _MIN_EVENTS_PER_FEATURE:
        text += " Below ten, a fitted model is often unstable."
    return Paragraph(text, "plain")


def describe_model(fold: int | str, results: RunResults) -> str:
    if fold == "final":
        return "the final model"
    return f"the model of one fold ({results.get_fold_name(fold)})"


def tabulate_member_weights(results: RunResults) -> Iterator[Block]:
    yield from tabulate_candidates(results)
    yield from _tabulate_weights(results, "sources")
    yield from _tabulate_weights(results, "blend")
    yield from _describe_spacing_powers(results)


def _describe_spacing_powers(results: RunResults) -> Iterator[Block]:
    records = [*results.fold_records.values(), results.statistics.get("final_record", {})]
    powers = Counter(record["spacing_power"] for record in records if "spacing_power" in record)
    if any(powers):
        uses = (f"{power} in {count} of {powers.total()} models" for power, count in powers.items())
        yield Paragraph("Pixel spacing", "heading")
        yield Paragraph(
            "The prediction from an image is proportional to a power of its field of view: 1 for "
            f"a length, 2 for an area and 3 for a volume. The power was {', and '.join(uses)}."
        )


def _tabulate_weights(results: RunResults, key: Literal["sources", "blend"]) -> Iterator[Block]:
    if not (folds := [record[key] for record in results.fold_records.values() if record.get(key)]):
        return
    entry = results.statistics.get("final_record", {}).get(key, {})
    table_name, title, heading = _WEIGHT_TABLES[key]
    rows = []
    for name in dict.fromkeys(chain(entry, *folds)):
        values = [float(fold.get(name, 0)) for fold in folds]
        label = results.statistics.get("member_titles", {}).get(name, name)
        rows.append([label, float(entry.get(name, 0)), np.mean(values), min(values), max(values)])
    rows.sort(key=lambda row: -row[2])
    table = Table(table_name, [title, "Final model", "Mean of folds", "Least", "Most"], rows)
    yield Paragraph(heading, "heading")
    yield Paragraph("Each fold chose its own, on inner validation data.")
    yield table if entry else table.drop_column(1)


def _tabulate_odds_ratios(ratios: dict[str, Any], results: RunResults) -> Iterator[Block]:
    classes, source = results.metrics["classes"], describe_model(ratios["model"], results)
    is_multiclass, rows = len(classes) > 2, []
    for row in ratios["rows"]:
        refit = OddsRatio(row["unpenalised"], None if ratios["selected"] else row["interval"])
        rows.append([row["column"], row["step"], classes[row["class"]], row["penalised"], refit])
    header = ["Column", "Change", "Class", "In the model", "Without the penalty"]
    table = Table("odds_ratios", header, rows, max_rows=40)
    suffix = ", with 95% intervals. These treat imputed values as known."
    if ratios["selected"]:
        suffix = ". It has no intervals, since the columns were selected on these rows."
    subject = "each class" if is_multiclass else f"“{classes[ratios['rows'][0]['class']]}”"
    yield Paragraph("Odds ratios", "heading")
    yield Paragraph(
        f"How a change in one column multiplies the odds of {subject} against "
        f"“{classes[ratios['reference']]}”, with the others held fixed, in {source}. The model's "
        "penalty pulls its ratios towards 1, so no interval around them would hold. The last "
        f"column is a second fit to the same rows without it{suffix}"
    )
    yield table if is_multiclass else table.drop_column(2)
    if any(row["unpenalised"] is None for row in ratios["rows"]):
        yield Paragraph(
            "Undefined: without the penalty, the data does not settle it, as when columns repeat "
            "each other, separate the classes, or are too many."
        )


def _tabulate_coefficients(coefficients: dict[str, Any], results: RunResults) -> Iterator[Block]:
    classes, reference = results.metrics["classes"], coefficients["reference"]
    indices = [index for index in range(len(classes)) if index != reference]
    rows = [["Intercept", *map(Coefficient, coefficients["intercepts"][indices]), ""]]
    rows += tabulate_slopes(coefficients, indices)
    text = (
        f"In the same model, a class's log-odds against “{classes[reference]}” are the intercept "
        "plus each coefficient times its term, with any calibration included. "
        + describe_terms(coefficients, results)
    )
    yield Paragraph("Intercept and coefficients", "heading")
    yield Paragraph(text)
    header = ["Term", *(f"Log-odds of {classes[index]}" for index in indices), "If missing"]
    yield Table("coefficients", header, rows, max_rows=40)


def tabulate_slopes(coefficients: dict[str, Any], indices: list[int]) -> Iterator[list[Any]]:
    """Yield each term with its slopes for the logits at `indices`, and its imputed value."""
    for term, slopes in coefficients["slopes"][indices].iterrows():
        median = coefficients["medians"].get(term)
        yield [term, *map(Coefficient, slopes), "" if median is None else Coefficient(median)]


def describe_terms(coefficients: dict[str, Any], results: RunResults) -> str:
    text = "A number is in its column's own unit, and a term such as sex=f is 1 or 0."
    if count := coefficients["withheld_count"]:
        text += (
            f" The table omits {format_count(count, 'term')} for categories that fewer than "
            f"{results.smallest_group} have; the saved model holds them."
        )
    return text


def build_selection_section(results: RunResults) -> Iterator[Block]:
    if not (selections := get_selections(results)):
        return
    counts = Counter({name: 0 for selection in selections for name in selection["features"]})
    counts.update(name for selection in selections for name in selection["selected"])
    rows = [[name, count, count / len(selections)] for name, count in counts.most_common()]
    yield Paragraph(SELECTION_NOTE)
    yield Table("selector", ["Measure", "Value"], [*summarize_selections(selections).items()])
    header = ["Feature", "Folds that chose it", "Share of folds"]
    yield Table("feature_frequency", header, rows, max_rows=30)


SELECTION_NOTE = (
    "Features are chosen anew inside each training fold. Error and fitness are the selector's "
    "own, on training rows; lower is better."
)


def get_selections(results: RunResults) -> list[SelectionRecord]:
    return [fold["selection"] for fold in results.fold_records.values() if fold.get("selection")]


def summarize_selections(selections: list[SelectionRecord]) -> dict[str, Any]:
    fitness = np.array([selection["fitness"] for selection in selections])
    sizes = np.array([len(selection["selected"]) for selection in selections])
    feature_counts = np.array([len(selection["features"]) for selection in selections])
    return {
        "Mean error": np.mean([selection["error"] for selection in selections]),
        "Mean subset size": sizes.mean(),
        "Mean share of features": (sizes / feature_counts).mean(),
        "Mean fitness": fitness.mean(),
        "Best fitness": fitness.min(),
        "Worst fitness": fitness.max(),
        "SD of fitness": fitness.std(ddof=1) if len(fitness) > 1 else None,
    }
