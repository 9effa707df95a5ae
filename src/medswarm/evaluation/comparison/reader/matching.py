"""Pairs the rows of a table of scores with a run's held-out patients, cases or samples."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from medswarm.data.cohort import get_file_ids
from medswarm.data.labels.image_rows import make_path_key
from medswarm.data.tables.cells import make_name_key, make_text_key
from medswarm.data.tables.id_normalization import normalize_id
from medswarm.diagnostics import Diagnostic, Severity
from medswarm.errors import DataError, format_list
from medswarm.evaluation.formatting import format_count
from medswarm.evaluation.results import RunResults

_PATIENT_COLUMN = re.compile(r"patient|subject|participant|mrn|^group$")
_SAMPLE_COLUMN = re.compile(r"image|file|path$|sample|^row$")
_ID_COLUMN = re.compile(f"{_PATIENT_COLUMN.pattern}|{_SAMPLE_COLUMN.pattern}|case|record|name|id$")
_PREFIXED_NUMBER = re.compile(r"[^\W\d]*(\d+)")
_MAX_PATH_DEPTH = 4
# A preferred pairing is used if it matches this fraction of the rows that the best one matches.
_MIN_MATCH_FRACTION = 0.9
_LABEL_COLUMNS = ["label", "time", "event"]


@dataclass
class Pairing:
    rows: pd.DataFrame  # the held-out predictions that have a score, which is in `reader_score`
    noun: str  # what an id of the table names
    diagnostics: list[Diagnostic]


@dataclass
class _Candidate:
    """One way to join a column of the table to an id column of the predictions."""

    column: str
    noun: str
    rows: pd.DataFrame
    ids: pd.Series  # of `rows`
    run_keys: pd.Series  # of `rows`
    table_keys: pd.Series

    @cached_property
    def is_matched(self) -> pd.Series:
        # For Arrow strings, `isin` converts each of its values in Python.
        return self.table_keys.astype(object).isin(self.run_keys.astype(object))

    def matches_all_rows(self) -> bool:
        return bool(self.is_matched.all())

    def agrees_with_column_name(self) -> bool:
        pattern = _PATIENT_COLUMN if self.noun == "patient" else _SAMPLE_COLUMN
        return pattern.search(make_name_key(self.column)) is not None

    def find_conflicts(self, scores: pd.Series) -> pd.Series:
        """Return a mask of the matched table rows whose id has more than one distinct score."""
        return self.is_matched & (scores.groupby(self.table_keys).transform("nunique") > 1)


def pair_scores(run: RunResults, table: pd.DataFrame, scores: pd.Series, source: str) -> Pairing:
    """Join `scores`, which has the index of `table`, by the column of `table` that holds ids."""
    candidates = _find_candidates(run, table, source)
    match = next((item for item in candidates if not item.find_conflicts(scores).any()), None)
    if match is None:
        column, is_conflict = candidates[0].column, candidates[0].find_conflicts(scores)
        raise DataError(
            f"{source} gives {format_list(table[column][is_conflict].unique())} in column "
            f"'{column}' more than one score: keep one row per {candidates[0].noun}, or name each "
            "row's reader in a column 'reader'."
        )
    labels = match.rows.filter(_LABEL_COLUMNS).groupby(match.ids).nunique().max(axis=1)
    if (labels > 1).any():
        raise DataError(
            f"Column '{match.column}' of {source} names patients, but "
            f"{format_list(labels.index[labels > 1])} has cases with different labels: give a "
            "score per id of predictions.csv."
        )
    is_scored = match.is_matched & scores.notna()
    run_scores = match.run_keys.map(scores[is_scored].groupby(match.table_keys).first())
    table_ids, noun = table[match.column], match.noun
    omissions: list[tuple[str, str, str, pd.Series, Severity]] = [
        (
            "scores_missing",
            f"held-out {noun}",
            "Excluded {} without a score.",
            match.ids[run_scores.isna()].drop_duplicates(),
            "warning",
        ),
        (
            "scores_unmatched",
            "row",
            f"Ignored {{}} of the table without a held-out {noun}.",
            table_ids[~match.is_matched],
            "info",
        ),
        (
            "duplicate_scores",
            "repeated row",
            "Ignored {} of the table.",
            table_ids[is_scored][match.table_keys[is_scored].duplicated()],
            "info",
        ),
    ]
    diagnostics = [
        Diagnostic(
            code,
            template.format(format_count(len(ids), unit)),
            f"Ids: {format_list(ids)}.",
            severity,
            {"excluded": len(ids)},
            ids.tolist(),
        )
        for code, unit, template, ids, severity in omissions
        if len(ids)
    ]
    rows = match.rows.assign(reader_score=run_scores.astype(float))[run_scores.notna()]
    return Pairing(rows.reset_index(drop=True), noun, diagnostics)


def _find_candidates(run: RunResults, table: pd.DataFrame, source: str) -> list[_Candidate]:
    """Return the joins that match nearly the most rows, the preferred one first.

    If a column is named like an id, the others are ignored: a row counter matches numbers too.
    """
    group_key = make_name_key(run.config["data"]["group"] or "id")
    columns = [name for name in table.columns if not name.startswith("Unnamed")]
    id_columns = [
        name
        for name in columns
        if make_name_key(name) == group_key or _ID_COLUMN.search(make_name_key(name))
    ]
    candidates = [*_iterate_candidates(run, table[id_columns or columns or table.columns])]
    counts = np.array([candidate.is_matched.sum() for candidate in candidates])
    if counts.any():
        indices = np.flatnonzero(counts >= _MIN_MATCH_FRACTION * counts.max())
        return _resolve_ambiguity([candidates[index] for index in indices], source)
    examples = dict.fromkeys([*run.cases["group"][:2], *run.predictions["id"][:2]])
    raise DataError(
        f"No column of {source} names the held-out patients or samples of {run.name}, such as "
        f"{format_list(examples)}. Put those ids in a column 'patient' or 'image'."
    )


def _resolve_ambiguity(candidates: list[_Candidate], source: str) -> list[_Candidate]:
    """Return candidates that agree on each row's patient. Numbered ids can match several ways."""
    for is_preferred in (_Candidate.agrees_with_column_name, _Candidate.matches_all_rows):
        if not _are_consistent(candidates):
            candidates = [item for item in candidates if is_preferred(item)] or candidates
    if not _are_consistent(candidates):
        meanings = (f"'{item.column}' as the {item.noun}" for item in candidates)
        raise DataError(
            f"The ids of {source} name different patients if read with {format_list(meanings)}: "
            "keep one id column, and call it 'patient', 'image' or 'row'."
        )
    return candidates


