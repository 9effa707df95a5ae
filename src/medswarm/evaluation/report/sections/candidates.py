"""The candidates that a portfolio tried, and those that it retained."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from medswarm.evaluation.output.blocks import Block, Paragraph
from medswarm.evaluation.output.result_table import Table
from medswarm.evaluation.results import RunResults
from medswarm.models.fit_record import CandidateRecord


def tabulate_candidates(results: RunResults) -> Iterator[Block]:
    records = [*results.fold_records.values(), results.statistics.get("final_record", {})]
    fits: dict[tuple[str, str], list[CandidateRecord]] = defaultdict(list)
    for record in records:
        for entry in record.get("candidates", ()):
            fits[entry["name"], entry["source"]].append(entry)
    if not fits:
        return
    titles, rows = results.statistics.get("member_titles", {}), []
    for (name, source), entries in fits.items():
        backbone = ", ".join(dict.fromkeys(entry["backbone"] for entry in entries))
        skill = fmean(entry["skill"] for entry in entries)
        pruned_count = sum(entry["is_pruned"] for entry in entries)
        weights = [entry["weight"] for entry in entries]
        counts = [len(entries), pruned_count, sum(weight > 0 for weight in weights)]
        label = f"{name} ({backbone})" if backbone else ""
        rows.append([titles.get(source, source), label, skill, *counts, fmean(weights)])
    header = ["Source", "Candidate", "Skill", "Tried", "Stopped early", "Kept", "Mean weight"]
    yield Paragraph("The candidates that were tried and kept", "heading")
    yield Paragraph(
        "Each fold, and any final model, chose on its own inner validation data; the counts are of "
        "those models. Skill is the fraction of a constant prediction's loss that a source removed "
        "there. A fine-tuned network was validated on fewer inner folds than the other sources."
    )
    yield Table("candidates", header, rows)
