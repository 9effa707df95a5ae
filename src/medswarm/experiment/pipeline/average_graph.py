"""The torch module of an average of classifiers, for export and Grad-CAM."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medswarm.experiment.pipeline.average_inputs import MemberInputs


class AverageGraph(nn.Module):
    """The weighted mean of `members`. With `pools_case`, the inputs are those of one case."""

    def __init__(
        self,
        members: Sequence[list[nn.Module]],
        weights: Sequence[float],
        member_inputs: Sequence[MemberInputs],
        pools_case: bool = False,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(nn.Sequential(*layers) for layers in members)
        self.weights = [weight / sum(weights) for weight in weights]
        self.member_inputs, self.pools_case = member_inputs, pools_case

    def forward(self, inputs: Tensor | tuple[Tensor, ...]) -> Tensor:
        tensors, terms = (inputs,) if isinstance(inputs, Tensor) else inputs, []
        for member, weight, spec in zip(
            self.members, self.weights, self.member_inputs, strict=True
        ):
            arguments = tuple(tensors[index] for index in spec.indices)
            outputs = member(arguments if spec.takes_tuple else arguments[0]).float()
            terms.append(weight * (outputs.mean(0, keepdim=True) if self.pools_case else outputs))
        return torch.stack(terms).sum(0)
