"""Network stages: the end-to-end classifier and the feature extractor."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from timeit import repeat
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from medswarm.data.cache.array_cache import ArraySpec, get_cached_array, hash_content, is_cached
from medswarm.data.modules.batches import get_inference_batch_size, iterate_image_batches
from medswarm.data.prepared import PreparedImages
from medswarm.experiment.config.run_config import Config, list_section_settings
from medswarm.experiment.pipeline import network_description as description
from medswarm.experiment.pipeline.cost import Cost, estimate_caching_seconds
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.head_timing import RandomFeatures
from medswarm.experiment.pipeline.network_factory import create_network, restore_network
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.stage import FeatureStep, Stage
from medswarm.imaging.augmentation.settings import AugmentSettings
from medswarm.models.hardware import (
    autocast_bf16,
    move_module,
    resolve_network_device,
    run_in_micro_batches,
    uses_bf16,
)
from medswarm.models.network.image_network import FeatureExtractor, ImageNetwork, NetworkEnsemble
from medswarm.models.training.coroutine import call_on_scheduler_thread
from medswarm.progress import open_progress_bar
from medswarm.seeds import derive_seed

_ALBUMENTATIONS_REASON = "augment.albumentations replaces the policy"
_CLASS_SETTINGS = ("train.balance", "train.label_smoothing")
_CENTRING_ROW_COUNT = 512  # training images whose mean risk is subtracted


def _uses_bf16_inference(config: Config) -> bool:
    """A CPU predicts in float32, so that its output does not depend on the instruction set."""
    device = resolve_network_device(config.device)
    return device.type == "cuda" and uses_bf16(config.train.precision, device)


def open_inference_precision(config: Config) -> AbstractContextManager[object]:
    device = resolve_network_device(config.device)
    return autocast_bf16(device) if _uses_bf16_inference(config) else nullcontext()


def get_precision_key(config: Config) -> str:
    """Return the part of a cache key that identifies the arithmetic of `run_batches`."""
    return resolve_network_device(config.device).type + "-bf16" * _uses_bf16_inference(config)


def run_batches(
    function: Callable[[Tensor], Tensor],
    config: Config,
    dataset: PreparedImages,
    rows: np.ndarray,
    augment: AugmentSettings | None = None,
    seed: int = 0,
) -> Iterator[np.ndarray]:
    device = resolve_network_device(config.device)
    batch_size = get_inference_batch_size(len(rows), dataset.pixels.shape[-1], device)

    @torch.inference_mode()
    def compute_batch(images: Tensor, start: int) -> np.ndarray:
        with open_inference_precision(config):
            outputs = run_in_micro_batches(function, images)
        return outputs[: len(rows) - start].float().cpu().numpy()

    options: dict[str, Any] = {"colour": dataset.colour, "pad": device.type == "cuda"}
    batches = iterate_image_batches(
        dataset.pixels, rows, batch_size, device, augment, seed, **options
    )
    with open_progress_bar("images", len(rows)) as advance:
        for index, images in enumerate(batches):
            outputs = call_on_scheduler_thread(partial(compute_batch, images, index * batch_size))
            advance(len(outputs))
            yield outputs


@dataclass
class _BackboneStage(Stage):
    uses_backbone = True

    def _get_training_settings(self) -> set[str]:
        keys = list_section_settings("model") | list_section_settings("train")
        return keys.difference(self._get_class_reasons()) | self._get_augment_settings()

    def _get_class_reasons(self) -> dict[str, str]:
        """Return the unused settings of a task without classes, with the reason."""
        task = self.config.task
        names = () if task.has_classes else _CLASS_SETTINGS
        return dict.fromkeys(names, f"{task.name} has no classes")

    def _get_augment_settings(self) -> set[str]:
        keys = () if self.config.augment.albumentations else ("policy", "strength")
        return {f"augment.{key}" for key in ("albumentations", *keys)}

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        shape = [channel_count, self.config.data.size, self.config.data.size]
        preparation = self.config.preparation | {"channel_count": channel_count}
        return {"input": "image in 0..1", "shape": shape, "preparation": preparation}


@dataclass
class NetworkClassifier(_BackboneStage, Classifier):
    trains_network = True

    ensemble: NetworkEnsemble = field(init=False, repr=False)

    def get_used_settings(self) -> set[str]:
        return self._get_training_settings()

    def get_unused_reasons(self) -> dict[str, str]:
        reason = "the network is the classifier, and only another head.name works on features"
        names = ("head", "select", "features", "augment.copies")
        reasons = dict.fromkeys(names, reason) | {"augment": _ALBUMENTATIONS_REASON}
        return reasons | self._get_class_reasons()

    def describe(self) -> Iterator[str]:
        has_classes = self.config.task.has_classes
        noun, outputs = ("classifier", "probabilities") if has_classes else ("model", "outputs")
        yield description.cite_backbone(f"The {noun} was {{}}.", self.config)
        yield from description.describe_training(self.config)
        if (member_count := self.config.train.members) > 1:
            yield f"The {outputs} of {member_count} such networks were averaged."
        if self.config.train.flips:
            yield "Each prediction was averaged with that of the mirrored image."

    def fit(self, context: FitContext) -> Self:
        from medswarm.experiment.pipeline.network_training import get_target_scale, train_networks

        self._set_networks(train_networks(context, context.config.train.members))
        task, samples = self.config.task, context.samples
        if task.has_relative_outputs:
            rng = np.random.default_rng(context.seed)
            rows = rng.permutation(samples.get_cases(context.train).sample_equally(rng))
            mean = self.predict_outputs(samples, np.sort(rows[:_CENTRING_ROW_COUNT])).mean()
            self.ensemble.output_scale = [-float(mean), 1.0]
        elif not task.has_classes:
            self.ensemble.output_scale = list(get_target_scale(context))
        return self

    def estimate_cost(self, context: FitContext) -> Cost:
        from medswarm.experiment.pipeline.network_training import estimate_training

        output_count = (len(context.samples) - len(context.train)) * (1 + self.config.train.flips)
        return estimate_training(context, self.config.train.members, output_count)[0]

    def _set_networks(self, networks: list[ImageNetwork]) -> Self:
        self.ensemble = NetworkEnsemble(networks, self.config.train.flips, self.config.task)
        return self

    def _run_ensemble(self, function: Any, samples: Samples, rows: np.ndarray) -> np.ndarray:
        move_module(self.ensemble, resolve_network_device(self.config.device))
        images = samples.get_images(self.config)
        return np.concatenate(list(run_batches(function, self.config, images, rows)))

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        return self._run_ensemble(self.ensemble, samples, rows)

    def compute_embeddings(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        """Return the concatenated inputs of each network's last layer."""
        values = self._run_ensemble(self.ensemble.features, samples, rows)
        return values, [f"cnn_{index}" for index in range(values.shape[1])]

    def to_state(self) -> dict[str, Any]:
        state = {"networks": [network.state_dict() for network in self.ensemble.networks]}
        output_scale = self.ensemble.output_scale
        return state | ({"output_scale": output_scale} if output_scale else {})

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        restore = partial(restore_network, self.config, logit_count=logit_count)
        self._set_networks(list(map(restore, state["networks"])))
        self.ensemble.output_scale = state.get("output_scale")
        return self

    def get_layers(self) -> list[nn.Module]:
        return [self.ensemble]


