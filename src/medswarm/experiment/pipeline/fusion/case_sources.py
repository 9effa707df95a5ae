"""The feature sources of a case-level linear model: images, lesion measures and clinical data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from medswarm.data.cases import Cases
from medswarm.data.encoding import TableEncoder, check_categories
from medswarm.data.tables.cells import make_text_key
from medswarm.errors import DataError, format_list
from medswarm.evaluation.formatting import quote_names
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.stage import FeatureStep
from medswarm.models.fusion.bag_linear_model import (
    INVERSE_TEMPERATURE,
    BagLinearModel,
    Bags,
    fit_bag_linear_model,
)
from medswarm.progress import emit_diagnostic

_IDENTITY = (0.0, 1.0)


@dataclass
class CaseFeatures:
    """The features of a set of cases. Image features are extracted once for all sources."""

    config: Config
    samples: Samples
    cases: Cases
    step: FeatureStep | None

    @cached_property
    def features_and_maps(self) -> np.ndarray:
        assert self.step is not None
        return self.step.transform_with_maps(self.samples, self.cases.rows)

    @property
    def features(self) -> np.ndarray:
        assert self.step is not None
        return self.features_and_maps[:, : len(self.step.names)]

    @cached_property
    def measures(self) -> tuple[np.ndarray, list[str]]:
        """The lesion measures of every case in the cohort, and their names."""
        from medswarm.data.features.lesion_table import measure_lesions

        samples, settings = self.samples, self.config.data
        return measure_lesions(samples.cohort, settings, samples.case_keys, samples.channels)

    @property
    def areas(self) -> np.ndarray | None:
        areas = self.samples.get_images(self.config).mask_areas if self.config.uses_masks else None
        return None if areas is None else np.maximum(areas[self.cases.rows], 1).astype(float)


class FitOptions(NamedTuple):
    context: FitContext
    repeats: list[list[np.ndarray]]  # each is a list of validation masks that partition the cases
    component_count: int


@dataclass
class Source:
    name: ClassVar[str]
    title: ClassVar[str]  # shown in the report
    kind: ClassVar[str] = "images"  # sources of one kind are redundant, so they share a weight
    input_name: ClassVar[str] = "images"  # in the exported graph
    uses_areas: ClassVar[bool] = False  # whether slices are weighted by mask area
    has_ablation: ClassVar[bool] = False  # the report scores the model with and without it
    reads_maps: ClassVar[bool] = False  # its input is the feature maps, not the pooled features

    model: BagLinearModel = field(init=False, repr=False)
    names: list[str] = field(default_factory=list)  # feature names; empty for image features
    output_scale: tuple[float, float] = _IDENTITY  # the offset and scale of the model's logits

    def describe_features(self, config: Config) -> str:
        """Return the report's phrase for its features, or "" if they are the image features."""
        return ""

    def fit_encoder(self, inputs: CaseFeatures) -> None:
        """Fit the feature encoding on the training cases."""

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        raise NotImplementedError

    def fit(self, inputs: CaseFeatures, targets: np.ndarray, options: FitOptions) -> np.ndarray:
        """Fit the model to `targets`, and return each case's out-of-fold logits."""
        task = inputs.samples.task
        offset, scale = self.output_scale = task.get_target_scale(targets)
        logits = self.fit_model(inputs, task.standardize_targets(targets, offset, scale), options)
        if task.has_relative_outputs:
            self.output_scale = (-float(self.predict_logits(inputs).mean()), scale)
        return offset + scale * logits

    def fit_model(
        self, inputs: CaseFeatures, targets: np.ndarray, options: FitOptions
    ) -> np.ndarray:
        """Like `fit`, for standardised `targets`."""
        arguments = (targets, options.repeats, options.component_count, options.context.seed)
        bags = self.build_bags(inputs)
        self.model, logits = fit_bag_linear_model(bags, inputs.samples.task, *arguments)
        return logits

    def predict_logits(self, inputs: CaseFeatures) -> np.ndarray:
        return self.scale_logits(self.model(self.build_bags(inputs)))

    def scale_logits(self, logits: Any) -> Any:
        """Map the model's `logits`, an array or a tensor, to the unit of the targets."""
        return self.output_scale[0] + self.output_scale[1] * logits

    def create_torch_model(self) -> Any:
        """Return the model for `compute_case_logits` and `compute_image_scores`."""
        import torch

        state = self.model.to_state().items()
        return BagLinearModel.from_state(
            {k: torch.tensor(v, dtype=torch.float64) for k, v in state}
        )

    def compute_case_logits(self, model: Any, values: Any, areas: Any) -> Any:
        """Map one case's input tensor to [1, K]: `predict_logits` for the exported graph."""
        scores = model.compute_row_logits(self.pool_case(values.double(), areas))
        count = scores.new_ones(scores.shape).sum(0)
        pooled = ((INVERSE_TEMPERATURE * scores).logsumexp(0) - count.log()) / INVERSE_TEMPERATURE
        return self.scale_logits(pooled[None])

    def compute_image_scores(self, model: Any, features: Any, block: int) -> Any:
        """Return each image's contribution to the logits, as the model's input block `block`."""
        from torch.nn.functional import pad

        start = block * features.shape[1]
        padding = (start, len(model.mean) - start - features.shape[1])
        rows = pad(features, padding, value=float("nan")).double()
        return self.output_scale[1] * (model.compute_row_logits(rows) - model.offsets)

    def pool_case(self, values: Any, areas: Any) -> Any:
        """Map one case's input tensor to its bag: `build_bags` for the exported graph."""
        return values

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        """Raise if `samples` do not match the training data."""

    def to_state(self) -> dict[str, Any]:
        state = {"evidence": self.model.to_state(), "names": self.names}
        is_scaled = self.output_scale != _IDENTITY
        return state | ({"output_scale": list(self.output_scale)} if is_scaled else {})

    def load_state(self, state: dict[str, Any]) -> None:
        self.model, self.names = self.restore_model(state["evidence"]), state["names"]
        offset, scale = state.get("output_scale", _IDENTITY)
        self.output_scale = offset, scale

    def restore_model(self, state: dict[str, Any]) -> Any:
        return BagLinearModel.from_state(state)


