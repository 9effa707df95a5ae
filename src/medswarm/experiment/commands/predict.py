"""The `predict` command, and `load_model` for repeated predictions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from medswarm.data.in_memory import list_in_memory_settings, materialize_data
from medswarm.diagnostics import serialize_diagnostics
from medswarm.errors import ConfigError, DataError
from medswarm.experiment.commands.predictor import TRAINING_ONLY_KEYS, Predictor, build_schema
from medswarm.experiment.config.run_config import Settings, merge_overrides
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.held_out import to_patient_table
from medswarm.experiment.runs.run import OutputPath, Run, RunLike
from medswarm.progress import collect_diagnostics, emit_diagnostic
from medswarm.storage.safe_csv import write_csv


class LoadedModel:
    """A run's model in memory, as `load_model` returns it.

    Args:
        run: The run.
        overrides: `device` and `data` settings, by dotted name, for every call of `predict`.

    Example:
        >>> medswarm.load_model("run").predict("new_scans")
    """

    def __init__(self, run: Run, overrides: Mapping[str, Any]) -> None:
        self._run, self._config, self._overrides = run, run.config, dict(overrides)
        in_memory_names = list_in_memory_settings(overrides)  # which each `predict` writes anew
        settings = {name: value for name, value in overrides.items() if name not in in_memory_names}
        with collect_diagnostics() as self._diagnostics:
            self._predictor = Predictor.open(run, settings, TRAINING_ONLY_KEYS)

    def predict(
        self,
        path: Any,
        settings: Settings = None,
        *,
        per: Literal["sample", "patient"] = "sample",
        out: OutputPath = None,
        **sections: Any,
    ) -> pd.DataFrame:
        """Return the predictions for new data, as `medswarm.predict` does.

        Args:
            path: The data, in any form that `medswarm.predict` accepts.
            settings: Settings for this call, by dotted name. Another `device` reloads the model.
            per: "sample" for one row per sample, or "patient" for one row per case.
            out: A CSV file to write. An existing file is replaced only if it holds predictions.
            **sections: Settings by section, such as `data={"pattern": "{group}/*.png"}`.

        Example:
            >>> medswarm.load_model("run").predict("new_scans", per="patient")
        """
        if per not in ("sample", "patient"):
            raise ConfigError(f"per must be sample or patient, not '{per}'.")
        if out:
            _check_output_path(Path(out))
        overrides = self._overrides | merge_overrides(settings, sections)
        with collect_diagnostics() as entries, materialize_data(overrides) as resolved:
            predictor = self._get_predictor(resolved)
            with predictor.open_samples(resolved.get("data.path") or path) as samples:
                frame = (_predict_samples if per == "sample" else _predict_cases)(
                    predictor, samples
                )
            for name in filter(overrides.get, ("data.site", "data.classes")):
                emit_diagnostic("unused_setting", f"{name} only applies to labelled data: ignored.")
        if per == "sample" and isinstance(path, pd.DataFrame):
            if len(path) == len(frame) and "volume" not in samples.cohort.samples:
                frame.index = path.index
            elif samples.is_table:  # filtered rows
                frame.index = path.index[samples.ids.astype(int)]
        diagnostics = dict.fromkeys([*samples.cohort.diagnostics, *self._diagnostics, *entries])
        frame.attrs["notes"] = list(map(str, diagnostics))
        # JSON values, because `DataFrame.to_parquet` serialises `attrs`.
        frame.attrs["diagnostics"] = serialize_diagnostics(diagnostics)
        if out:
            write_csv(Path(out), frame)
        return frame

    def _get_predictor(self, overrides: Mapping[str, Any]) -> Predictor:
        if overrides.get("device", "auto") != self._overrides.get("device", "auto"):
            return Predictor.open(self._run, overrides, TRAINING_ONLY_KEYS)
        if overrides.keys() | self._overrides.keys() <= {"device"}:
            return self._predictor
        schema = build_schema(self._config, self._run.schema_state, overrides, TRAINING_ONLY_KEYS)
        return replace(self._predictor, data=schema)


def load_model(run: RunLike, settings: Settings = None, **sections: Any) -> LoadedModel:
    """Load a run's model once, for repeated calls of its `predict` method.

    Args:
        run: A run, or its directory.
        settings: `device`, and `data` settings for every call of `predict`, by dotted name.
        **sections: Settings by section, such as `data={"pattern": "{group}/*.png"}`.

    Example:
        >>> model = medswarm.load_model("run")
        >>> model.predict("new_scans")
    """
    return LoadedModel(Run.open(run), merge_overrides(settings, sections))


def predict(
    run: RunLike,
    path: Any,
    settings: Settings = None,
    *,
    per: Literal["sample", "patient"] = "sample",
    out: OutputPath = None,
    **sections: Any,
) -> pd.DataFrame:
    """Return the predictions of a run's model for new data.

    The columns are `id`, `predicted`, one `p_<class>` per class, and `patient` if it is known.
    With `decision.coverage`, `prediction_set` lists the classes that are not ruled out.
    Regression has `predicted`, `lower` and `upper`; survival analysis has `risk`, one
    `survival_<t>` for each of `data.horizons`, and `risk_group`.
    `out_of_distribution` marks the rows that are unlike the training data, and
    `attrs["diagnostics"]` holds the diagnostics of the call.

    Args:
        run: A run, or its directory.
        path: The path of an image, a directory, a manifest or a table; a DataFrame; or an array.
        settings: `device`, and `data` settings that describe the layout of `path`, by dotted name.
        per: "sample" for one row per sample, or "patient" for one row per case, whose first
            column is `patient`.
        out: A CSV file to write. An existing file is replaced only if it holds predictions.
        **sections: Settings by section, such as `data={"pattern": "{group}/*.png"}`.

    Example:
        >>> predictions = medswarm.predict("run", "new_scans")
        >>> predictions[["id", "predicted"]]
    """
    return load_model(run, settings, **sections).predict(path, per=per, out=out)


def _predict_samples(predictor: Predictor, samples: Samples) -> pd.DataFrame:
    columns = predictor(samples).build_columns(samples, per_case=False)
    if samples.cohort.has_patients:
        columns["patient"] = samples.cohort.samples["patient"].to_numpy()
    flags = predictor.find_outliers(samples).build_columns()
    return pd.DataFrame({"id": samples.ids, **columns, **flags}, copy=False)


def _predict_cases(predictor: Predictor, samples: Samples) -> pd.DataFrame:
    samples.per = samples.per or "patient"  # format 1 has no data.per
    if samples.per == "patient" and not samples.cohort.has_patients:
        message = "The data has no patient ids, so each volume or file is a case."
        emit_diagnostic("cases_without_patients", message, "See data.pattern.")
    rows, ids = samples.get_cases(np.arange(len(samples))).first_rows, samples.case_ids
    patient_ids = np.asarray(samples.cohort.samples.get("patient", ids))
    columns = predictor(samples).build_columns(samples, per_case=True)
    frame = pd.DataFrame({"id": ids[rows], "group": patient_ids[rows], **columns})
    outliers = predictor.find_outliers(samples).aggregate_cases(samples, np.arange(len(samples)))
    return to_patient_table(frame).assign(**outliers.build_columns())


def _check_output_path(path: Path) -> None:
    """Raise `DataError` unless `path` is absent, empty, or a CSV file of predictions."""
    if path.is_dir():
        raise DataError(f"--out {path} is a directory: set it to the path of a CSV file.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not re.match(
                rb"(id|patient),(predicted|risk,survival_[\d.]+),", file.readline(1024)
            ):
                raise DataError(f"{path} exists and holds no predictions: choose another --out.")
