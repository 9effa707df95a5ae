"""Merges the inputs of an average's members: those of the exported graph, and named features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from medswarm.experiment.pipeline.predictor import NamedFeatures

# The keys of a description that define the graph input `input`.
_MAIN_INPUT_KEYS = ("input", "shape", "names", "encoding", "preparation", "features")


@dataclass(frozen=True)
class MemberInputs:
    """How a member's exported graph is called."""

    indices: list[int]  # of its inputs among those of the average
    takes_tuple: bool


def merge_descriptions(
    descriptions: Sequence[dict[str, Any]],
) -> tuple[dict[str, Any], list[MemberInputs]]:
    """Merge the members' results of `describe_input`. Members share an input that is equal.

    An input that differs from an earlier one of its name gets a suffix, as in `input_2`, and is
    defined under that name in `other_inputs`.
    """
    shapes: dict[str, Any] = {}
    definitions: dict[str, dict[str, Any]] = {}
    other_inputs, member_inputs = {}, []
    for description in descriptions:
        indices = []
        member_shapes = description.get("inputs") or {"input": [None, *description["shape"]]}
        for name, shape in member_shapes.items():
            keys = _MAIN_INPUT_KEYS if name == "input" else (name,)
            definition = {key: description[key] for key in keys if key in description}
            unique_name, suffix = name, 1
            while definitions.setdefault(unique_name, definition) != definition:
                suffix += 1
                unique_name = f"{name}_{suffix}"
            shapes[unique_name] = shape
            if suffix > 1:
                other_inputs[unique_name] = definition
            indices.append(list(shapes).index(unique_name))
        member_inputs.append(MemberInputs(indices, "inputs" in description))
    merged = dict(descriptions[0])
    for description in descriptions[1:]:
        merged |= {k: v for k, v in description.items() if k not in (*merged, *_MAIN_INPUT_KEYS)}
    if len(shapes) > 1 or "inputs" in merged:
        merged["inputs"] = shapes
    return merged | ({"other_inputs": other_inputs} if other_inputs else {}), member_inputs


def rank_outputs(outputs: np.ndarray, name: str) -> NamedFeatures:
    """Represent fixed `outputs` [rows, K] as one feature, their rank, for a permutation test."""
    order = np.argsort(outputs[:, -1] - outputs[:, :-1].sum(1))
    ranks = np.argsort(order)[:, None].astype(float)
    return lambda values: outputs[order[values[:, 0].round().astype(int)]], ranks, [name]


def merge_named_features(parts: Sequence[NamedFeatures], weights: Sequence[float]) -> NamedFeatures:
    """Return the weighted mean of `parts` as a function of the union of their features.

    A feature has the values of the first part that uses it. A part that scales it differently
    gets its own values by interpolation, so that a permutation affects all parts alike.
    """
    columns: dict[str, np.ndarray] = {}
    for _, values, names in parts:
        for name, column in zip(names, values.T, strict=True):
            columns.setdefault(name, column)
    matrix, indices = np.column_stack([*columns.values()]), {n: i for i, n in enumerate(columns)}
    converters = [
        _ColumnConverter(matrix, values, [indices[name] for name in names])
        for _, values, names in parts
    ]

    def predict(values: np.ndarray) -> np.ndarray:
        outputs = [
            part[0](convert(values)) for part, convert in zip(parts, converters, strict=True)
        ]
        return np.average(outputs, 0, weights)

    return predict, matrix, list(columns)


class _ColumnConverter:
    """Maps rows of the merged `matrix` to a member's `values`, which are its columns `indices`."""

    def __init__(self, matrix: np.ndarray, values: np.ndarray, indices: list[int]) -> None:
        self.indices = indices
        self.tables: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for index, (source, target) in enumerate(zip(matrix.T[indices], values.T, strict=True)):
            if not np.array_equal(source, target):
                knots, first_rows = np.unique(source, return_index=True)
                self.tables[index] = knots, target[first_rows]

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        values = matrix[:, self.indices]
        for index, (knots, targets) in self.tables.items():
            values[:, index] = np.interp(values[:, index], knots, targets)
        return values