class MeanSource(Source):
    """The mean over a case's images. With ground-truth masks, it is weighted by lesion area."""

    name = "mean"
    title = "Images, averaged over each case"
    uses_areas = True

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        return Bags.from_rows(inputs.cases.compute_mean(inputs.features, inputs.areas))

    def pool_case(self, values: Any, areas: Any) -> Any:
        return values.mean(0)[None] if areas is None else (areas @ values / areas.sum())[None]


class MaxSource(Source):
    name = "max"
    title = "Images, by their maximum over each case"

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        order, starts = inputs.cases.segments
        return Bags.from_rows(np.maximum.reduceat(inputs.features[order], starts))

    def pool_case(self, values: Any, areas: Any) -> Any:
        return values.amax(0)[None]


class AttentionSource(Source):
    name = "attention"
    title = "Images, weighted by attention"

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        return Bags(
            inputs.features[inputs.cases.segments[0]], np.bincount(inputs.cases.case_indices)
        )


class ViewSource(Source):
    name = input_name = "views"
    title = "Images, as projections of each volume"

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        from medswarm.experiment.pipeline.fusion.volume_views import extract_view_features

        return Bags.from_rows(extract_view_features(inputs.step, inputs.samples, inputs.cases.rows))


class ViewMeans(Source):
    """One block of features per value of `data.view`: the mean over a case's images of that view.

    The block of a missing view is NaN, which the linear model imputes with the training mean.
    """

    name = input_name = "view_means"
    title = "Images, averaged over each view"
    uses_areas = True

    views: list[str]

    def describe_features(self, config: Config) -> str:
        return "the mean features of each view, with the training mean for a missing view"

    def fit_encoder(self, inputs: CaseFeatures) -> None:
        spellings = sorted(set(_get_views(inputs.samples)[inputs.cases.rows]) - {""}, reverse=True)
        self.views = sorted({make_text_key(view): view for view in spellings}.values()) or [""]

    def encode_views(self, views: Iterable[str]) -> np.ndarray:
        """Return the index of each of `views`, or -1 for one that training lacked."""
        indices = {make_text_key(view): index for index, view in enumerate(self.views)}
        return np.array([indices.get(make_text_key(view), -1) for view in views])

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        indices = self.encode_views(_get_views(inputs.samples)[inputs.cases.rows])
        areas = 1.0 if inputs.areas is None else inputs.areas
        weights = (areas * (indices == index) for index in range(len(self.views)))
        with np.errstate(invalid="ignore"):
            means = [inputs.cases.compute_mean(inputs.features, row) for row in weights]
        return Bags.from_rows(np.hstack(means))

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        views = _get_views(samples)
        is_unknown = np.all([peer.encode_views(views) < 0 for peer in peers], 0)
        if count := int(is_unknown.sum()):
            message = (
                f"{count} image(s) have a view other than {format_list(self.views)}: "
                f"{format_list(view or 'blank' for view in sorted(set(views[is_unknown])))}. "
                "They are pooled without a view."
            )
            emit_diagnostic("unknown_views", message, "See data.view and data.filter.")

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"views": self.views}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.views = state["views"]


