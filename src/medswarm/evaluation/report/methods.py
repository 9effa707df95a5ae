"""The methods paragraph of a report, including the stages' sentences. It contains no path."""

from collections.abc import Iterator
from typing import Any

from medswarm.evaluation.formatting import (
    format_count,
    format_metric_name,
    get_case_noun,
    get_group_noun,
    quote_names,
)
from medswarm.evaluation.report.presentation.registry import get_presentation
from medswarm.evaluation.report.references import cite
from medswarm.evaluation.report.sections.trial_averages import describe_averages
from medswarm.evaluation.results import RunResults
from medswarm.metrics.bootstrap import RESAMPLE_COUNT

Config = dict[str, Any]

_SOFTWARE_REFERENCES = {"torch": "pytorch", "scikit-learn": "scikit_learn"}


def describe_methods(results: RunResults) -> list[str]:
    """Return the sentences of the methods paragraph."""
    config = results.config
    return [
        *_describe_cohort(results),
        *_describe_design(results),
        *(_describe_images(config) if results.kind == "images" else []),
        *describe_missing_values(results),
        *results.model_sentences,
        *filter(None, [results.task.description]),
        *(_describe_search(config["search"]) if results.is_tuned else []),
        *describe_averages(results),
        *get_presentation(results.task).describe_decision(results),
        *_describe_statistics(results),
        *_describe_devices(results),
        *_describe_software(results),
    ]


def _describe_cohort(results: RunResults) -> Iterator[str]:
    if not (audit := results.audit):
        return
    size = format_count(audit["samples"], "image" if results.kind == "images" else "record")
    if audit["patients"]:
        size += f" from {format_count(audit['patients'], 'patient')}"
    if sites := audit.get("sites"):
        size += f" at {format_count(len(sites), 'site')}"
    yield f"The cohort held {size}, {get_presentation(results.task).describe_labels(results)}."


def _describe_design(results: RunResults) -> Iterator[str]:
    folds = results.config["folds"]
    count = results.total_folds // folds["repeats"]
    design = {
        "cross-validation": f"stratified {count}-fold cross-validation",
        "site": "holding out one site at a time",
        "hold-out": f"holding out {100 * (folds['test_fraction'] or 0):.0f}% of the data",
        "fixed": "the test rows of the split that came with the data",
        "external": "an external cohort",
    }[results.split]
    if folds["repeats"] > 1 and results.total_folds > 1:
        design += f", repeated {folds['repeats']} times"
    yield f"The model was evaluated by {design} (seed {results.config['seed']})."
    if (finished_count := len(results.metrics["per_fold"])) < results.total_folds:
        yield f"The results cover {finished_count} of the {results.total_folds} folds."
    if results.metrics.get("independent"):
        yield "Each sample was taken to come from a patient of its own."
    elif not results.metrics["patients_known"]:
        yield "No patient id was known, so the split could not keep patients apart."
    elif results.split != "external":
        yield "No patient gave samples to both training and evaluation."
    if results.split == "external":
        yield "Predictions came from the saved model, which was not updated."
    else:
        yield "Each prediction came from the saved model whose training had excluded that sample."


def describe_missing_values(results: RunResults) -> Iterator[str]:
    if results.config["data"]["allow_missing_sequences"]:
        yield "A missing sequence was replaced by a black image."
    if not (counts := results.statistics.get("missing_values")):
        return
    numeric_count, category_count = counts["numeric"], counts["categorical"]
    total = format_count(counts["total"], "value")
    yield f"The model's columns held {total}, with {numeric_count + category_count:,} missing."
    if not numeric_count + category_count:
        yield "No value was imputed."
    if numeric_count:
        yield f"The training median was imputed for {format_count(numeric_count, 'numeric value')}."
    if category_count:
        yield (
            "A separate category stood for "
            f"{format_count(category_count, 'missing categorical value')}; "
            "where the training rows had no such category, the training mean was imputed."
        )


