"""Writes docs/api.md from the docstrings, and docs/settings.md from the settings' declarations."""

import inspect
import json
import re
from collections.abc import Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path
from textwrap import dedent
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

import medswarm
from medswarm.cli.parser import SECTION_TITLES
from medswarm.declaration import RESUMABLE_SETTINGS, REVISABLE_SETTINGS
from medswarm.experiment.config.run_config import SETTINGS, Config

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"
# The names that the manual uses, by the module that they are imported from.
PUBLIC_NAMES = {
    "medswarm": medswarm.__all__,
    "medswarm.experiment.commands.predict": ["LoadedModel"],
    "medswarm.progress": ["showing_progress", "collect_diagnostics"],
    "medswarm.processes": ["keep_freed_memory"],
    "medswarm.imaging": ["read_image", "prepare_image", "segment"],
    "medswarm.imaging.lesion": ["find_lesion"],
    "medswarm.optimizers": ["minimize", "create", "names", "Optimizer", "Space"],
    "medswarm.data.loading": ["load_cohort"],
    "medswarm.data.prepared": ["prepare_images"],
    "medswarm.data.encoding": ["TableEncoder"],
    "medswarm.models.network": ["ImageNetwork"],
    "medswarm.models.heads.head": ["MatrixHead"],
    "medswarm.declaration": ["setting"],
}
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
TYPE_NAMES = {bool: "`true`, `false`", int: "integer", float: "number", str: "text", Path: "path"}
TYPE_NAMES |= {list: "list", tuple: "list", dict: "mapping", Any: "any"}
BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def format_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    """Remove the annotation, and replace a default whose repr is not a literal by an ellipsis."""
    is_literal = parameter.default is parameter.empty or "<" not in repr(parameter.default)
    return parameter.replace(
        annotation=parameter.empty, default=parameter.default if is_literal else ...
    )


def format_signature(name: str, member: Any) -> str:
    if inspect.isclass(member) and issubclass(member, Exception):
        return f"class {name}({member.__base__.__name__})"
    parameters = [p for p in inspect.signature(member).parameters.values() if p.name != "self"]
    signature = inspect.Signature([format_parameter(parameter) for parameter in parameters])
    return name + str(signature).replace("=Ellipsis", "=...")


def escape_html(text: str) -> str:
    """Escape `<` outside code spans, where Markdown would read it as a tag."""
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda match: match[1] or "&lt;", text)


def format_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown paragraphs of a Google-style docstring."""
    summary, *sections = SECTION_PATTERN.split(docstring)
    yield escape_html(summary.strip())
    for title, indented_body in zip(sections[::2], sections[1::2], strict=True):
        body = dedent(indented_body).strip()
        if title == "Example":
            yield f"```pycon\n{body}\n```"
            continue
        if title != "Args":
            yield f"{title}:"
        entries = re.sub(r"\n +", " ", body)
        yield escape_html(re.sub(r"^([\w*]+): ", r"- `\1`: ", entries, flags=re.MULTILINE))


def format_member(name: str, member: Any, heading: str = "###") -> Iterator[str]:
    """Yield the entry of a function, or of a class and its methods that have an example."""
    yield f"{heading} {name}"
    yield f"`{format_signature(name, member)}`"
    yield from format_docstring(inspect.getdoc(member) or "")
    for method_name in vars(member) if inspect.isclass(member) else ():
        method = getattr(member, method_name)
        is_public = not method_name.startswith("_") and inspect.isroutine(method)
        if is_public and "Example:" in (method.__doc__ or ""):
            yield from format_member(f"{name}.{method_name}", method, "####")


def render_api_page() -> str:
    paragraphs = [
        NOTICE,
        "# Python API",
        "Import each name from the module in its heading. [Python](python.md) shows how they work\n"
        "together. The examples omit common imports, such as `medswarm`, `np`, `pd` and `torch`.",
    ]
    for module_name, names in PUBLIC_NAMES.items():
        paragraphs.append(f"## {module_name}")
        for name in names:
            paragraphs += format_member(name, getattr(import_module(module_name), name))
    return "\n\n".join(paragraphs) + "\n"


def list_values(annotation: Any) -> list[str]:
    """Return a description of each kind of value that `annotation` accepts, except None."""
    origin = get_origin(annotation) or annotation
    if isinstance(annotation, TypeAliasType):
        return list_values(annotation.__value__)
    if origin in (Union, UnionType):
        return [value for option in get_args(annotation) for value in list_values(option)]
    if origin is Literal:
        return [format_value(value) for value in get_args(annotation)]
    return [] if origin is NoneType else [TYPE_NAMES.get(origin, origin.__name__)]


def format_value(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def format_setting(name: str, default: Any) -> str:
    annotation, field = SETTINGS[name]
    values = ", ".join(dict.fromkeys(list_values(annotation)))
    bounds = [f"{BOUND_SYMBOLS[k]} {v}" for k, v in field.metadata.items() if k in BOUND_SYMBOLS]
    is_resumable = name.startswith((*RESUMABLE_SETTINGS, *REVISABLE_SETTINGS, "search.trials"))
    cells = [
        f"`{name}`" + " ↻" * is_resumable,
        format_value(default),
        f"{values} {' and '.join(bounds)}".strip(),
        escape_html(field.metadata["description"]).replace("*", r"\*"),
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_settings_page() -> str:
    paragraphs = [
        NOTICE,
        "# Settings",
        "Each setting is a command-line flag, a YAML key and a key in Python. These are the\n"
        "defaults before a [recipe](recipes.md#settings) changes them; `null` means unset.\n"
        "[`resume`](runs.md#resume) can change the settings marked ↻.",
    ]
    defaults = Config()
    names = [name for name, (_, field) in SETTINGS.items() if field.metadata]
    for section, section_names in groupby(names, lambda name: name.rpartition(".")[0]):
        rows = [format_setting(name, defaults.get(name)) for name in section_names]
        header = ["| Setting | Default | Values | Description |", "|---|---|---|---|"]
        paragraphs += [f"## {SECTION_TITLES[section].capitalize()}", "\n".join(header + rows)]
    return "\n\n".join(paragraphs) + "\n"


PAGE_RENDERERS = {"api.md": render_api_page, "settings.md": render_settings_page}

if __name__ == "__main__":
    for file_name, render_page in PAGE_RENDERERS.items():
        (DOCS_DIRECTORY / file_name).write_text(render_page(), encoding="utf-8")
