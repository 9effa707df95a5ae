"""A weighted average of fitted classifiers, each with its own settings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.average_inputs import (
    MemberInputs,
    merge_descriptions,
    merge_named_features,
    rank_outputs,
)
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.predictor import Classifier, NamedFeatures
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.size_scaling import SizeScaling

if TYPE_CHECKING:
    from medswarm.experiment.pipeline.mask_provider import MaskProvider

STATE_KEY = "average"
_PATH_SETTINGS = ("data.path", "data.labels", "data.image_root", "augment.albumentations")


def remove_local_paths(config: Config) -> Config:
    """Return `config` as a model file stores it, since that may be shared without its run."""
    sources = {"model.pretrained": bool(config.model.pretrained)}
    if config.segmenter.pretrained:
        sources["segmenter.pretrained"] = True
    return config.with_overrides(dict.fromkeys(_PATH_SETTINGS) | sources)


@dataclass
class AveragedClassifier(Classifier):
    """The mean of the outputs of the fitted `members`, with positive `weights`.

    If one member predicts cases, the outputs of all are averaged by case. The first member gives
    the embeddings and masks, so it should be the most important one. `load_state` calls
    `load_member(config, state, logit_count)` for each member.
    """

    members: list[Classifier] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    load_member: Callable[[Config, dict[str, Any], int], Classifier] | None = None

    def list_members(self) -> list[Classifier]:
        return [leaf for member in self.members for leaf in member.list_members()]

    @property
    def uses_backbone(self) -> bool:  # type: ignore[override]
        return any(member.uses_backbone for member in self.members)

    @property
    def predicts_cases(self) -> bool:  # type: ignore[override]
        return any(member.predicts_cases for member in self.members)

    @property
    def trains_network(self) -> bool:
        return any(member.trains_network for member in self.members)

    @property
    def stores_training_rows(self) -> bool:
        return any(member.stores_training_rows for member in self.members)

    @property
    def mask_provider(self) -> "MaskProvider | None":
        return self.members[0].mask_provider

    @property
    def size_scaling(self) -> SizeScaling:
        return self.members[0].size_scaling

    @property
    def candidate_feature_count(self) -> int | None:
        return self.members[0].candidate_feature_count

    def describe(self) -> Iterator[str]:
        yield f"The outputs of {len(self.members)} models were averaged."
        yield from dict.fromkeys(text for member in self.members for text in member.describe())

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        blocks = [member.predict_outputs(samples, rows) for member in self.members]
        return self._pool_cases(samples, rows, np.average(blocks, 0, self.weights))

    def _pool_cases(self, samples: Samples, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        if not self.predicts_cases:
            return outputs
        cases = samples.get_cases(rows)
        return cases.compute_mean(outputs)[cases.case_indices]

    def get_out_of_fold_outputs(self) -> np.ndarray | None:
        return average_out_of_fold_outputs(self.members, self.weights)

    def build_ablations(self, context: FitContext) -> dict[str, Classifier]:
        """Average the ablations that all members have, if they are those of `context.ensemble`."""
        pairs = zip(self.members, context.split_ensemble("models"), strict=False)
        ablations = [member.build_ablations(member_context) for member, member_context in pairs]
        return {
            name: replace(self, members=[entry[name] for entry in ablations])
            for name in (ablations[0] if ablations else ())
            if all(name in entry for entry in ablations)
        }

    def drop_clinical(self) -> Classifier:
        return replace(self, members=[member.drop_clinical() for member in self.members])

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        check_member_samples(samples, peers)

    def compute_embeddings(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        return self.members[0].compute_embeddings(samples, rows)

    @property
    def has_named_features(self) -> bool:
        return self.uses_backbone and any(map(_has_features, self.members))

    def get_named_features(self, samples: Samples, rows: np.ndarray) -> NamedFeatures:
        """The members that read only images count as one feature."""
        parts, weights, image_outputs, image_weights = [], [], [], []
        for member, weight in zip(self.members, self.weights, strict=True):
            if _has_features(member):
                parts.append(member.get_named_features(samples, rows))
                weights.append(weight)
            else:
                image_outputs.append(member.predict_outputs(samples, rows))
                image_weights.append(weight)
        if image_outputs:
            outputs = self._pool_cases(samples, rows, np.average(image_outputs, 0, image_weights))
            parts.insert(0, rank_outputs(outputs, f"images: {self.config.task.logit_name}"))
            weights.insert(0, sum(image_weights))
        return merge_named_features(parts, weights)

    def _list_explained_indices(self) -> list[int]:
        """Return the members of the Grad-CAM graph: the networks with the first one's input."""
        indices = [index for index, member in enumerate(self.members) if member.uses_backbone]
        return [
            i for i in indices if self.members[i].config.data == self._first_network.config.data
        ]

    @property
    def _first_network(self) -> Classifier:
        return next((member for member in self.members if member.uses_backbone), self.members[0])

    def get_input_pixels(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        return self._first_network.get_input_pixels(samples, rows)

    def get_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.average_graph import AverageGraph

        if not (indices := self._list_explained_indices()):
            return self.get_export_layers()
        layers = [self.members[index].get_layers() for index in indices]
        inputs = [MemberInputs([0], takes_tuple=False)] * len(indices)
        return [AverageGraph(layers, [self.weights[index] for index in indices], inputs)]

    def get_export_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.average_graph import AverageGraph

        layers = [member.get_export_layers() for member in self.members]
        inputs = merge_descriptions([member.describe_input(None) for member in self.members])[1]
        return [AverageGraph(layers, self.weights, inputs, self.predicts_cases)]

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        return merge_descriptions([m.describe_input(channel_count) for m in self.members])[0]

    def to_state(self) -> dict[str, Any]:
        config = remove_local_paths(self.config)
        entries = [
            {
                "settings": config.find_differences(remove_local_paths(member.config)),
                "weight": float(weight),
                "state": member.to_state(),
            }
            for member, weight in zip(self.members, self.weights, strict=True)
        ]
        return {STATE_KEY: entries}

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        assert self.load_member is not None
        entries = state[STATE_KEY]
        self.weights = [entry["weight"] for entry in entries]
        self.members = [
            self.load_member(self.config.with_overrides(e["settings"]), e["state"], logit_count)
            for e in entries
        ]
        return self


def average_out_of_fold_outputs(
    members: Sequence[Classifier], weights: Sequence[float]
) -> np.ndarray | None:
    """Return the weighted mean of the members' out-of-fold outputs, if all have them."""
    blocks = [
        block for member in members if (block := member.get_out_of_fold_outputs()) is not None
    ]
    return np.average(blocks, 0, weights) if len(blocks) == len(members) else None


def _has_features(member: Classifier) -> bool:
    return member.has_named_features or not member.uses_backbone


def check_member_samples(samples: Samples, classifiers: Sequence[Classifier]) -> None:
    """Call `check_samples` once for each set of members of `classifiers` with the same sources."""
    peers_by_inputs = defaultdict(list)
    for member in (member for entry in classifiers for member in entry.list_members()):
        config = member.config
        inputs = config.features.method, config.data.measures, repr(config.data.clinical)
        poolings = repr(config.head.poolings) if member.predicts_cases else ""
        peers_by_inputs[type(member), *inputs, poolings].append(member)
    for peers in peers_by_inputs.values():
        peers[0].check_samples(samples, peers)
