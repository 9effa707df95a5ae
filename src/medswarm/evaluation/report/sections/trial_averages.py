"""The trials that each tuned model averages."""

from collections.abc import Iterator

from medswarm.evaluation.output.blocks import Block, Paragraph
from medswarm.evaluation.output.result_table import Table
from medswarm.evaluation.results import RunResults

_AVERAGED_QUANTITIES = {"models": "outputs", "heads": "outputs", "weights": "network weights"}


def describe_averages(results: RunResults) -> Iterator[str]:
    """Yield the sentence of the methods section, if any model averages several trials."""
    ensembles = list(results.ensembles.values())
    if not (averages := [entry for entry in ensembles if len(entry["members"]) > 1]):
        return
    sizes = sorted({len(entry["members"]) for entry in averages})
    size_text = f"{sizes[0]} to {sizes[-1]}" if sizes[1:] else str(sizes[0])
    quantities = sorted({_AVERAGED_QUANTITIES[entry["method"]] for entry in averages})
    yield (
        f"In {len(averages)} of {len(ensembles)} training sets, {size_text} trials were chosen by "
        "forward selection on inner validation and fitted again, and their "
        f"{' or '.join(quantities)} were averaged."
    )


def tabulate_averages(results: RunResults) -> Iterator[Block]:
    if not results.ensembles:
        return
    rows = [
        [
            results.get_fold_name(fold),
            ", ".join(f"{m['trial']} ({m['weight']:.0%})" for m in entry["members"]),
            _AVERAGED_QUANTITIES[entry["method"]] if entry["members"][1:] else "nothing",
            entry["fold_count"],
            entry["single_fitness"],
            entry["fitness"],
        ]
        for fold, entry in results.ensembles.items()
    ]
    yield Paragraph("The trials that each model averages", "heading")
    yield Paragraph(
        "The trials were chosen on these inner folds, so the fitness of an average is optimistic."
    )
    header = ["Fold", "Trials (weight)", "Averaged", "Inner folds", "First trial's fitness"]
    yield Table("averaged_trials", [*header, "Fitness"], rows)
