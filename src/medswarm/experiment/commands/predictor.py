"""A run's serving models, with the schema by which they read data."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from medswarm.data.audit.cohort_audit import Audit
from medswarm.data.cache.array_cache import evict_cache
from medswarm.data.cohort import Cohort
from medswarm.data.in_memory import materialize_data, read_cohort, reshape_input
from medswarm.data.schema import DatasetSchema
from medswarm.data.settings.pixel_settings import PREPARATION_SETTINGS
from medswarm.data.sources.plain_rows import load_plain_rows
from medswarm.data.tables.cells import make_name_key
from medswarm.errors import ConfigError, DataError, RunError
from medswarm.experiment.commands.out_of_distribution import Outliers, check_blank_images
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.average import check_member_samples
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.held_out import Predictions
from medswarm.experiment.runs.manifest import restore_samples
from medswarm.experiment.runs.run import FINAL, Run
from medswarm.experiment.runs.saved_model import Model
from medswarm.progress import emit_diagnostic, emit_diagnostics
from medswarm.tasks.decision import Decision, average_decisions

_FIXED_DATA_KEYS = (
    *PREPARATION_SETTINGS,
    *("mask_source", "spacing_power", "positive", "clinical", "findings", "ordered", "task"),
)
# data.group may be an index into the training file; the schema has that column's name.
TRAINING_ONLY_KEYS = ("label", "site", "labels", "classes", "group")
# For so few images, searching, writing and evicting the cache takes longer than decoding them.
_MAX_UNCACHED_IMAGE_COUNT = 32


@dataclass
class Predictor:
    """A run's final model or, where it has none, the average of its fold models."""

    models: list[Model]
    data: DatasetSchema
    had_patient_ids: bool  # in training

    @classmethod
    def open(cls, run: Run, overrides: Mapping[str, Any], unset_keys: Collection[str] = ()) -> Self:
        """Load the models of `run`. `overrides` may set the device and the new data's layout.

        `unset_keys` names the run's `data` settings that do not apply to the new data.
        """
        config = run.config
        schema = build_schema(config, run.schema_state, overrides, unset_keys)
        device = config.with_overrides({"device": overrides.get("device", "auto")}).device
        if not (folds := run.list_serving_folds()):
            raise RunError(f"{run.path} has no model yet: run 'medswarm resume {run.path}'.")
        if folds != [FINAL] and run.info["folds"] > 1:
            message = f"The run has no usable final model, so it uses the mean of folds {folds}."
            emit_diagnostic("fold_ensemble_used", message)
        models = [Model.load(run.get_fold_files(fold).model, device) for fold in folds]
        return cls(models, schema, run.info["patients_known"])

    @contextmanager
    def open_input(self, data: Any) -> Iterator[Self]:
        """Yield a copy that reads `data`, a path or in-memory data."""
        with materialize_data({"data.path": reshape_input(data, self.models[0].columns)}) as paths:
            yield replace(self, data=replace(self.data, path=str(paths["data.path"])))

    @contextmanager
    def open_samples(self, data: Any) -> Iterator[Samples]:
        """Yield the unlabelled samples of `data`, a path or in-memory data."""
        data = reshape_input(data, self.models[0].columns)
        if cohort := load_plain_rows(data, self.data):
            yield self._build_samples(cohort)
        else:
            with self.open_input(data) as predictor:
                samples = predictor.load_samples(labelled=False)
                yield replace(samples, use_cache=len(samples) > _MAX_UNCACHED_IMAGE_COUNT)

    def restore_samples(self, run: Run) -> tuple[Samples, Audit]:
        """Return the run's training samples, as the models read them, and their audit."""
        config = run.config
        data = {name: getattr(self.data, name) for name in vars(config.data)}
        samples, audit = restore_samples(run, config.with_overrides({"data": data}))
        samples.channels = self.models[0].channels
        return samples, audit

    def load_samples(self, *, labelled: bool) -> Samples:
        """Load the samples at `data.path` with the run's schema."""
        return self._build_samples(read_cohort(self.data, labelled=labelled))

    def _build_samples(self, cohort: Cohort) -> Samples:
        model = self.models[0]
        if (cohort.table is None) != (model.columns is None):
            expected = "images" if model.columns is None else "a table"
            raise DataError(f"{self.data.path} cannot be used: this run was trained on {expected}.")
        if "case" in cohort.samples and self.had_patient_ids and not cohort.has_patients:
            del cohort.samples["case"]  # values such as "left" are unique only within a patient
            message = "The data has no patient ids, so each volume or row is a case."
            advice = f"Column {self.data.case} has no effect without data.group."
            cohort.add_diagnostic("cases_without_patients", message, advice)
        emit_diagnostics(cohort.diagnostics)
        task = model.config.task.with_horizons(self.horizons)
        return Samples(cohort, model.classes, model.channels, self.data.per, task)

    def __call__(self, samples: Samples) -> Predictions:
        """Average the models' outputs for `samples`, and apply their averaged decision rule."""
        check_member_samples(samples, [model.classifier for model in self.models])
        if not samples.is_table:
            check_blank_images(self.models, samples, self.data.unchecked)
        predictions = [model.predict(samples, np.arange(len(samples))) for model in self.models]
        outputs = np.mean([entry.outputs for entry in predictions], 0)
        case_outputs = np.mean([entry.case_outputs for entry in predictions], 0)
        if samples.use_cache and not samples.is_table:
            evict_cache()
        return Predictions.from_calibrated(outputs, case_outputs, self.decision)

    def find_outliers(self, samples: Samples) -> Outliers:
        """Mark the `samples` that are out of distribution, and warn of them."""
        outliers = Outliers.detect(self.models, samples, np.arange(len(samples)))
        emit_diagnostics(outliers.diagnose(samples.ids))
        return outliers

    @property
    def decision(self) -> Decision:
        decision = average_decisions([model.decision for model in self.models])
        return decision.with_horizons(self.horizons)

    @property
    def horizons(self) -> list[float]:
        return self.data.horizons or self.models[0].config.data.horizons or []


