"""The interface of the last stage, which maps samples to the task's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from medswarm.data.encoding import TableEncoder
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.feature_pipeline import FeaturePipeline
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.size_scaling import SizeScaling
from medswarm.experiment.pipeline.stage import Stage
from medswarm.models.fitted import Linear

if TYPE_CHECKING:
    from medswarm.experiment.pipeline.mask_provider import MaskProvider

# A predict function, its input matrix, and the column names.
NamedFeatures = tuple[Any, np.ndarray, list[str]]


class LinearTableModel(NamedTuple):
    """A model that is linear in a table's columns, so the report can list its coefficients."""

    encoder: TableEncoder
    columns: FeaturePipeline
    head: Linear


@dataclass
class Classifier(Stage):
    """Maps samples to the outputs of `config.task`."""

    predicts_cases: ClassVar[bool] = False  # each sample gets the prediction of its case

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def list_members(self) -> list[Classifier]:
        """Return the fitted classifiers that it averages, or itself."""
        return [self]

    def can_share_generations(self, samples: Samples) -> bool:
        """Return whether its folds are faster in lockstep, since they train small swarms."""
        return False

    def provides_out_of_fold_outputs(self, context: FitContext) -> bool:
        """Return whether `fit(context)` cross-validates, so that a decision needs no inner fits."""
        return False

    def get_out_of_fold_outputs(self) -> np.ndarray | None:
        """Return the outputs of `context.train`, each from a fit without that row's group.

        A row that no inner fold held out is NaN.
        """
        return None

    def estimate_cost(self, context: FitContext) -> Cost:
        """Estimate the cost of fitting `job` and predicting held-out rows, from a small sample."""
        raise NotImplementedError

    def build_ablations(self, context: FitContext) -> dict[str, Classifier]:
        """Return ablated classifiers, fitted on the same rows, that the report compares with it."""
        return {}

    @property
    def mask_provider(self) -> MaskProvider | None:
        """The stage that estimates the masks, unless they are the ground truth."""
        return None

    def get_input_pixels(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """Return the prepared images [rows, C, H, W] as this classifier receives them."""
        return samples.get_images(self.config).pixels[rows]

    @property
    def size_scaling(self) -> SizeScaling:
        """How its outputs depend on the images' field of view."""
        return SizeScaling()

    def drop_clinical(self) -> Classifier:
        """Return the part of the fitted classifier that needs no clinical columns."""
        return self

    @property
    def candidate_feature_count(self) -> int | None:
        """The number of features before selection, if one head reads one feature matrix."""
        return None

    @property
    def linear_table_model(self) -> LinearTableModel | None:
        return None

    @property
    def has_named_features(self) -> bool:
        """Whether it uses named features, such as clinical columns, in addition to images."""
        return False

    def get_named_features(self, samples: Samples, rows: np.ndarray) -> NamedFeatures:
        """Return a predict function, its input matrix and the column names, for importances."""
        raise NotImplementedError

    @property
    def stores_training_rows(self) -> bool:
        return False
