"""Parses the value of a setting. A string is converted only if the setting's type requires it."""

import re
import unicodedata
from dataclasses import Field
from functools import cache
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from medswarm.errors import ConfigError


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.MarkedYAMLError(None, None, f"'{key}' is set twice", node.start_mark)
        return super().construct_mapping(node, deep)


class _TextLoader(_UniqueKeyLoader):
    """Resolves only null, so that YES and 007 are not converted to True and 7."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def parse_yaml(content: str | bytes, source: str, as_text: bool = True) -> Any:
    """Parse `content`, with scalars as strings if `as_text`. Error messages name `source`."""
    try:
        return yaml.load(content, _TextLoader if as_text else _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = _describe_whitespace(getattr(error.problem_mark, "buffer", None) or "")
        raise ConfigError(f"{source} is not valid YAML{line}: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not YAML text: save it as UTF-8.") from error


def _describe_whitespace(text: str) -> str:
    """Name the first character in `text` that looks like a space but is not one in YAML."""
    for number, line in enumerate(text.splitlines(), start=1):
        if match := re.search(r"[^\S ]", line):
            name = unicodedata.name(match[0], "tab").lower()
            return f" Line {number} has a {name}: replace it with spaces."
    return ""


def get_union_members(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or `(hint,)` for any other type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def convert_value(name: str, hint: Any, field: Field[Any], value: Any) -> Any:
    """Convert `value` to the first member of `hint` that accepts it within the field's limits."""
    from pydantic import ValidationError

    members = get_union_members(hint)
    containers = {get_origin(member) for member in members} & {list, dict, tuple}
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, str) and containers:
        is_bare_list = list in containers and not value.lstrip().startswith(("[", "{"))
        value = parse_yaml(f"[{value}]" if is_bare_list and value != "null" else value, name)
    if (value is None or value == "null") and NoneType in members:
        return None
    if list in containers and isinstance(value, int | float):
        value = [value]
    limits = tuple((key, limit) for key, limit in field.metadata.items() if key != "description")
    reasons: list[str] = []
    for member in members:
        try:
            adapter = _build_adapter(member, () if member is NoneType else limits)
            return adapter.validate_python(value)
        except ValidationError as error:
            if not reasons or get_origin(member) is Literal:
                reasons.append(error.errors()[0]["msg"].replace("Input should", "it should"))
    raise ConfigError(f"{name} cannot be {value!r}: {'; otherwise '.join(reasons)}.")


@cache
def _build_adapter(hint: Any, limits: tuple[tuple[str, float], ...]) -> Any:
    import pydantic

    config = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(Annotated[hint, pydantic.Field(**dict(limits))], config=config)
