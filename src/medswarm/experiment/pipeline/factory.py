"""Builds the stages of a config, and finds the settings that they do not use."""

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING

from medswarm.data.settings.pixel_settings import PixelSettings
from medswarm.errors import ConfigError
from medswarm.experiment.config.candidates import build_candidate_configs
from medswarm.experiment.config.run_config import SETTINGS, Config
from medswarm.experiment.pipeline.feature_steps import HandcraftedFeatures, TableFeatures
from medswarm.experiment.pipeline.mask_provider import MaskProvider
from medswarm.experiment.pipeline.matrix import MatrixClassifier
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.experiment.pipeline.size_scaled import SizeScaledRegressor
from medswarm.experiment.pipeline.size_scaling import may_scale_by_size
from medswarm.experiment.pipeline.stage import FeatureStep
from medswarm.models.heads import create_head

if TYPE_CHECKING:
    from medswarm.experiment.pipeline.fusion.fused import FusedClassifier

_STAGE_SECTIONS = ("augment.", "segmenter.", "features.", "select.", "model.", "head.", "train.")
_IMAGE_SETTINGS = [f"data.{field.name}" for field in fields(PixelSettings)]
# The pipeline itself uses these, regardless of its stages.
_COMMON_KEYS = {"head.name", "train.final"}


def build_classifier(config: Config, is_table: bool) -> Classifier:
    """Return the unfitted classifier. Network stages are imported lazily, since torch is slow."""
    if not config.data.estimates_masks:
        return _build_fused_classifier(config, is_table)
    if is_table:
        raise ConfigError(f"data.mask_source needs images, but {config.data.path} is a table.")
    from medswarm.experiment.pipeline.masks.masked_classifier import MaskedClassifier

    inner_config = config
    if config.features.method != "cnn":  # the provider's mask is the lesion
        region = config.features.region.replace("lesion", "mask")
        inner_config = config.with_overrides({"features.region": region})
    inner = _build_fused_classifier(inner_config, is_table)
    return MaskedClassifier(config, inner, _create_mask_provider(config))


def _create_mask_provider(config: Config) -> MaskProvider:
    from medswarm.experiment.pipeline.masks.clustering import ClusteringProvider

    if config.data.mask_source == ClusteringProvider.name:
        return ClusteringProvider(config)
    from medswarm.experiment.pipeline.masks.learned import LearnedProvider

    return LearnedProvider(config)


def _build_fused_classifier(config: Config, is_table: bool) -> Classifier:
    """Return the classifier of the samples, fused with any other sources of each case."""
    head, extra_sources = create_head(config.head), ["measures"] * config.data.measures
    extra_sources += ["clinical"] * bool(config.data.clinical)
    if is_table and (head.is_backbone or head.pools_cases or extra_sources):
        raise ConfigError(
            f"{config.data.path} is a table, and these settings of {config.recipe} need images: "
            "use a recipe such as auto or rmo-nn."
        )
    if not (head.pools_cases or extra_sources):
        return _build_sample_classifier(config, is_table)
    if not (configs := build_candidate_configs(config)):
        return _build_case_classifier(config, extra_sources)
    from medswarm.experiment.pipeline.portfolio.classifier import PortfolioClassifier

    candidates = {
        name: _build_case_classifier(entry, [] if index else extra_sources)
        for index, (name, entry) in enumerate(configs.items())
    }
    return PortfolioClassifier(config, candidates)


def _build_case_classifier(config: Config, extra_sources: list[str]) -> "FusedClassifier":
    from medswarm.experiment.pipeline.fusion.fused import FusedClassifier

    if not create_head(config.head).pools_cases:
        base = _build_sample_classifier(config, is_table=False)
        return FusedClassifier(config, base, None, extra_sources)
    step, poolings = create_feature_step(config, is_table=False), config.head.poolings
    if not poolings or ("views" in poolings and not step.uses_backbone):
        raise ConfigError("head.poolings needs an entry, and views needs features.method cnn.")
    if "spatial" in poolings:
        step = _create_map_step(config, step)
    view_sources = ["view_means"] * bool(config.data.view)
    return FusedClassifier(config, None, step, [*poolings, *view_sources, *extra_sources])


def _create_map_step(config: Config, step: FeatureStep) -> FeatureStep:
    from medswarm.models.network.architecture import get_capabilities

    model = config.model
    has_tokens = step.uses_backbone and model.pooling == "layers"
    has_tokens = has_tokens and get_capabilities(model.backbone, model.args).block_count > 0
    if not (has_tokens and config.task.may_be_size) or step.trains_network:
        raise ConfigError(
            "head.poolings spatial needs data.task regression, and a frozen vision transformer "
            "with model.pooling layers."
        )
    from medswarm.experiment.pipeline.fusion.feature_maps import CnnFeatureMaps

    return CnnFeatureMaps(config)


def _build_sample_classifier(config: Config, is_table: bool) -> Classifier:
    classifier = _build_unscaled_classifier(config, is_table)
    if is_table or not may_scale_by_size(config):
        return classifier
    # The probe is frozen, and attention pooling needs training.
    changes: dict[str, bool | str] = {"features.finetune": False}
    changes |= {"model.pooling": "mean"} if config.model.pooling == "attention" else {}
    probe = create_feature_step(config.with_overrides(changes), is_table)
    return SizeScaledRegressor(config, classifier, probe)


def _build_unscaled_classifier(config: Config, is_table: bool) -> Classifier:
    if not create_head(config.head).is_backbone:
        return MatrixClassifier(config, create_feature_step(config, is_table))
    from medswarm.experiment.pipeline.network_stages import NetworkClassifier

    return NetworkClassifier(config)


def create_feature_step(config: Config, is_table: bool) -> FeatureStep:
    if is_table:
        return TableFeatures(config)
    if config.features.method != "cnn":
        return HandcraftedFeatures(config)
    from medswarm.experiment.pipeline.network_stages import CnnFeatures

    return CnnFeatures(config)


def find_unused_settings(configs: Iterable[Config], is_table: bool) -> dict[str, str]:
    """Map each stage setting that none of `configs` uses to the first config's reason."""
    classifiers = [build_classifier(config, is_table) for config in configs]
    used_keys = _COMMON_KEYS.union(*(classifier.get_used_settings() for classifier in classifiers))
    used_keys |= {"train.logger"} if is_table else set()  # the run logs, and no stage
    reasons = {"segmenter": "data.mask_source is ground_truth"}
    reasons |= classifiers[0].get_unused_reasons()
    return {
        name: reasons.get(name) or reasons.get(name.partition(".")[0], "no stage reads it")
        for name in SETTINGS
        if name.startswith(_STAGE_SECTIONS) and name not in used_keys
    } | dict.fromkeys(_IMAGE_SETTINGS if is_table else (), "the data is a table")