def build_schema(
    run_config: Config,
    schema_state: Mapping[str, Any],
    overrides: Mapping[str, Any],
    unset_keys: Collection[str],
) -> DatasetSchema:
    """Return a run's schema without the `data` settings in `unset_keys`, and with `overrides`."""
    for name in overrides:
        section, _, key = name.partition(".")
        if name != "device" and (section != "data" or key in _FIXED_DATA_KEYS):
            Config().with_overrides({name: overrides[name]})  # reports a misspelled name first
            raise ConfigError(f"{name} is fixed by the trained model.")
    old_config = run_config.with_overrides(dict.fromkeys(f"data.{key}" for key in unset_keys))
    config = old_config.with_overrides({"device": "auto", **overrides})
    if config.data.target != run_config.data.target:
        raise ConfigError("data.time and data.event apply only to a run of survival analysis.")
    schema = DatasetSchema.from_settings(config.data, **schema_state)
    schema.missing = _merge_missing_values(old_config.data.missing, schema.missing)
    if unset_keys:
        keys = ("image_column", "image_root", "filter")
        schema.inherited_keys = frozenset(k for k in keys if f"data.{k}" not in overrides)
    if "data.pattern" in overrides:
        schema.pattern_selects = schema.match_pattern_words = True
    if overrides.get("data.independent") and schema.independent:
        schema.group = schema.group_pattern = schema.patient_level = None
    elif overrides.keys() & {"data.group", "data.group_pattern"}:
        schema.independent = False
    if "data.group_pattern" in overrides:
        schema.patient_level = schema.name_rule = None
    return schema


def _merge_missing_values(old_map: dict[str, Any], extras: dict[str, Any]) -> dict[str, list[str]]:
    """Return the union, by column, of the training data's missing-value markers and `extras`."""
    tokens, names = dict(old_map), {make_name_key(name): name for name in old_map}
    for name, values in extras.items():
        column = names.get(make_name_key(name), name)
        tokens[column] = list(dict.fromkeys([*tokens.get(column, []), *values]))
    return tokens


@contextmanager
def open_predictor(run: Run, data: Any, overrides: Mapping[str, Any]) -> Iterator[Predictor]:
    """Yield the predictor of `run`, configured to read `data` from a path or from memory."""
    with (
        materialize_data(overrides) as settings,
        Predictor.open(run, settings, TRAINING_ONLY_KEYS).open_input(
            settings.get("data.path") or data
        ) as predictor,
    ):
        yield predictor
