"""A case-level classifier that sums the weighted logits of its sources."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from medswarm.data.cases import Cases
from medswarm.evaluation.report.references import cite
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.fusion.case_sources import (
    BASE,
    CaseFeatures,
    FitOptions,
    Source,
    ViewMeans,
    fuse_logits,
)
from medswarm.experiment.pipeline.fusion.registry import SOURCES
from medswarm.experiment.pipeline.fusion.spatial_source import estimate_spatial_cost
from medswarm.experiment.pipeline.head_timing import measure_fit_cost
from medswarm.experiment.pipeline.inner_folds import build_fold_masks
from medswarm.experiment.pipeline.predictor import Classifier, NamedFeatures
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.size_scaling import (
    FIELD_INPUT,
    SizeScaling,
    describe_size_scaling,
)
from medswarm.experiment.pipeline.stage import FeatureStep, Stage
from medswarm.models.fusion.source_weights import fit_fusion_weights
from medswarm.models.heads import create_head
from medswarm.tasks.decision_settings import DecisionSettings

SOURCE_TITLES = {BASE: "Images", **{name: source.title for name, source in SOURCES.items()}}
_SMALL_CASE_COUNT = 300  # up to this case count, inner validation is repeated to reduce variance
_MAP_CHUNK_SIZE = 512  # images whose feature maps a prediction holds in memory
_MODEL_KEYS = ("evidence", "output_scale")  # of a source's state; the exported graph contains them


def get_source_kind(name: str) -> str:
    return "images" if name == BASE else SOURCES[name].kind


@dataclass
class FusedClassifier(Classifier):
    """Uses images through either `base`, a per-image classifier, or the features of `step`.

    Each sample gets the prediction of its case.
    """

    predicts_cases = True

    base: Classifier | None
    step: FeatureStep | None
    source_names: list[str]
    sources: dict[str, Source] = field(default_factory=dict, repr=False)
    weights: dict[str, float] = field(default_factory=dict)
    prior: np.ndarray = field(default_factory=lambda: np.zeros(0))  # logits of the constant model
    scaling: SizeScaling = field(default_factory=SizeScaling)  # of the sources that use `step`
    oof_logits: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # by training row
    ablations: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)

    @property
    def images(self) -> Stage:
        stage = self.base or self.step
        assert stage is not None
        return stage

    @property
    def uses_backbone(self) -> bool:  # type: ignore[override]
        return self.images.uses_backbone

    @property
    def trains_network(self) -> bool:
        return self.images.trains_network

    @property
    def size_scaling(self) -> SizeScaling:
        return self.base.size_scaling if self.base else self.scaling

    @property
    def _map_shape(self) -> tuple[int, ...]:
        return self.step.map_shape if self.step else ()

    @property
    def uses_areas(self) -> bool:
        return self.config.uses_masks and any(SOURCES[n].uses_areas for n in self.source_names)

    @property
    def _named_sources(self) -> dict[str, Source]:
        return {name: source for name, source in self.sources.items() if source.names}

    def get_used_settings(self) -> set[str]:
        keys = self.images.get_used_settings()
        head_keys = {f"head.{name}" for name in create_head(self.config.head).get_used_settings()}
        return keys if self.base else head_keys | keys - {"augment.copies", "features.finetune"}

    def get_unused_reasons(self) -> dict[str, str]:
        names = () if self.base else ("head", "select", "augment", "features.finetune")
        return self.images.get_unused_reasons() | dict.fromkeys(names, "head.name is pooled")

    def describe(self) -> Iterator[str]:
        yield from self.images.describe()
        yield from self.describe_linear_models()
        yield (
            "Each case was answered as a whole, by a weighted sum of the models' "
            f"{self.config.task.logit_name}. Penalties and weights were chosen on inner validation."
        )

    def describe_linear_models(self) -> Iterator[str]:
        task = self.config.task
        if self.step:
            head: Any = create_head(self.config.head)
            text = f"The {'classifier' if task.has_classes else 'model'} was "
            yield cite(f"{text}{head.describe(task.linear_model_name)}.", *head.get_references())
            yield from describe_size_scaling(self.config)
        for name in self.source_names:
            if features := SOURCES[name]().describe_features(self.config):
                yield f"A {task.linear_model_name} was fitted to {features}."

    def prepare(self, context: FitContext) -> None:
        if self.base:
            self.base.prepare(context)
        inputs = self._fit_features(context)
        for source in self.sources.values():
            source.build_bags(inputs)

    def estimate_cost(self, context: FitContext) -> Cost:
        """Beside a `base` classifier, the linear models of the other sources are not counted."""
        if self.base:
            is_fitted_once = context.is_trial or self.base.trains_network
            fit_count = 1 if is_fitted_once else self.config.search.folds
            return self.base.estimate_cost(context).scale_fit(fit_count)
        assert self.step is not None
        cost, step = self.step.estimate_extraction(context)
        if self._map_shape:
            cost += estimate_spatial_cost(context, self._map_shape)
        names = [name for name in self.source_names if not SOURCES[name].reads_maps] or ["mean"]
        return cost + measure_fit_cost(replace(self, step=step, source_names=names), context)

    def _fit_features(self, context: FitContext) -> CaseFeatures:
        """Fit the steps that precede the sources' models, and return the training features."""
        if self.step:
            self.step.fit(context)
        self.sources = {name: SOURCES[name]() for name in self.source_names}
        inputs = self._get_features(context.samples, context.train)
        for source in self.sources.values():
            source.fit_encoder(inputs)
        if self.step:
            self.scaling = SizeScaling.fit(context, lambda: inputs.features)
        return inputs

    def _compute_factors(self, source: Source, inputs: CaseFeatures) -> np.ndarray | float:
        """Return the multiplier of each case's logits. Only images depend on the field of view."""
        if source.kind != "images" or not self.scaling.power:
            return 1.0
        return self.scaling.compute_case_factors(inputs.samples, self.config, inputs.cases)

    def _get_features(self, samples: Samples, rows: np.ndarray) -> CaseFeatures:
        return CaseFeatures(self.config, samples, samples.get_cases(rows), self.step)

    def fit(self, context: FitContext) -> Any:
        if self.base and context.is_trial:  # a search tunes only the image classifier
            return self.base.fit(context)
        cases, task = context.samples.get_cases(context.train), self.config.task
        targets = context.samples.get_targets(cases.first_rows)
        self.prior = task.compute_prior_logits(targets)
        repeat_count = 3 if len(targets) <= _SMALL_CASE_COUNT else 1
        repeats = [build_fold_masks(context, cases, index) for index in range(repeat_count)]
        oof_logits, components = {}, self.config.head.components if self.step else None
        inputs = self._fit_features(context)
        options = FitOptions(context, repeats, components or 128)
        for name, source in self.sources.items():
            factors = self._compute_factors(source, inputs)
            oof_logits[name] = factors * source.fit(inputs, targets / factors, options)
        if self.base:
            oof_logits[BASE] = self._fit_base(self.base, context, cases, repeats[0])
        self.oof_logits = {name: logits[cases.case_indices] for name, logits in oof_logits.items()}
        self.weights = context.record["sources"] = self._fit_weights(oof_logits, targets)
        if ablations := {name: {name: 1.0} for name in self.sources if SOURCES[name].has_ablation}:
            other_logits = {name: oof_logits[name] for name in oof_logits if name not in ablations}
            self.ablations = {"images": self._fit_weights(other_logits, targets), **ablations}
        return self

    def provides_out_of_fold_outputs(self, context: FitContext) -> bool:
        """Unordered classes are calibrated on separate inner folds, and only on request."""
        return self.config.task.needs_validation(DecisionSettings(), trains_network=False)

    def get_out_of_fold_outputs(self) -> np.ndarray | None:
        logits = {name: self.oof_logits[name] for name in self.weights}
        row_count = len(next(iter(logits.values())))
        return self.config.task.compute_outputs(self._fuse_logits(logits, row_count), np)

    def _fit_base(
        self, base: Classifier, context: FitContext, cases: Cases, folds: list[np.ndarray]
    ) -> np.ndarray:
        """Return the out-of-fold logits. A network trains on one inner fold and is not refitted."""
        oof_logits = np.full((len(cases.first_rows), len(self.prior)), np.nan)
        for index, mask in enumerate(folds[: 1 if base.trains_network else None]):
            rows = cases.rows[mask[cases.case_indices]]
            subfold = replace(context, train=cases.rows[~mask[cases.case_indices]], validation=rows)
            if not base.trains_network:
                checkpoints = context.checkpoints and context.checkpoints / f"weighing-{index}"
                subfold = replace(subfold, checkpoints=checkpoints, record={})
            oof_logits[mask] = _predict_case_logits(base.fit(subfold), context.samples, rows)
        if not base.trains_network:
            base.fit(context)
        return oof_logits

    def _fit_weights(self, logits: dict[str, np.ndarray], targets: np.ndarray) -> dict[str, float]:
        kinds = [get_source_kind(name) for name in logits]
        task = self.config.task
        weights = fit_fusion_weights([*logits.values()], kinds, self.prior, task, targets)
        return dict(zip(logits, weights, strict=True))

    def _predict_sources(self, inputs: CaseFeatures) -> dict[str, np.ndarray]:
        sources = {name: source for name, source in self.sources.items() if self.weights.get(name)}
        logits = {
            name: self._compute_factors(source, inputs) * source.predict_logits(inputs)
            for name, source in sources.items()
        }
        if self.base and self.weights.get(BASE):
            logits[BASE] = _predict_case_logits(self.base, inputs.samples, inputs.cases.rows)
        return logits

    def _fuse_logits(self, logits: dict[str, np.ndarray], case_count: int) -> np.ndarray:
        return fuse_logits(logits, self.weights, self.prior, np.tile(self.prior, (case_count, 1)))

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        return self.config.task.compute_outputs(self.predict_logits(samples, rows), np)

    def predict_logits(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        if not self._map_shape:
            return self._predict_rows(samples, rows)
        case_indices = samples.get_cases(rows).case_indices
        chunks = (np.bincount(case_indices).cumsum() // _MAP_CHUNK_SIZE)[case_indices]
        logits = np.empty((len(rows), len(self.prior)))
        for chunk in np.unique(chunks):
            logits[chunks == chunk] = self._predict_rows(samples, rows[chunks == chunk])
        return logits

    def _predict_rows(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        inputs = self._get_features(samples, rows)
        logits = self._fuse_logits(self._predict_sources(inputs), len(inputs.cases.first_rows))
        return logits[inputs.cases.case_indices]

    def build_ablations(self, context: FitContext) -> dict[str, Classifier]:
        return {name: replace(self, weights=weights) for name, weights in self.ablations.items()}

    def drop_clinical(self) -> Self:
        names = [name for name in self.source_names if not SOURCES[name].has_ablation]
        sources = {name: self.sources[name] for name in names}
        weights = self.ablations.get("images", self.weights)  # which an earlier format lacks
        return replace(self, source_names=names, sources=sources, weights=weights)

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        for name, source in self.sources.items():
            source.check_samples(samples, [peer.sources[name] for peer in peers])
        self.size_scaling.check_samples(samples, self.config)

    def compute_embeddings(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        values, names = self.images.compute_embeddings(samples, rows)
        inputs, keys = self._get_features(samples, rows), self._named_sources.values()
        blocks = [source.build_bags(inputs).values[inputs.cases.case_indices] for source in keys]
        return np.hstack([values, *blocks]), [*names, *(n for s in keys for n in s.names)]

    @property
    def has_named_features(self) -> bool:
        return bool(self._named_sources)

    def get_named_features(
        self, samples: Samples, rows: np.ndarray, offsets: np.ndarray | None = None
    ) -> NamedFeatures:
        """Use the named sources' columns, plus one column for all image sources.

        That column holds the rank of a case's image logits, which `predict` looks up, so a
        permutation moves the logits of all classes together. `offsets` [rows, K] are added to them.
        """
        inputs, named = self._get_features(samples, rows), self._named_sources
        others = {
            n: logits for n, logits in self._predict_sources(inputs).items() if n not in named
        }
        images = self._fuse_logits(others, len(inputs.cases.first_rows))
        if offsets is not None:
            images = images + inputs.cases.compute_mean(offsets)
        order = np.argsort(images[:, -1] - images[:, :-1].sum(1))
        blocks = [source.build_bags(inputs).values for source in named.values()]
        blocks.append(np.argsort(order)[:, None].astype(float))
        ends = np.cumsum([block.shape[1] for block in blocks])[:-1]

        def predict(values: np.ndarray) -> np.ndarray:
            *parts, ranks = np.split(values, ends, axis=1)
            start = images[order[ranks[:, 0].round().astype(int)]]
            logits = {
                n: named[n].scale_logits(named[n].model.compute_row_logits(part))
                for n, part in zip(named, parts, strict=True)
            }
            fused_logits = fuse_logits(logits, self.weights, self.prior, start)
            return self.config.task.compute_outputs(fused_logits, np)

        names = [name for source in named.values() for name in source.names]
        names.append(f"images: {self.config.task.logit_name}")
        return predict, np.hstack(blocks)[inputs.cases.case_indices], names

    def to_state(self) -> dict[str, Any]:
        sources = {name: source.to_state() for name, source in self.sources.items()}
        fusion = {"sources": sources, "weights": self.weights, "prior": self.prior}
        fusion["ablations"] = self.ablations
        if self.scaling != SizeScaling():
            fusion["size_scaling"] = self.scaling.to_state()
        return {"images": self.images.to_state(), **fusion}

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        images: Any = self.images.load_state(state["images"], logit_count)
        self.base, self.step = (images, None) if self.base else (None, images)
        self.weights, self.prior = state["weights"], state["prior"]
        self.ablations = state.get("ablations", {})
        if "size_scaling" in state:
            self.scaling = SizeScaling.from_state(state["size_scaling"])
        for name, source_state in state["sources"].items():
            self.sources[name] = SOURCES[name]()
            self.sources[name].load_state(source_state)
        return self

    def get_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.fusion.case_graph import PerImageHead

        args = self.config.task, self.sources, self.weights, self.prior, self._map_shape
        return self.images.get_layers() + ([PerImageHead(*args)] if self.step else [])

    def get_export_layers(self) -> list[Any]:
        from medswarm.experiment.pipeline.fusion.case_graph import CaseGraph

        args = self.config.task, self.sources, self.weights, self.prior, self._map_shape
        return [CaseGraph(self.images.get_layers(), self.uses_areas, self.size_scaling, *args)]

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        """`input` holds all images of one case, with a volume's slices in order."""
        description = self.images.describe_input(channel_count)
        inputs = {"input": [None, *description["shape"]]}
        if self.uses_areas:
            inputs["areas"] = [None]
        if self.size_scaling.power:
            inputs[FIELD_INPUT] = [None]
            description |= self.size_scaling.describe_input(self.config)
        if isinstance(view_source := self.sources.get(ViewMeans.name), ViewMeans):
            inputs["view_indices"], description["views"] = [None], view_source.views
        for name, source in self._named_sources.items():
            inputs[name] = [1, len(source.names)]
            description[name] = {k: v for k, v in source.to_state().items() if k not in _MODEL_KEYS}
        return description | {"inputs": inputs, "answers": "one case at a time"}

    @property
    def stores_training_rows(self) -> bool:
        return bool(self.base and self.base.stores_training_rows)


def _predict_case_logits(classifier: Classifier, samples: Samples, rows: np.ndarray) -> np.ndarray:
    means = samples.get_cases(rows).compute_mean(classifier.predict_outputs(samples, rows))
    return samples.task.compute_logits(means, np)
