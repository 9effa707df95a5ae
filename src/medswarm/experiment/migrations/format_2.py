"""The migration from run format 2. It works in memory, and leaves the files unchanged."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medswarm.data.audit.cohort_audit import Audit, audit_cohort
from medswarm.data.cohort import Cohort
from medswarm.data.in_memory import read_cohort
from medswarm.data.schema import DatasetSchema
from medswarm.data.sources.name_patterns import NAME_RULES
from medswarm.diagnostics import Diagnostic, serialize_diagnostics
from medswarm.errors import DamagedFileError, DataChangedError, DataError
from medswarm.experiment.migrations import format_1
from medswarm.storage.state import load_state

_SETTING = r"\b(?:data|folds)\.(?!csv\b)([a-z_]+)\b"
# The first clause after the initial one that contains a setting name, and the text after it.
_ADVICE_PATTERN = re.compile(rf"[.;:] ((?:(?![.;:] ).)*{_SETTING}.*)")
# The codes that the report filters on. Every other sentence gets the code "legacy_message".
_CODES_BY_PREFIX = {
    "No patient id is known": "patient_ids_unknown",
    "Held-out samples with": "held_out_overlap",
}
# The fields of `ReadOptions` that neither format 1 nor format 2 had.
DISABLED_IMAGE_OPTIONS = (
    *("read_segments", "check_sequences"),
    *("measure_in_millimetres", "match_masks_by_index", "orient_dicom", "locate_frames"),
    "separate_stacks",
)
_REMOVED_DATA_KEYS = ("rules", "found_group", "pattern_selects", "patient_level")
_REMOVED_SETTINGS = {"search.rules", *(f"data.{key}" for key in _REMOVED_DATA_KEYS)}


def migrate_recipe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored `settings` as a recipe. Formats 1 and 2 averaged no trials."""
    retained = {name: value for name, value in settings.items() if name not in _REMOVED_SETTINGS}
    return {"search.ensemble_size": 1} | retained


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current settings, by dotted name, for the stored `settings` of any format."""
    return migrate_recipe_settings(settings) | format_1.get_implied_settings(settings)


def build_schema_state(settings: Mapping[str, Any], models: Iterable[Path]) -> dict[str, Any]:
    """Return a run's schema, from its stored `settings` and the first readable of its `models`."""
    state = {key: settings.get(f"data.{key}") for key in ("patient_level", "pattern_selects")}
    state |= dict.fromkeys(("strict_findings", "fill_clinical"), False)
    state |= format_1.READ_OPTIONS if format_1.is_format_1(settings, "data") else {}
    image_options = state.get("image_options") or {}
    state["image_options"] = image_options | dict.fromkeys(DISABLED_IMAGE_OPTIONS, False)
    # data.found_group was "<column>", "<rule> <pattern>" or "<rule> <pattern> in <column>".
    source, group = settings.get("data.found_group") or "", str(settings.get("data.group") or "")
    rule, _, pattern = source.partition(" ")
    if rule in NAME_RULES and "{group}" in pattern:
        pattern, _, column = pattern.partition(" in ")
        state |= {"name_rule": rule, "name_pattern": pattern, "name_column": column or None}
    elif source or not group.lstrip("-").isdecimal():
        state["patient_column"] = source or group or None
    for path in models:
        with suppress(DamagedFileError):
            model = load_state(path)
            state |= {"feature_kinds": model["columns"], "clinical_kinds": model.get("clinical")}
            return state | {"is_inferred": True}
    return state


def hash_strings(texts: Iterable[str]) -> np.ndarray:
    """Return the 64-bit digests that all formats store in seen.safetensors."""
    return np.frombuffer(b"".join(sha256(text.encode()).digest()[:8] for text in texts), np.int64)


def rebuild_cohort(
    schema: DatasetSchema,
    folds: pd.DataFrame,
    has_patients: bool,
    fingerprints: Mapping[str, Any],
    prepare: Callable[[Cohort], Any],
) -> tuple[Cohort, Audit]:
    """Read a run's data again, in place of a manifest, and verify it by its `fingerprints`.

    `prepare` returns a cohort's prepared images, or None for a table.
    """
    cohort = read_cohort(schema)
    if is_format_1 := not schema.build_read_options().square_pixels:
        cohort = format_1.restrict_cohort(cohort, folds, has_patients)
    audit = audit_cohort(cohort, prepare(cohort), merge_patients=False)
    rows = cohort.samples.sort_index(axis=1).itertuples(index=False, name=None)
    pairs = zip(rows, audit.fingerprints, strict=True)
    records = hash_strings("\0".join([*row, digest]) for row, digest in pairs)
    if not np.array_equal(records, expected_records := fingerprints["records"]):
        if schema.is_inferred:  # the digests include `unit`, which only inference gives
            with suppress(DataError):
                base_schema = replace(schema, is_inferred=False)
                return rebuild_cohort(base_schema, folds, has_patients, fingerprints, prepare)
        ids = cohort.samples["id"]
        changed_ids = ids[~np.isin(records, expected_records)]
        raise DataChangedError.from_ids(cohort.path, len(expected_records), ids, changed_ids)
    if is_format_1 and has_patients:
        audit.split_groups = format_1.renumber_groups(audit.split_groups, cohort.samples["patient"])
    return cohort, audit


def migrate_diagnostics(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the sentences of a format 1 or 2 audit summary or metrics.json to diagnostics.

    The report's participant counts do not depend on them: those come from the loaded cohort.
    """
    if "diagnostics" in record:
        return record
    record, diagnostics = dict(record), []
    for entry in [*record.pop("warnings", ()), *record.pop("findings", ())]:
        # metrics.json lists only warnings, as strings; the audit summary has dictionaries.
        text = entry if isinstance(entry, str) else entry["text"]
        is_warning = isinstance(entry, str) or entry["serious"]
        codes = (code for prefix, code in _CODES_BY_PREFIX.items() if text.startswith(prefix))
        message, advice = re.sub(rf" \((?:--)?{_SETTING}\)", "", text), ""
        if match := _ADVICE_PATTERN.search(message):
            message, advice = f"{message[: match.start()]}.", match[1]
        message = re.sub(rf"(?:--)?{_SETTING}", r"the “\1” setting", message)
        code = next(codes, "legacy_message")
        diagnostics.append(Diagnostic(code, message, advice, "warning" if is_warning else "info"))
    return record | {"diagnostics": serialize_diagnostics(diagnostics)}
