"""The `export` command: write a run's model as ONNX, and its preprocessing as JSON."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medswarm.errors import RunError, import_extra
from medswarm.experiment.commands.predictor import Predictor
from medswarm.experiment.runs.run import OutputPath, Run, RunLike
from medswarm.progress import emit_diagnostic, log_info, silence_loggers
from medswarm.storage.atomic import write_atomically, write_json
from medswarm.storage.output_directories import find_unused_path

_OPSET_VERSION = 20
_MAX_EMBEDDED_BYTES = 2_000_000_000  # leaves room for the graph within protobuf's 2 GiB


class _MeanEnsemble(nn.Module):
    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, inputs: Tensor | tuple[Tensor, ...]) -> Tensor:
        return torch.stack([member(inputs) for member in self.members]).mean(0)


def export(run: RunLike, *, out: OutputPath = None) -> Path:
    """Write the run's model as ONNX and return its path. A .json next to it describes the input.

    Args:
        run: A run, or its directory.
        out: The path of a new .onnx file. The default is `export/model.onnx` in the run directory.

    Example:
        >>> medswarm.export("run", out="classifier.onnx").name
        'classifier.onnx'
    """
    import_extra("onnxscript", "onnx")
    run = Run.open(run)
    path = Path(out) if out else find_unused_path(run.path / "export") / "model.onnx"
    json_path, weights_path = path.with_suffix(".json"), path.with_name(f"{path.name}.data")
    if path.suffix != ".onnx" or any(map(Path.exists, (path, json_path, weights_path))):
        raise RunError(f"Cannot export to {path}: set --out to a new path that ends in .onnx.")
    predictor = Predictor.open(run, {"device": "cpu"})
    models = predictor.models
    descriptions = [model.classifier.describe_input(model.channels) for model in models]
    if any(other != descriptions[0] for other in descriptions):
        raise RunError(
            "The fold models prepare their inputs differently, so they cannot be merged: fit a "
            f"final model with 'medswarm resume {run.path} --train.final true'."
        )
    description: dict[str, Any] = {
        **descriptions[0],
        "classes": models[0].classes,
        "positive": run.info["positive"],
        **predictor.decision.get_threshold_state(),
        "holds_training_rows": any(model.classifier.stores_training_rows for model in models),
    }
    for entry in (description, *description.get("other_inputs", {}).values()):
        if "preparation" in entry:
            entry["preparation"] |= predictor.data.image_options
            if predictor.data.mask_values is not None:
                entry["preparation"]["mask_values"] = predictor.data.mask_values
    if description["holds_training_rows"]:
        message = "The exported model contains standardised training rows."
        advice = f"Protect {path} like the training data."
        emit_diagnostic("model_contains_training_rows", message, advice, "warning")
    provider = models[0].classifier.mask_provider
    if provider and (layers := provider.get_export_layers()):
        description["masks"] = _export_segmenter(layers, description["masks"], path)
        description["masks"]["preparation"] |= predictor.data.image_options
    network = _MeanEnsemble([model.to_torch(for_export=True) for model in models]).eval()
    onnx_model = _trace_network(network, descriptions[0], models[0].config.task.output_name)
    onnx_model.metadata_props["medswarm"] = json.dumps(description)
    _save_model(onnx_model, path, weights_path)
    write_json(json_path, description)
    return path


def _export_segmenter(
    layers: list[nn.Module], description: dict[str, Any], model_path: Path
) -> dict[str, Any]:
    """Write NAME-segmenter.onnx beside `model_path`; return `description` with its file name."""
    path = model_path.with_stem(f"{model_path.stem}-segmenter")
    if path.exists():
        raise RunError(f"Cannot export to {model_path}, since {path} exists: choose another --out.")
    onnx_model = _trace_network(nn.Sequential(*layers).eval(), description, "probabilities")
    _save_model(onnx_model, path, path.with_name(f"{path.name}.data"))
    return description | {"file": path.name}


def _save_model(model: Any, path: Path, weights_path: Path) -> None:
    """Write an `onnx_ir.Model`. Weights that exceed protobuf's limit go to `weights_path`."""
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)  # node metadata holds stack traces, with local paths
    weight_bytes = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    external_data = weights_path.name if weight_bytes > _MAX_EMBEDDED_BYTES else None
    try:
        with write_atomically(path) as temporary_path:
            onnx_ir.save(model, temporary_path, "protobuf", external_data)
    except BaseException:
        weights_path.unlink(missing_ok=True)
        raise
    if external_data:
        log_info(f"The weights are in {weights_path}: keep that file beside {path.name}.")


def _trace_network(network: nn.Module, description: dict[str, Any], output_name: str) -> Any:
    """Return the `onnx_ir.Model` of `network`, which takes several `inputs` as one tuple."""
    has_many = "inputs" in description
    shapes = description["inputs"] if has_many else {"input": [None, *description["shape"]]}
    axis_name = "images" if has_many else "batch"
    examples = tuple(torch.ones([size or 3 for size in shape]) for shape in shapes.values())
    axes = [{i: axis_name for i, n in enumerate(shape) if n is None} for shape in shapes.values()]
    with silence_loggers("torch.onnx"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (examples,) if has_many else examples,
            input_names=list(shapes),
            output_names=[output_name],
            dynamic_shapes=(tuple(axes),) if has_many else tuple(axes),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    return program.model