def _are_consistent(candidates: list[_Candidate]) -> bool:
    patients = [
        item.table_keys.map(item.rows["group"].groupby(item.run_keys).first())
        for item in candidates
    ]
    stacked_patients = pd.concat([column.reset_index(drop=True) for column in patients])
    return bool((stacked_patients.groupby(level=0).nunique() <= 1).all())


def _iterate_candidates(run: RunResults, table: pd.DataFrame) -> Iterator[_Candidate]:
    """Yield the best join of each column to the patients, cases, volumes and samples."""
    sample_noun = "image" if run.kind == "images" else "row"
    levels = [("patient", run.cases, "group")] if run.metrics["patients_known"] else []
    if len(run.cases) < len(run.predictions):
        levels.append(("case", run.cases, "id"))
    if (volume_cases := _add_volume_ids(run)) is not None:
        levels.append(("volume", volume_cases, "volume"))
    levels.append((sample_noun, run.predictions, "id"))
    # Where patients have several cases, a table that names the cases is the more specific one.
    if run.cases["id"].nunique() > run.cases["group"].nunique() and run.kind == "images":
        levels.sort(key=lambda level: level[2] == "group")
    for noun, rows, id_column in levels:
        ids = rows[id_column].astype(str)
        key_functions = [
            (make_key, keys)
            for make_key in _list_key_functions(has_paths=noun != "patient")
            if (keys := _map_unique(ids, make_key)).nunique() == ids.nunique()
        ]
        for column in table.columns:
            cells = table[column]
            joins = [
                _Candidate(column, noun, rows, ids, keys, _map_unique(cells, make_key))
                for make_key, keys in key_functions
                if make_key is not _remove_prefix or _are_numbers(ids) or _are_numbers(cells)
            ]
            yield max(joins, key=lambda join: join.is_matched.sum())


def _add_volume_ids(run: RunResults) -> pd.DataFrame | None:
    """Return `run.cases` with a column `volume`, if each patient is one case and one volume."""
    ids, groups = run.predictions["id"].astype(str), run.predictions["group"]
    file_ids = get_file_ids(ids)
    counts = {file_ids.nunique(), groups.nunique(), run.cases["id"].nunique()}
    counts.add(len(set(zip(file_ids, groups, strict=True))))
    if run.kind != "images" or file_ids.equals(ids) or len(counts) > 1:
        return None
    return run.cases.assign(volume=run.cases["group"].map(file_ids.groupby(groups).first()))


def _list_key_functions(has_paths: bool) -> list[Callable[[str], str]]:
    """Return the functions that make ids comparable, the strictest one first."""
    depths = range(_MAX_PATH_DEPTH if has_paths else 0, 0, -1)
    path_keys = [
        partial(make_path_key, depth=depth, make_key=make_key)
        for make_key in (make_text_key, normalize_id)
        for depth in depths
    ]
    return [str, make_text_key, normalize_id, *path_keys, _remove_prefix]


def _map_unique(ids: pd.Series, make_key: Callable[[str], str]) -> pd.Series:
    return ids.map({text: make_key(text) for text in ids.unique()})


def _are_numbers(ids: pd.Series) -> bool:
    return all(normalize_id(text).isdigit() for text in ids.unique() if text)


def _remove_prefix(text: str) -> str:
    """Return a key under which `case007` equals `7`."""
    key = normalize_id(text)
    return match[1] if (match := _PREFIXED_NUMBER.fullmatch(key)) else key
