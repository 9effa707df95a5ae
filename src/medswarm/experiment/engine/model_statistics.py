"""Model statistics for the report: event counts, odds and hazard ratios, and coefficients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from medswarm.data.encoding import TableEncoder, find_constant_columns
from medswarm.evaluation.statistics.hazard_ratios import compute_column_hazard_ratios
from medswarm.evaluation.statistics.odds_ratios import (
    ColumnChange,
    compute_odds_ratios,
    is_refit_affordable,
)
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.engine.coefficients import compute_coefficients, find_rare_indicators
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fusion.fused import SOURCE_TITLES
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.run import FINAL, Run
from medswarm.experiment.runs.saved_model import Model
from medswarm.models.heads.blend import MEMBER_DESCRIPTIONS
from medswarm.storage.state import load_state


def summarize_model(
    run: Run, samples: Samples, groups: list[str], config: Config
) -> dict[str, Any]:
    fold = run.list_serving_folds()[0]
    record = load_state(run.get_fold_files(FINAL).result)["record"] if fold == FINAL else {}
    titles = {key: f"{key}: {description}" for key, description in MEMBER_DESCRIPTIONS.items()}
    summary: dict[str, Any] = {"final_record": record, "member_titles": titles | SOURCE_TITLES}
    task, patient_ids = samples.task, pd.Series(groups)
    if task.has_relative_outputs:
        summary |= _summarize_hazards(samples, patient_ids, config.report.smallest_group)
    if build_classifier(config, samples.is_table).uses_backbone or task.has_binary_outputs:
        return summary
    model = Model.load(run.get_fold_files(fold).model, "cpu")
    classifier = model.classifier
    if (count := classifier.candidate_feature_count) is None:
        return summary
    if events := _count_events(samples, patient_ids):
        summary["events"] = events | {"features": count}
    if not (linear_model := classifier.linear_table_model):
        return summary
    encoder, columns, head = linear_model
    rows = np.arange(len(samples)) if fold == FINAL else run.get_splits(samples.ids)[fold].train
    patient_ids, table = patient_ids.iloc[rows], samples.table.iloc[rows]
    min_count = config.report.smallest_group
    reference = _get_reference_class(samples, run.info["positive"]) if task.has_classes else None
    metadata = {"model": fold, "reference": reference, "selected": bool(columns.selected)}
    if reference is not None:
        scaling = columns.std, columns.selected
        changes = [*_iter_contrasts(encoder, table, patient_ids, min_count, *scaling)]
        values, labels = columns.transform(samples, rows).astype(float), samples.labels[rows]
        patients = pd.factorize(patient_ids)[0]
        ratios = compute_odds_ratios(head.weights, changes, values, labels, patients, reference)
        summary["odds_ratios"] = ratios and metadata | {"rows": ratios}
    intercepts, slopes = compute_coefficients(linear_model, model.decision, reference)
    is_rare = slopes.index.isin(find_rare_indicators(encoder, table, patient_ids, min_count))
    counts = samples.table.count()
    summary["coefficients"] = metadata | {
        "decision": model.decision.get_threshold_state(),
        "intercepts": intercepts,
        "slopes": slopes[~is_rare],
        "withheld_count": int(is_rare.sum()),
        "medians": {key: m for key, m in encoder.medians.items() if counts[key] >= min_count},
    }
    return summary


def _count_events(samples: Samples, patient_ids: pd.Series) -> dict[str, Any]:
    """Count the patients of the smallest class, or with an event. A measurement has neither."""
    if samples.task.has_classes:
        counts = patient_ids.groupby(samples.cohort.samples["label"]).nunique()
        return {"class": counts.idxmin(), "events": int(counts.min())}
    event = samples.task.build_label_columns(samples.y_true, samples.classes).get("event")
    return {} if event is None else {"events": patient_ids[event == 1].nunique()}


def _summarize_hazards(samples: Samples, patient_ids: pd.Series, min_count: int) -> dict[str, Any]:
    """Fit a Cox model to the table's rows, or to the clinical columns of the cases.

    `hazard_ratios` is empty if the features are too many for a fit without a penalty.
    """
    table, rows = samples.cohort.table, np.arange(len(samples))
    if table is None:
        table, rows = samples.cohort.clinical, samples.get_cases(rows).first_rows
    if table is None or len(find_constant_columns(table.iloc[rows])) == table.shape[1]:
        return {}
    table, patient_ids = table.iloc[rows], patient_ids.iloc[rows]
    encoder = TableEncoder.fit(table)
    y_true, feature_count = samples.y_true[rows], len(encoder.feature_names)
    if feature_count >= y_true[:, 1].sum() or not is_refit_affordable(len(rows), feature_count):
        return {"hazard_ratios": []}
    if not (changes := [*_iter_contrasts(encoder, table, patient_ids, min_count)]):
        return {}
    values, patients = encoder.transform(table).astype(float), pd.factorize(patient_ids)[0]
    return {"hazard_ratios": compute_column_hazard_ratios(changes, values, y_true, patients)}


def _get_reference_class(samples: Samples, positive: str | None) -> int:
    if positive is None:
        return int(np.bincount(samples.labels).argmax())
    return 1 - samples.classes.index(positive)


def _iter_contrasts(
    encoder: TableEncoder,
    table: pd.DataFrame,
    groups: pd.Series,
    min_count: int,
    std: np.ndarray | float = 1.0,
    selected: list[int] | None = None,
) -> Iterator[ColumnChange]:
    """Yield a unit step per numeric column, and each category against the most frequent one.

    Categories with fewer than `min_count` distinct `groups` are omitted. The model's input is the
    `selected` features of `encoder`, divided by `std`.
    """
    indices = {name: index for index, name in enumerate(encoder.feature_names)}
    inverse_scales = 1 / (np.array(encoder.scales) * std)

    def encode(deltas: dict[str, float]) -> np.ndarray:
        vector = np.zeros(len(indices))
        for feature in deltas.keys() & indices.keys():
            vector[indices[feature]] = deltas[feature] * inverse_scales[indices[feature]]
        return vector if selected is None else vector[selected]

    for name in encoder.columns:
        if name in encoder.medians:
            unit = _select_unit(encoder.scales[indices[name]])
            steps = {f"+{unit:g}": encode({name: unit})}
        else:
            counts = groups.groupby(table[name].to_numpy()).nunique()
            counts = counts[counts.index.isin(encoder.categories[name]) & (counts >= min_count)]
            mode = counts.idxmax() if len(counts) else None
            steps = {
                f"{level} against {mode}": encode({f"{name}={level}": 1, f"{name}={mode}": -1})
                for level in counts.index
                if level != mode
            }
        yield from (
            ColumnChange(name, step, vector) for step, vector in steps.items() if vector.any()
        )


def _select_unit(std: float) -> float:
    """Return 1, or a power of ten near `std` if a unit odds ratio would be 1.000 or huge."""
    return 1.0 if 0.05 <= std < 500 else 10 ** np.floor(np.log10(std))