@dataclass
class CnnFeatures(_BackboneStage, FeatureStep):
    """Pooled features of a backbone that is frozen, or first fine-tuned on the training rows."""

    typical_feature_count = 1000

    network: ImageNetwork = field(init=False, repr=False)
    caches_all_rows: bool = False  # set by `fit`: a run needs the features of every sample

    @property
    def trains_network(self) -> bool:
        return self.config.features.finetune

    def get_used_settings(self) -> set[str]:
        used_keys = {"features.method", "features.finetune", "augment.copies"}
        if self.trains_network:
            return used_keys | self._get_training_settings() - {"train.members", "train.flips"}
        used_keys |= {"model.backbone", "model.pretrained", "model.pooling", "model.depth"}
        used_keys |= {"model.args", "model.mean", "model.std", "model.size", "train.precision"}
        used_keys |= set() if self.config.model.pretrained else {"model.init"}
        return used_keys | self._get_augment_settings() if self.copy_count > 1 else used_keys

    def get_unused_reasons(self) -> dict[str, str]:
        frozen_reason = "features.finetune is false, so no network is trained"
        uses_augmentation = self.trains_network or self.copy_count > 1
        return {
            "features": "features.method is cnn",
            "model": frozen_reason,
            "train": "only head.name network uses it" if self.trains_network else frozen_reason,
            "augment": _ALBUMENTATIONS_REASON if uses_augmentation else "augment.copies is 1",
            **self._get_class_reasons(),
        }

    def describe(self) -> Iterator[str]:
        state = "fine-tuned" if self.trains_network else "frozen"
        yield description.cite_backbone(f"Features came from {{}} and {state}.", self.config)
        if self.trains_network:
            yield from description.describe_training(self.config)
        if self.copy_count > 1:
            augmentation = description.describe_augmentation(self.config)
            yield f"Training images were augmented {self.copy_count}-fold ({augmentation})."

    def prepare(self, context: FitContext) -> None:
        if not self.trains_network:
            self.fit(context)
            for copy in range(self.copy_count):
                self.transform(context.samples, context.train[:1], copy)

    def fit(self, context: FitContext) -> Self:
        config = self.config
        if self.trains_network:
            from medswarm.experiment.pipeline.network_training import train_networks

            return self._set_network(train_networks(replace(context, monitor=None), 1)[0])
        channel_count = context.samples.get_images(config).pixels.shape[1]
        network = create_network(config, config.seed, channel_count, 0, weights=context.weights)
        self.caches_all_rows = True
        return self._set_network(network.eval())

    @cached_property
    def frozen_key(self) -> str:
        """The cache key of a frozen backbone, whose features all folds and runs share."""
        model = self.config.model
        tensors = (tensor.cpu().numpy().tobytes() for tensor in self.network.state_dict().values())
        options = [*model.args.items(), *filter(None, [model.size])]
        return hash_content(model.backbone, model.pooling, *options, *tensors)

    def _set_network(self, network: ImageNetwork) -> Self:
        self.network, self.names = network, [f"cnn_{i}" for i in range(network.feature_count)]
        vars(self).pop("frozen_key", None)
        return self

    @property
    def copy_count(self) -> int:
        return self.config.augment.copies

    def transform(self, samples: Samples, rows: np.ndarray, copy: int = 0) -> np.ndarray:
        """Return the features of the images or, for `copy` above 0, of an augmented version."""
        if samples.use_cache and not self.trains_network:
            spec = self._build_spec(samples, copy)
            if self.caches_all_rows or len(rows) == len(samples) or is_cached(spec):
                return get_cached_array(*spec)[rows]
        return np.concatenate(list(self._iter_blocks(samples, rows, copy)))

    def _get_augmentation(self, copy: int) -> tuple[AugmentSettings | None, int]:
        """Return the augmentation of a copy, and its seed."""
        config = self.config
        return (config.augment, derive_seed(config.seed, "copy", copy)) if copy else (None, 0)

    def _iter_blocks(self, samples: Samples, rows: np.ndarray, copy: int) -> Iterator[np.ndarray]:
        features = move_module(self.get_layers()[0], resolve_network_device(self.config.device))
        images = samples.get_images(self.config)
        return run_batches(features, self.config, images, rows, *self._get_augmentation(copy))

    def _build_spec(self, samples: Samples, copy: int) -> ArraySpec:
        """Return the cache entry of a frozen backbone's features for all samples."""
        config, images = self.config, samples.get_images(self.config)
        augment, seed = self._get_augmentation(copy)
        augment_key = (_get_augment_key(augment), images.colour) if augment else ""
        key = hash_content(
            images.key, self.frozen_key, get_precision_key(config), augment_key, seed
        )
        blocks = partial(self._iter_blocks, samples, np.arange(len(samples)), copy)
        return ArraySpec(key, (len(samples), self.network.feature_count), np.float32, blocks)

    def estimate_extraction(self, context: FitContext) -> tuple[Cost, FeatureStep]:
        if self.trains_network:
            from medswarm.experiment.pipeline.network_training import estimate_training

            output_count = len(context.samples) + self.copy_count * len(context.train)
            cost, network = estimate_training(context, 1, output_count)
            self._set_network(network)
        else:
            import_seconds, fit_seconds = repeat(partial(self.fit, context), repeat=2, number=1)
            spec = self._build_spec(context.samples, self.copy_count - 1)
            shared_seconds = import_seconds + self.copy_count * estimate_caching_seconds(spec)
            # Pretrained weights are stored once per run, and not in each model.
            model_bytes = sum(tensor.nbytes for tensor in self.network.parameters())
            cost = Cost(fit_seconds, 0, shared_seconds, 0 if context.weights else model_bytes)
        return cost, RandomFeatures(self.config, self.copy_count, names=self.names)

    def to_state(self) -> dict[str, Any]:
        return {"network": self.network.state_dict()}

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        logit_count *= self.trains_network
        return self._set_network(restore_network(self.config, state["network"], logit_count))

    def get_layers(self) -> list[nn.Module]:
        return [FeatureExtractor(self.network)]

    def create_swarm_module(self, data: Any, estimator: Any) -> Any:
        from medswarm.models.swarm.paper_modules import CnnRmoModule

        return CnnRmoModule(FeatureExtractor(self.network), data, estimator)


def _get_augment_key(augmentation: AugmentSettings) -> str:
    """Return the cache key of `augmentation`. A pipeline file is keyed by its content."""
    source = augmentation.albumentations
    if source is None:
        return repr((sorted(augmentation.steps), augmentation.strength))
    return source if source == "standard" else hash_content(Path(source).read_bytes())
