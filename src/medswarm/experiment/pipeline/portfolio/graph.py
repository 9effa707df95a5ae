"""Torch modules of a portfolio. Each sums its members' differences from the prior logits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medswarm.experiment.pipeline.fusion.case_graph import CaseGraph
from medswarm.experiment.pipeline.fusion.case_sources import BASE
from medswarm.experiment.pipeline.fusion.fused import FusedClassifier


class _PortfolioModule(nn.Module):
    def __init__(self, members: Sequence[FusedClassifier]) -> None:
        super().__init__()
        self.task, self.prior = members[0].config.task, torch.tensor(members[0].prior)

    def combine_logits(self, logits: list[Tensor]) -> Tensor:
        fused_logits = sum((values - self.prior for values in logits), self.prior)
        return self.task.compute_outputs(fused_logits, torch).float()


class PortfolioGraph(_PortfolioModule):
    """Maps the tuple of one case's inputs, or a batch of images, to the outputs."""

    def __init__(self, members: Sequence[FusedClassifier]) -> None:
        super().__init__(members)
        self.graphs: list[CaseGraph] = [member.get_export_layers()[0] for member in members]
        self.graph_modules = nn.ModuleList(self.graphs)
        # The first member has every input, and the others have subsets of them.
        names = [[*member.describe_input(None)["inputs"]] for member in members]
        self.input_indices = [[names[0].index(name) for name in subset] for subset in names]

    def forward(self, inputs: Tensor | tuple[Tensor, ...]) -> Tensor:
        if isinstance(inputs, Tensor):
            return self.combine_logits([g.compute_image_logits(inputs) for g in self.graphs])
        subsets = [tuple(inputs[index] for index in indices) for indices in self.input_indices]
        pairs = zip(self.graphs, subsets, strict=True)
        return self.combine_logits([graph.compute_logits(subset) for graph, subset in pairs])


class PortfolioSaliencyGraph(_PortfolioModule):
    """Maps each image to outputs, for Grad-CAM."""

    def __init__(self, members: Sequence[FusedClassifier]) -> None:
        super().__init__(members)
        self.members = nn.ModuleList(nn.Sequential(*member.get_layers()) for member in members)
        # The layers of a linear model include its weights, and those of a network do not.
        self.weights = [member.weights.get(BASE, 1.0) for member in members]

    def forward(self, images: Tensor) -> Tensor:
        logits = [self.task.compute_logits(member(images), torch) for member in self.members]
        pairs = zip(self.weights, logits, strict=True)
        return self.combine_logits([self.prior + w * (x - self.prior) for w, x in pairs])