def _describe_images(config: Config) -> Iterator[str]:
    data, features = config["data"], config["features"]
    uses = {
        "chose the slices": "mask" in str(data["slices"]),
        "set the crops": data["crop_to_mask"],
        "gave the region of the features": features["region"].startswith("mask"),
    }
    uses_text = " and ".join(usage for usage, applies in uses.items() if applies)
    if uses_text and data["mask_source"] != "ground_truth":
        yield f"Estimated lesion masks {uses_text}; where one was empty, the whole image was used."
    elif uses_text:
        text = f"True lesion masks {uses_text}, for held-out patients too"
        yield f"{text}, so the scores assume that such masks exist."
    if data["register"] and data["sequences"]:
        yield "Sequences were registered rigidly to the first, by Mattes mutual information."
    verbs = {"pad": "padded", "trim": "cut to their content and stretched"}
    verb = verbs.get(data["resize"], "stretched")
    text = f"Images were {verb} to a square and resized to {data['size']} pixels"
    if data["clahe"]:
        text += f", equalised by CLAHE (8×8 tiles, clip limit {data['clahe']:g})"
    yield cite(f"{text}.", "clahe") if data["clahe"] else f"{text}."


def _describe_search(search: Config) -> Iterator[str]:
    from medswarm.optimizers.registry import get_method_references  # imports torch

    objective = format_metric_name(search["objective"])
    if search["latency_weight"] or search["parameter_weight"]:
        objective += (
            f" with penalties of {search['latency_weight']:g} per millisecond of latency and "
            f"{search['parameter_weight']:g} per million parameters"
        )
    surrogate, references = ", as published,", get_method_references(search["method"])
    if search["guide"] == "gp":
        surrogate, references = ", guided by a Gaussian process,", (*references, "gaussian_process")
    text = (
        f"Starting from these settings, {search['method'].upper()}{surrogate} tuned "
        f"{', '.join(search['space'])} inside each training set, in up to "
        f"{format_count(search['trials'], 'trial')}, judged by inner validation {objective}."
    )
    yield cite(text, *references)


def _describe_statistics(results: RunResults) -> Iterator[str]:
    unit, presentation = f"{get_group_noun(results.case_metrics)}s", get_presentation(results.task)
    if "unit" in results.case_metrics:
        yield f"Each {get_case_noun(results.case_metrics)} got one answer, from all its samples."
    text = (
        f"Scores pool all held-out predictions. Their 95% intervals rest on {RESAMPLE_COUNT:,} "
        f"bootstrap resamples of {unit}: {presentation.interval_method}."
    )
    yield cite(text, "bootstrap", "wilson_interval")
    if results.disagreement:
        yield cite(
            "Because the folds share training data, the bootstrap variance was multiplied by at "
            f"most {1 + results.disagreement:.2f}, a factor that grows with the disagreement of "
            f"the folds' models and falls with {presentation.discrimination_title}.",
            "cross_validation_variance",
        )
    yield from presentation.describe_analyses(results)
    if subgroups := results.statistics.get("subgroups"):
        size = f"at least {results.smallest_group} {unit}"
        yield f"Scores were broken down by {quote_names(subgroups)}, for groups of {size}."


def _describe_software(results: RunResults) -> Iterator[str]:
    names = [name for name in ("medswarm", "torch", "scikit-learn") if name in results.versions]
    if packages := [f"{name} {results.versions[name].partition('+')[0]}" for name in names]:
        references = (_SOFTWARE_REFERENCES[name] for name in names if name != "medswarm")
        yield cite(f"The software was {', '.join(packages)}.", *references)


def _describe_devices(results: RunResults) -> Iterator[str]:
    records = results.fold_records.values()
    if devices := sorted({record["device"] for record in records if "device" in record}):
        yield f"Training ran on: {', '.join(devices)}."
    if sizes := [record["initial_size"] for record in records if "initial_size" in record]:
        yield f"Images grew from {min(sizes)} px to full size in training (progressive resizing)."
    if (count := max((record.get("pieces", 1) for record in records), default=1)) > 1:
        yield f"For lack of memory, gradients were summed over up to {count} parts of a batch."
