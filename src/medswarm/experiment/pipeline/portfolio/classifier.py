"""A classifier that fits cheap candidates first, races networks against them, and blends."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from medswarm.data.cases import Cases
from medswarm.evaluation.formatting import redact_path
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.fusion.case_sources import BASE
from medswarm.experiment.pipeline.fusion.fused import FusedClassifier, get_source_kind
from medswarm.experiment.pipeline.fusion.registry import SOURCES
from medswarm.experiment.pipeline.portfolio.blend import OutOfFoldBlend, SourceKey
from medswarm.experiment.pipeline.portfolio.race import NetworkRace
from medswarm.experiment.pipeline.predictor import Classifier, NamedFeatures
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.size_scaling import SizeScaling
from medswarm.models.fit_record import CandidateRecord

type _Member = tuple[str, FusedClassifier]  # a candidate's name, and one of its fitted models


@dataclass
class PortfolioClassifier(Classifier):
    """The logits are the prior plus each member's weighted difference from it.

    A candidate has either linear models on frozen features, or a network as its `base`. The first
    is the pooled head, which also has the lesion measures and the clinical columns.
    """

    uses_backbone = True

    candidates: dict[str, FusedClassifier]  # unfitted
    members: list[_Member] = field(default_factory=list, repr=False)
    _blend: tuple[OutOfFoldBlend, Cases] | None = field(default=None, repr=False)

    @property
    def _primary(self) -> FusedClassifier:
        return self.members[0][1] if self.members else next(iter(self.candidates.values()))

    @property
    def _frozen_candidates(self) -> dict[str, FusedClassifier]:
        return {name: entry for name, entry in self.candidates.items() if not entry.base}

    @property
    def _networks(self) -> dict[str, Classifier]:
        return {name: entry.base for name, entry in self.candidates.items() if entry.base}

    @property
    def _network_count(self) -> int:
        return min(self.config.train.members, self.config.search.folds)

    @property
    def predicts_cases(self) -> bool:  # type: ignore[override]
        return not self.config.head.per_image

    @property
    def trains_network(self) -> bool:
        """Whether it may fine-tune a network or, once it is fitted, has retained one."""
        stages = [member for _, member in self.members] or [*self.candidates.values()]
        return any(stage.trains_network for stage in stages)

    @property
    def size_scaling(self) -> SizeScaling:
        return self._primary.size_scaling

    def get_used_settings(self) -> set[str]:
        keys = (candidate.get_used_settings() for candidate in self.candidates.values())
        return {"head.candidates", "head.per_image"}.union(*keys)

    def get_unused_reasons(self) -> dict[str, str]:
        reasons = dict.fromkeys(("head", "select", "features.finetune"), "head.name is portfolio")
        return self._primary.get_unused_reasons() | reasons

    def describe(self) -> Iterator[str]:
        frozen_candidates = [*self._frozen_candidates.values()]
        for candidate in frozen_candidates:
            yield from candidate.images.describe()
        yield from self._primary.describe_linear_models()
        for network in self._networks.values():
            yield "A further candidate was fine-tuned without one inner fold."
            yield from network.describe()
            yield (
                "Its training was stopped if its loss on that fold stayed far above that of the "
                "frozen features. If it improved the blend, it was retained, with one network for "
                f"each of {self._network_count} inner folds."
            )
        unit = "case" if self.predicts_cases else "image"
        yield (
            f"Each {unit} was predicted by a weighted sum of the candidates' "
            f"{self.config.task.logit_name}. Penalties and weights were chosen on inner validation."
        )

    def _get_view(self, samples: Samples) -> Samples:
        """Return the samples as the linear models and the blend see them."""
        return samples if self.predicts_cases else replace(samples, per="sample")

    def _convert_context(self, context: FitContext, candidate: Classifier) -> FitContext:
        config = candidate.config
        if self.members and config.task.may_be_size:  # all members share the field-of-view input
            config = config.with_overrides({"data.spacing_power": self.size_scaling.power})
        samples = context.samples if candidate.trains_network else self._get_view(context.samples)
        weights = context.candidate_weights.get(config.model.backbone, context.weights)
        return replace(context, config=config, samples=samples, weights=weights)

    def _get_tuned_network(self, context: FitContext) -> Classifier | None:
        """Return the network that a trial fits alone, if the search varies only its settings."""
        frozen_keys = self._primary.get_used_settings()
        for network in self._networks.values() if context.is_trial else ():
            if self.config.search.space.keys() <= network.get_used_settings() - frozen_keys:
                return network
        return None

    def prepare(self, context: FitContext) -> None:
        for candidate in self._frozen_candidates.values():
            deepcopy(candidate).prepare(self._convert_context(context, candidate))

    def estimate_cost(self, context: FitContext) -> Cost:
        """Return an upper bound, which assumes that every network is retained."""
        if network := self._get_tuned_network(context):
            return network.estimate_cost(self._convert_context(context, network))
        cost = Cost()
        for candidate in self._frozen_candidates.values():
            cost += candidate.estimate_cost(self._convert_context(context, candidate))
        for network in self._networks.values():
            network_cost = network.estimate_cost(self._convert_context(context, network))
            network_cost = network_cost.scale_fit(1 - 1 / self.config.search.folds)
            cost += network_cost.scale_fit(self._network_count)
            cost += Cost(model_bytes=(self._network_count - 1) * network_cost.model_bytes)
        return cost

    def fit(self, context: FitContext) -> Any:
        if network := self._get_tuned_network(context):
            return network.fit(self._convert_context(context, network))
        self.members = []
        for name, candidate in self._frozen_candidates.items():
            member_context = self._convert_context(context, candidate)
            self.members.append((name, deepcopy(candidate).fit(member_context)))
        context.record.pop("sources")
        view = self._get_view(context.samples)
        cases = view.get_cases(context.train)
        targets = view.get_targets(cases.first_rows)
        blend = OutOfFoldBlend(self.config.task, self._primary.prior, targets)
        for name, member in self.members:
            for source, logits in member.oof_logits.items():
                blend.logits[SourceKey(name, source)] = cases.compute_mean(logits)
        all_cases = np.ones(len(targets), bool)
        skills = {key: blend.compute_skill(x, all_cases) for key, x in blend.logits.items()}
        pruned_keys = set()
        for name, network in self._networks.items():
            key, network_context = SourceKey(name, BASE), self._convert_context(context, network)
            race = NetworkRace(key, network, network_context, cases, blend)
            race.run(self._network_count)
            skills[key] = race.skill
            pruned_keys |= {key} if race.is_pruned else set()
            for base in race.networks:
                member = replace(self.candidates[name], base=base, prior=blend.prior)
                self.members.append((name, member))
        weights = self._assign_weights(blend)
        self._blend = blend, cases
        context.record["candidates"] = [
            CandidateRecord(
                name=key.candidate,
                backbone=self._get_backbone_name(key),
                source=key.source,
                skill=skill,
                weight=weights.get(key, 0.0),
                is_pruned=key in pruned_keys,
            )
            for key, skill in skills.items()
        ]
        return self

    def _get_backbone_name(self, key: SourceKey) -> str:
        name = redact_path(self.candidates[key.candidate].config.model.backbone)
        return name if get_source_kind(key.source) == "images" else ""

    def _assign_weights(self, blend: OutOfFoldBlend) -> dict[SourceKey, float]:
        """Fit the weights, give each member its own, and drop the members that have none."""
        weights = blend.fit_weights(blend.logits)
        keys = [key for key in weights if key.source != BASE and SOURCES[key.source].has_ablation]
        ablations = {key.source: {key: 1.0} for key in keys}
        if ablations:
            other_keys = [key for key in weights if key not in keys]
            ablations = {"images": blend.fit_weights(other_keys), **ablations}
        counts = Counter(name for name, _ in self.members)

        def select_weights(name: str, values: dict[SourceKey, float]) -> dict[str, float]:
            return {k.source: w / counts[name] for k, w in values.items() if k.candidate == name}

        for name, member in self.members:
            member.weights = select_weights(name, weights)
            member.ablations = {key: select_weights(name, w) for key, w in ablations.items()}
        self.members[1:] = [
            (name, member)
            for name, member in self.members[1:]
            if any(any(w.values()) for w in (member.weights, *member.ablations.values()))
        ]
        return weights

    def provides_out_of_fold_outputs(self, context: FitContext) -> bool:
        """Separate inner fits for class probabilities would repeat the race."""
        return bool(self._networks) or self._primary.provides_out_of_fold_outputs(context)

    def get_out_of_fold_outputs(self) -> np.ndarray | None:
        assert self._blend is not None
        (blend, cases), weights = self._blend, Counter[SourceKey]()
        for name, member in self.members:
            weights.update({SourceKey(name, source): w for source, w in member.weights.items()})
        return self.config.task.compute_outputs(blend.fuse({**weights}), np)[cases.case_indices]

    def _sum_differences(self, members: list[_Member], view: Samples, rows: np.ndarray) -> Any:
        return sum(member.predict_logits(view, rows) - member.prior for _, member in members)

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        differences = self._sum_differences(self.members, self._get_view(samples), rows)
        return self.config.task.compute_outputs(self._primary.prior + differences, np)

    def _select_ablation(self, ablation: str) -> Self:
        members = [(name, replace(m, weights=m.ablations[ablation])) for name, m in self.members]
        return replace(self, members=members)

    def build_ablations(self, context: FitContext) -> dict[str, Classifier]:
        return {name: self._select_ablation(name) for name in self._primary.ablations}

    def drop_clinical(self) -> Classifier:
        return replace(self, members=[(name, m.drop_clinical()) for name, m in self.members])

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        self._primary.check_samples(samples, [peer.members[0][1] for peer in peers])

    def compute_embeddings(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        """Return the first member's features, followed by those of each other member."""
        values, names = self._primary.compute_embeddings(self._get_view(samples), rows)
        blocks, counts = [values], Counter[str]()
        for name, member in self.members[1:]:
            blocks.append(member.images.compute_embeddings(samples, rows)[0])
            counts[name] += blocks[-1].shape[1]
        names += [f"{name}_{index}" for name, count in counts.items() for index in range(count)]
        return np.hstack(blocks), names

    @property
    def has_named_features(self) -> bool:
        return self._primary.has_named_features

    def get_named_features(self, samples: Samples, rows: np.ndarray) -> NamedFeatures:
        differences = self._sum_differences(self.members[1:], samples, rows)
        offsets = np.zeros((len(rows), len(self._primary.prior))) + differences
        return self._primary.get_named_features(samples, rows, offsets)

    def to_state(self) -> dict[str, Any]:
        """The networks come first, so that `model.pretrained` finds one, with its settings."""
        state: dict[str, Any] = {"networks": [], "frozen": []}
        for name, member in self.members:
            settings = (self.config.head.candidates or {}).get(name, {})
            entry = {"candidate": name, "settings": settings, "state": member.to_state()}
            state["networks" if member.base else "frozen"].append(entry)
        return state

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        for entry in (*state["frozen"], *state["networks"]):
            member = deepcopy(self.candidates[entry["candidate"]])
            member.load_state(entry["state"], logit_count)
            self.members.append((entry["candidate"], member))
        return self

    def get_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.portfolio.graph import PortfolioSaliencyGraph

        return [PortfolioSaliencyGraph([member for _, member in self.members])]

    def get_export_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.portfolio.graph import PortfolioGraph

        return [PortfolioGraph([member for _, member in self.members])]

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        stage = self._primary if self.predicts_cases else self._primary.images
        return stage.describe_input(channel_count)
