"""The registry of heads, `HEADS`, and the `head` settings that are derived from it."""

from dataclasses import fields, make_dataclass
from typing import TYPE_CHECKING, Any, Literal, get_type_hints

from medswarm.declaration import setting
from medswarm.errors import ConfigError
from medswarm.models.heads import blend, kernel_heads, plain, pooled, swarm_trained, tree_based
from medswarm.models.heads.head import Head, MatrixHead, TrainingRows
from medswarm.models.heads.outcome import OUTCOME_HEADS
from medswarm.models.heads.portfolio import PortfolioHead

if TYPE_CHECKING:
    from medswarm.tasks.base import Task

__all__ = ["HEADS", "Head", "HeadSettings", "MatrixHead", "TrainingRows", "create_head"]

HEADS: dict[str, type[Head]] = {
    "network": plain.Backbone,
    "mlp": swarm_trained.Mlp,
    "eelm": swarm_trained.Eelm,
    "svc": kernel_heads.SvcHead,
    "adaboost": tree_based.AdaBoost,
    "gpc": kernel_heads.GaussianProcessHead,
    "tree": tree_based.Tree,
    "forest": tree_based.Forest,
    "knn": plain.NearestNeighbours,
    "linear": plain.Logistic,
    "logistic": plain.Logistic,
    "boosting": tree_based.Boosting,
    "auto": blend.Blend,
    "pooled": pooled.PooledHead,
    "portfolio": PortfolioHead,
}


def _merge_setting_fields() -> list[tuple[str, Any, Any]]:
    """Return a field for each setting of any head. If the heads' defaults differ, it is None."""
    declarations: dict[str, dict[str, Any]] = {}
    for name, head in HEADS.items():
        for field in fields(head):
            declarations.setdefault(field.name, {})[name] = field
    merged_fields = []
    for key, head_fields in declarations.items():
        first_head, field = next(iter(head_fields.items()))
        defaults = {name: getattr(HEADS[name](), key) for name in head_fields}
        is_shared = all(value == defaults[first_head] for value in defaults.values())
        names = ", ".join(name if is_shared else f"{name} ({defaults[name]})" for name in defaults)
        metadata = dict(field.metadata)
        description = f"{metadata.pop('description', '')} For {names}.".lstrip()
        declaration = setting(defaults[first_head] if is_shared else None, description, **metadata)
        merged_fields.append((key, get_type_hints(HEADS[first_head])[key] | None, declaration))
    return merged_fields


_NAME_FIELD = setting("network", "The classifier; network is the backbone itself.")
_FIELDS = [("name", Literal[*HEADS], _NAME_FIELD), *_merge_setting_fields()]
HeadSettings: Any = make_dataclass("HeadSettings", _FIELDS, module=__name__)


def list_supported_heads(task: "Task") -> dict[str, type[Head]]:
    """Return the head classes that can fit `task`, by name."""
    if task.has_classes:
        return HEADS
    return {
        name: head
        for name, head in OUTCOME_HEADS.items()
        if not (head.needs_observed_targets and task.has_relative_outputs)
    } | {name: head for name, head in HEADS.items() if not issubclass(head, MatrixHead)}


def create_head(settings: Any, task: "Task | None" = None) -> Head:
    """Create the head `settings.name` for `task`, which is classification by default.

    A setting that is None takes the head's default.
    """
    head_types = list_supported_heads(task) if task else HEADS
    if task and settings.name not in head_types:
        names = [name for name, head in head_types.items() if issubclass(head, MatrixHead)]
        raise ConfigError(
            f"head.name {settings.name} does not support {task.name}. Choose from "
            f"{', '.join(names)}; or, for images, network or pooled."
        )
    head_type, arguments = head_types[settings.name], vars(settings) | {"task": task}
    values = {field.name: arguments[field.name] for field in fields(head_type)}
    return head_type(**{name: value for name, value in values.items() if value is not None})
