"""The run directory: its file layout, its state and its lock."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import yaml
from filelock import FileLock, Timeout

from medswarm.data.splits.folds import Split, parse_folds_frame
from medswarm.diagnostics import Diagnostic, deserialize_diagnostics
from medswarm.errors import ConfigError, DamagedFileError, MedswarmError, RunError, format_list
from medswarm.experiment.config.run_config import Config, flatten
from medswarm.experiment.config.search_space import parse_search_space
from medswarm.experiment.config.setting_values import parse_yaml
from medswarm.experiment.migrations import format_1, format_2
from medswarm.experiment.runs.run_info import RunInfo
from medswarm.metrics.schema import RunMetrics
from medswarm.storage.atomic import PARTIAL_SUFFIX, read_json, write_json, write_text
from medswarm.storage.safe_csv import read_csv
from medswarm.storage.state import load_state

FORMAT = 3
FINAL = "final"
SCORED_STATUSES = ("finished", "partial")
_OUTCOME_COLUMNS = r"^(label|predicted|lower|upper|time|risk|survival_.*)$"
READ_ERRORS = (MedswarmError, OSError, KeyError, TypeError)  # what reading a corrupt run raises
_LOCK_FILE = ".medswarm.lock"
# The files that can exist if a new run is killed before it writes run.json.
_SETUP_FILES = {_LOCK_FILE, "config.yaml", "folds.csv", "audit.csv", "inputs"}

type RunLike = str | Path | Run
type OutputPath = str | Path | None


def hash_folds(frame: pd.DataFrame) -> str:
    """Hash the fold assignment in `frame`, independently of its row order."""
    rows = frame.filter(["id", "fold", "split"]).astype(str).to_numpy().tolist()
    return sha256(json.dumps(sorted(rows)).encode()).hexdigest()


class FoldFiles:
    """The paths of a fold or of the final model. `result` is written last, and marks completion."""

    def __init__(self, path: Path) -> None:
        self.path, self.trials, self.checkpoints = path, path / "trials", path / "checkpoints"
        self.model, self.result = path / "model.safetensors", path / "result.safetensors"


@dataclass
class Run:
    """A run directory, as `train` and `tune` return it. Its paths are relative, so it can be moved.

    `metrics`, `predictions` and `patients` hold the held-out results, `config` the resolved
    settings, and `diagnostics` the notes and warnings.

    Args:
        path: The run directory. `Run.open` also checks that it contains a readable run.

    Example:
        >>> run = Run.open("run")
        >>> run.metrics["pooled"]["auroc"], run.predictions, run.config.recipe
    """

    path: Path

    @classmethod
    def open(cls, path: RunLike) -> Run:
        """Open an existing run. Raise `RunError` if there is none, or its format is too new.

        Args:
            path: The run directory, or a `Run` to read again.

        Example:
            >>> Run.open("run").predictions
        """
        run = cls(path.path if isinstance(path, Run) else Path(path).expanduser())
        if not (run.path / "run.json").is_file():
            raise RunError(f"{run.path} is not a run: it has no run.json.")
        if (version := run.info["format"]) > FORMAT:
            raise RunError(
                f"{run.path} has run format {version}, above {FORMAT}: upgrade medswarm."
            )
        return run

    @cached_property
    def info(self) -> RunInfo:
        """The content of run.json."""
        info = read_json(self.path / "run.json")
        if "audit" in info:
            info["audit"] = format_2.migrate_diagnostics(info["audit"])
        return info

    @property
    def config(self) -> Config:
        """The settings in config.yaml. Raises `RunError` if that file was edited or truncated."""
        path = self.path / "config.yaml"
        settings = format_2.migrate_settings(self._read_raw_settings())
        original = format_2.migrate_settings(self.info.get("settings", settings))
        # A truncated YAML file is often still valid YAML.
        if absent_keys := [name for name in (*original, "cluster.address") if name not in settings]:
            raise DamagedFileError(f"{path} is damaged: it lacks {format_list(absent_keys, 3)}.")
        # `resume` may have been killed between committing a revision and writing config.yaml.
        replaced = self.info.get("replaced_settings", {})
        settings |= {n: original[n] for n, value in replaced.items() if settings.get(n) == value}
        try:
            configs = [Config().with_overrides(values) for values in (settings, original)]
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error
        # `resume` may have been killed between extending the search and writing config.yaml.
        counts = self.info.get("search_lengths", [])
        overrides = {"search.trials": counts[-1]} if configs[0].search.trials in counts else {}
        configs = [
            entry.with_overrides(overrides | {"search.space": parse_search_space(entry)})
            for entry in configs
        ]
        self.check_config_unedited(*configs)
        input_paths = {
            name: (self.path / "inputs" / file_name).absolute()
            for name, file_name in self.info.get("own_data", {}).items()
            if Path(configs[0].get(name)).parts[-2:] == ("inputs", file_name)
        }
        return configs[0].with_overrides(input_paths)

    def _read_raw_settings(self) -> dict[str, Any]:
        path = self.path / "config.yaml"
        if not isinstance(content := parse_yaml(path.read_bytes(), str(path), as_text=False), dict):
            raise DamagedFileError(f"{path} is damaged: it holds no settings.")
        return flatten(content)

    def check_config_unedited(self, config: Config, original: Config) -> None:
        """Raise `RunError` if `config` defines another experiment than `original`."""
        if differences := config.find_differences(original).items():
            values = format_list(f"{name}: {json.dumps(value)}" for name, value in differences)
            raise RunError(
                f"{self.path / 'config.yaml'} was edited after the run began with {values}. "
                "Restore it, or pass a copy of it to 'medswarm train' for a new run."
            )

    @cached_property
    def schema_state(self) -> dict[str, Any]:
        """The fields of the run's `DatasetSchema` that are not settings."""
        if self.info["format"] < 3 and not self.manifest_path.exists():
            model_paths = sorted(self.path.glob("*/model.safetensors"))
            return format_2.build_schema_state(self._read_raw_settings(), model_paths)
        return read_json(self.path / "inputs" / "schema.json")

    @property
    def manifest_path(self) -> Path:
        return self.path / "inputs" / "manifest.json"

    @property
    def fingerprints_path(self) -> Path:
        return self.path / "inputs" / "seen.safetensors"

    @property
    def metrics(self) -> RunMetrics:
        """The content of metrics.json."""
        metrics: Any = format_2.migrate_diagnostics(read_json(self._find_output("metrics.json")))
        return metrics

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics of the audit, the setup and the scores. Their ids are in audit.csv."""
        metrics: Any = self.metrics if (self.path / "metrics.json").exists() else {}
        records = map(deserialize_diagnostics, (self.info["audit"], self.info, metrics))
        return list(dict.fromkeys(chain.from_iterable(records)))

    @property
    def predictions(self) -> pd.DataFrame:
        """The held-out predictions, one row per sample."""
        return self._read_predictions("predictions.csv")

    @property
    def patients(self) -> pd.DataFrame:
        """The held-out predictions, one row per case."""
        return self._read_predictions("patients.csv")

    def _read_predictions(self, file_name: str) -> pd.DataFrame:
        frame, classes = read_csv(self._find_output(file_name)), self.info["classes"]
        names = [f"p_{name}" for name in classes] or frame.filter(regex=_OUTCOME_COLUMNS)
        integer_names = frame.filter(["fold", "event"])
        return frame.astype(dict.fromkeys(names, float) | dict.fromkeys(integer_names, int))

    def _find_output(self, file_name: str) -> Path:
        if not (path := self.path / file_name).exists():
            raise RunError(f"{self.path} is not finished: run 'medswarm resume {self.path}'.")
        return path

    def get_splits(self, ids: Iterable[str]) -> list[Split]:
        """Return the run's splits, as indices into `ids`."""
        return parse_folds_frame(self.folds, list(ids))

    @property
    def splits(self) -> list[Split]:
        """The splits, as indices into the unique ids of folds.csv."""
        return self.get_splits(self.folds["id"].unique())

    @property
    def folds(self) -> pd.DataFrame:
        """The content of folds.csv. Any edit but sorting raises `DamagedFileError`."""
        frame = read_csv(path := self.path / "folds.csv")
        if "folds_digest" in self.info:
            if "fold" in frame:  # drop the repeats that a killed `resume` did not commit
                frame = frame[~(pd.to_numeric(frame["fold"], "coerce") >= self.info["folds"])]
            is_intact = hash_folds(frame) == self.info["folds_digest"]
        else:
            is_intact = format_1.are_folds_intact(frame, self.path / "predictions.csv")
        if not is_intact:
            raise DamagedFileError(
                f"{path} was edited or damaged after the run began: restore it, or start a new "
                "run. For a custom split, add a split column to the data."
            )
        return frame

    def get_weights_path(self, backbone: str) -> Path:
        """Return the path of the run's copy of the pretrained weights of `backbone`."""
        return self.path / "inputs" / f"{backbone}.safetensors"

    def get_fold_files(self, fold: int | str) -> FoldFiles:
        """Return the paths of the fold with this index, or of the final model for `FINAL`."""
        return FoldFiles(self.path / (FINAL if fold == FINAL else f"fold-{fold}"))

    def list_finished_folds(self) -> list[int]:
        return [
            fold for fold in range(self.info["folds"]) if self.get_fold_files(fold).result.exists()
        ]

    def list_outdated_folds(self) -> list[Any]:
        """Return the folds whose models were fitted before the search was last extended."""
        trial_counts, folds = self.info.get("search_lengths", []), []
        for fold in [*range(self.info["folds"]), FINAL] if trial_counts else []:
            with suppress(DamagedFileError, FileNotFoundError):
                record = load_state(self.get_fold_files(fold).result)["record"]
                folds += [fold] * (record.get("trials", trial_counts[0]) < trial_counts[-1])
        return folds

    def list_serving_folds(self) -> list[Any]:
        """Return `[FINAL]` if a non-degenerate final model exists, else the finished folds."""
        path = self.get_fold_files(FINAL).result
        is_usable = path.exists() and not load_state(path)["record"].get("collapsed")
        return [FINAL] if is_usable else self.list_finished_folds()

    def get_status(self) -> str:
        """Return "running", "interrupted", "partial" (by `folds.only`) or "finished"."""
        if self.is_running():
            return "running"
        config, done_folds, count = self.config, set(self.list_finished_folds()), self.info["folds"]
        is_final_missing = (
            config.train.final and count > 1 and not self.get_fold_files(FINAL).result.exists()
        )
        missing_folds = set(config.folds.only or range(count)) - done_folds
        is_scored = (self.path / "metrics.json").exists() and {
            *self.predictions["fold"]
        } == done_folds
        is_outdated = self.info.get("replaced_settings") or self.list_outdated_folds()
        if is_final_missing or missing_folds or not is_scored or is_outdated:
            return "interrupted"
        return "finished" if len(done_folds) == count else "partial"

    def _repr_html_(self) -> str:
        from medswarm.experiment.runs.notebook import render_summary

        try:
            metrics: Any = (
                self.metrics if (status := self.get_status()) in SCORED_STATUSES else None
            )
            return render_summary(self.path, f"{self.config.recipe}, {status}", metrics)
        except READ_ERRORS:
            return render_summary(self.path, "unreadable", None)

    def write_info(self, **entries: Unpack[RunInfo]) -> None:
        """Merge `entries` into run.json."""
        old_info = self.info if (self.path / "run.json").exists() else RunInfo()
        self.info = old_info | entries | RunInfo(format=FORMAT)
        write_json(self.path / "run.json", self.info)

    def write_config(self, config: Config) -> None:
        json_values = json.loads(json.dumps(asdict(config)))
        text = yaml.safe_dump(json_values, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def check_directory_unused(self) -> None:
        """Raise `RunError` if `path` has any content but the files of an interrupted setup."""
        if (self.path / "run.json").exists():
            advice = f"run 'medswarm resume {self.path}', or choose another --out"
            raise RunError(f"{self.path} already holds a run: {advice}.")
        if self.path.is_file():
            raise RunError(f"{self.path} is a file: set --out to a new directory.")
        names = {entry.name for entry in self.path.glob("*") if entry.suffix != PARTIAL_SUFFIX}
        if names and not (_LOCK_FILE in names and names <= _SETUP_FILES):
            raise RunError(f"{self.path} is not empty: set --out to a new directory.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the run's OS lock, which is also released if the process dies."""
        lock = FileLock(lock_path := self.path / _LOCK_FILE, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            acquired_lock = lock.acquire()
        except Timeout as error:
            raise RunError(f"Another process is using this run, and holds {lock_path}.") from error
        except OSError as error:
            raise RunError(f"Cannot write {lock_path}: {error.strerror or error}.") from error
        with acquired_lock:
            yield

    def is_running(self) -> bool:
        try:
            with FileLock(self.path / _LOCK_FILE, blocking=False):
                return False
        except OSError as error:  # any other error means that the run is read-only
            return isinstance(error, Timeout)

    def remove_partial_files(self) -> None:
        for path in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
            path.unlink()
