"""The typed settings of a run. Each is a YAML key and a flag of the same dotted name."""

import json
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_type_hints

from medswarm.data.settings import DataSettings, FoldSettings
from medswarm.data.settings.pixel_settings import PREPARATION_SETTINGS
from medswarm.declaration import RESUMABLE_SETTINGS, setting
from medswarm.errors import ConfigError, format_suggestion
from medswarm.evaluation.report_settings import ReportSettings
from medswarm.experiment.config.search_settings import SearchSettings
from medswarm.experiment.config.setting_values import convert_value
from medswarm.imaging.augmentation.settings import AugmentSettings
from medswarm.models.heads import HeadSettings
from medswarm.models.segmentation.settings import SegmenterSettings
from medswarm.models.settings import FeatureSettings, ModelSettings, SelectSettings, TrainSettings
from medswarm.tasks.decision_settings import DecisionSettings

if TYPE_CHECKING:
    from medswarm.tasks.base import Task

type Settings = Mapping[str, Any] | None  # by dotted name or in nested sections


@dataclass
class ClusterSettings:
    """Settings of the parallel execution of folds and trials."""

    workers: int = setting(1, "Folds and trials to run at once; 1 runs in process.", ge=1)
    concurrent_fits: Literal["auto"] | int = setting(
        "auto", "Trainings that share one device. For networks, auto follows free GPU memory."
    )
    address: str | None = setting(None, "Address of a Ray cluster to run them on.")

    def __post_init__(self) -> None:
        if self.address == "local":  # Ray would start its own head node for it
            self.address = None
        if (count := self.concurrent_fits) != "auto" and count < 1:
            raise ConfigError(f"cluster.concurrent_fits must be auto or at least 1, not {count}.")


@dataclass
class Config:
    """All settings of a run, by section."""

    recipe: str = ""
    seed: int = setting(0, "Seeds the folds and every random draw.", ge=0, lt=2**32)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N. auto is CUDA where there is one.")
    data: DataSettings = field(default_factory=DataSettings)
    folds: FoldSettings = field(default_factory=FoldSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    segmenter: SegmenterSettings = field(default_factory=SegmenterSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    select: SelectSettings = field(default_factory=SelectSettings)
    model: ModelSettings = field(default_factory=lambda: ModelSettings(pretrained=True))
    head: HeadSettings = field(default_factory=HeadSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    decision: DecisionSettings = field(default_factory=DecisionSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)

    def get(self, name: str) -> Any:
        """Return the value of the setting with the dotted `name`."""
        section, _, key = name.rpartition(".")
        return getattr(getattr(self, section) if section else self, key)

    @property
    def preparation(self) -> dict[str, Any]:
        """The keyword arguments of `prepare_image` that reproduce this config's preprocessing."""
        return {name: getattr(self.data, name) for name in PREPARATION_SETTINGS}

    @property
    def task(self) -> "Task":
        from medswarm.tasks.registry import TASKS  # which loads pandas

        return TASKS[self.data.target].with_horizons(self.data.horizons or ())

    @property
    def uses_masks(self) -> bool:
        return self.data.crop_to_mask or self.data.slices in ("mask", "largest-mask")

    @property
    def may_read_masks(self) -> bool:
        """Whether this config, or a trial of its search, reads ground-truth masks."""
        is_searched = self.search.space.keys() & {"features.region", "data.crop_to_mask"}
        needs_masks = self.uses_masks or self.data.measures or self.features.needs_mask_pixels
        return needs_masks or self.data.estimates_masks or bool(is_searched)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings that define the experiment, as JSON values by dotted name."""
        values = {
            name: self.get(name) for name in SETTINGS if not name.startswith(RESUMABLE_SETTINGS)
        }
        return json.loads(json.dumps(values))

    def find_differences(self, other: "Config") -> dict[str, Any]:
        """Return the values of `other.flat()` that differ from those of this config."""
        values = self.to_flat_dict()
        return {
            name: value for name, value in other.to_flat_dict().items() if value != values[name]
        }

    def with_overrides(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with `settings` applied, by dotted name or in nested sections."""
        changes: dict[str, dict[str, Any]] = {}
        for name, value in flatten(settings).items():
            section, _, key = name.rpartition(".")
            changes.setdefault(section, {})[key] = convert_setting(name, value)
        top_level = changes.pop("", {})
        sections = {name: replace(getattr(self, name), **diff) for name, diff in changes.items()}
        return replace(self, **top_level, **sections)


def _collect_fields(section: Any, prefix: str = "") -> dict[str, tuple[Any, Field[Any]]]:
    """Return the type and the field of each setting in the dataclass `section`, by dotted name."""
    result, hints = dict[str, tuple[Any, Field[Any]]](), get_type_hints(section)
    for entry in fields(section):
        if is_dataclass(hint := hints[entry.name]):
            result |= _collect_fields(hint, f"{entry.name}.")
        else:
            result[prefix + entry.name] = (hint, entry)
    return result


SETTINGS = _collect_fields(Config)
SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}


def list_section_settings(section: str) -> set[str]:
    return {name for name in SETTINGS if name.startswith(f"{section}.")}


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested sections to dotted names."""
    flat_settings: dict[str, Any] = {}
    for name, value in settings.items():
        if name in SECTIONS and isinstance(value, Mapping | None):
            flat_settings |= {f"{name}.{key}": item for key, item in (value or {}).items()}
        else:
            flat_settings[str(name)] = value
    return flat_settings


def merge_overrides(settings: Settings, sections: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a command's `settings` mapping and its keyword `sections`, by dotted name."""
    return flatten(settings or {}) | flatten(sections)


def check_setting(name: str) -> None:
    """Raise `ConfigError`, with a suggestion, if `name` is not a setting."""
    if name not in SETTINGS:
        matches = [other for other in SETTINGS if other.endswith("." + name.rpartition(".")[2])]
        hint = (
            f" Did you mean '{matches[0]}'?"
            if len(matches) == 1
            else format_suggestion(name, SETTINGS)
        )
        raise ConfigError(f"There is no setting '{name}'.{hint}")


def convert_setting(name: str, value: Any) -> Any:
    """Convert a flag's text, a YAML value or a Python value to the type of the setting `name`."""
    check_setting(name)
    return convert_value(name, *SETTINGS[name], value)
