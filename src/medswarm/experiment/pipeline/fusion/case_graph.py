"""Torch modules of a fused classifier: one for export, and one for Grad-CAM."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from medswarm.experiment.pipeline.fusion.case_sources import BASE, Source, ViewMeans, fuse_logits
from medswarm.experiment.pipeline.fusion.volume_views import project_volume
from medswarm.experiment.pipeline.size_scaling import SizeScaling
from medswarm.tasks.base import Task


class _FusionModule(nn.Module):
    def __init__(
        self,
        task: Task,
        sources: dict[str, Source],
        weights: dict[str, float],
        prior: Any,
        map_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.task, self.sources, self.weights = task, sources, weights
        self.models = {name: source.create_torch_model() for name, source in sources.items()}
        self.networks = nn.ModuleList(m for m in self.models.values() if isinstance(m, nn.Module))
        self.prior, self.map_shape = torch.tensor(prior), map_shape

    def split_maps(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Split the output of the image layers into the features and any feature maps."""
        if not self.map_shape:
            return values, None
        size = prod(self.map_shape)
        return values[:, :-size], values[:, -size:].unflatten(1, self.map_shape)


class CaseGraph(_FusionModule):
    """Maps the input tensors of one case to its outputs [1, K]."""

    def __init__(
        self, layers: list[nn.Module], uses_areas: bool, scaling: SizeScaling, *args: Any
    ) -> None:
        super().__init__(*args)
        self.images, self.uses_areas, self.scaling = nn.Sequential(*layers), uses_areas, scaling

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.task.compute_outputs(self.compute_logits(inputs), torch).float()

    def compute_image_logits(self, images: Tensor) -> Tensor:
        """Return the logits [N, K] of `images` as cases of one image, which need no other input."""
        values = self.images(images).double()
        logits = {name: model.compute_row_logits(values) for name, model in self.models.items()}
        if BASE in self.weights:
            logits[BASE] = self.task.compute_logits(values, torch)
        return fuse_logits(logits, self.weights, self.prior, self.prior[None])

    def compute_logits(self, inputs: tuple[Tensor, ...]) -> Tensor:
        images, *other_inputs = inputs
        areas = other_inputs.pop(0).clamp_min(1).double() if self.uses_areas else None
        factors = None
        if self.scaling.power:
            factors = self.scaling.convert_fields(other_inputs.pop(0).double())
        view_source = self.sources.get(ViewMeans.name)
        view_indices = other_inputs.pop(0) if view_source else None
        source_names = [name for name, source in self.sources.items() if source.names]
        values, logits = dict(zip(source_names, other_inputs, strict=True)), {}
        maps = None
        input_names = {source.input_name for source in self.sources.values()}
        if BASE in self.weights or input_names & {"images", ViewMeans.name}:
            values["images"], maps = self.split_maps(self.images(images))
        if "views" in self.sources:
            values["views"] = self.split_maps(self.images(project_volume(images)))[0].reshape(1, -1)
        if isinstance(view_source, ViewMeans) and view_indices is not None:
            weights = (view_indices == torch.arange(len(view_source.views))[:, None]).double()
            weights = weights if areas is None else weights * areas
            means = weights @ values["images"].double() / weights.sum(1, keepdim=True)
            values[ViewMeans.name] = means.reshape(1, -1)
        if BASE in self.weights:
            outputs = values["images"].double() if factors is None else values["images"] * factors
            logits[BASE] = self.task.compute_logits(outputs.mean(0)[None], torch)
        for name, source in self.sources.items():
            source_input = maps if source.reads_maps else values[source.input_name]
            logits[name] = source.compute_case_logits(self.models[name], source_input, areas)
            if factors is not None and source.kind == "images":
                logits[name] = logits[name] * factors.mean()
        return fuse_logits(logits, self.weights, self.prior, self.prior[None])


class PerImageHead(_FusionModule):
    """Maps each image's features to outputs. For `views`, an image is the axial projection."""

    view = ""  # the value of `data.view` for the images that are passed next

    def forward(self, values: Tensor) -> Tensor:
        logits, (features, maps) = self.prior, self.split_maps(values)
        for name, model in self.models.items():
            source = self.sources[name]
            block = source.encode_views([self.view])[0] if isinstance(source, ViewMeans) else 0
            if source.kind == "images" and block >= 0:
                source_input = maps if source.reads_maps else features
                scores = source.compute_image_scores(model, source_input, int(block))
                logits = logits + max(self.weights[name], 1e-3) * scores
        return self.task.compute_outputs(logits, torch).float()