def _get_views(samples: Samples) -> np.ndarray:
    if "view" not in samples.cohort.samples:
        raise DataError(
            f"The model needs the view of each image, and {samples.cohort.path} has no such "
            "column: use a manifest or --data.labels, and name the column with --data.view."
        )
    return samples.cohort.samples["view"].to_numpy()


class MeasureSource(Source):
    name = kind = input_name = "measures"
    title = "Lesion measures"

    def describe_features(self, config: Config) -> str:
        kind = "estimated" if config.data.estimates_masks else "true"
        return f"the size, position, shape and intensities of each lesion's {kind} mask"

    def fit_encoder(self, inputs: CaseFeatures) -> None:
        self.names = inputs.measures[1]

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        return Bags.from_rows(inputs.measures[0][inputs.samples.case_keys[inputs.cases.first_rows]])


class ClinicalSource(Source):
    name = kind = input_name = "clinical"
    title = "Clinical data"
    has_ablation = True

    encoder: TableEncoder

    def describe_features(self, config: Config) -> str:
        return f"the clinical columns ({quote_names(config.data.clinical)})"

    def fit_encoder(self, inputs: CaseFeatures) -> None:
        self.encoder = TableEncoder.fit(_get_clinical(inputs.samples, inputs.cases.first_rows))
        self.names = self.encoder.feature_names

    def build_bags(self, inputs: CaseFeatures) -> Bags:
        features = self.encoder.transform(_get_clinical(inputs.samples, inputs.cases.rows))
        return Bags.from_rows(inputs.cases.compute_mean(features))

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        first_rows = samples.get_cases(np.arange(len(samples))).first_rows
        encoders = [peer.encoder for peer in peers]
        check_categories(_get_clinical(samples, first_rows), encoders, samples.cohort.path)

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"encoding": self.encoder.to_state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.encoder = TableEncoder.from_state(state["encoding"])


def _get_clinical(samples: Samples, rows: np.ndarray) -> Any:
    assert samples.cohort.clinical is not None
    return samples.cohort.clinical.iloc[rows]


def fuse_logits[K](logits: dict[K, Any], weights: dict[K, float], prior: Any, start: Any) -> Any:
    """Return `start` plus each source's weighted difference from the `prior` logits."""
    return sum((weights[name] * (values - prior) for name, values in logits.items()), start)


BASE = "classifier"  # the source name of the recipe's image classifier
