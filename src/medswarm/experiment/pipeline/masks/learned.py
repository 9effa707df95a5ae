"""The learned mask provider: cross-fitted decoders on a frozen backbone's cached tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from medswarm.data.cache.array_cache import ArraySpec, get_cached_array, hash_content, is_cached
from medswarm.errors import ConfigError, DataError
from medswarm.experiment.pipeline.cost import Cost, RateTimer, estimate_caching_seconds
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.mask_provider import (
    MaskProvider,
    read_true_maps,
)
from medswarm.experiment.pipeline.masks.clustering import ClusteringProvider
from medswarm.experiment.pipeline.masks.cross_fitting import list_member_rows
from medswarm.experiment.pipeline.masks.token_cache import TokenCache
from medswarm.experiment.pipeline.samples import Samples
from medswarm.imaging.segmentation.probabilities import convert_probabilities_to_map
from medswarm.models.hardware import resolve_network_device
from medswarm.models.network.architecture import get_capabilities
from medswarm.models.network.backbones import fetch_weights, serialize_weights
from medswarm.models.network.image_network import use_seed
from medswarm.models.network.pretrained.sources import read_checkpoint
from medswarm.models.segmentation.network import (
    MAP_SCALE,
    WINDOW_SCALE,
    Decoder,
    Segmenter,
    TokenExtractor,
)
from medswarm.models.segmentation.training import (
    BATCH_SIZE,
    DecoderInputs,
    create_decoder,
    create_decoder_spec,
)
from medswarm.models.segmentation.windows import paste_windows
from medswarm.models.settings import ModelSettings
from medswarm.models.training.coroutine import call_on_scheduler_thread
from medswarm.models.training.scheduler import fit_many
from medswarm.models.training.spec import FitSpec
from medswarm.progress import open_progress_bar
from medswarm.seeds import derive_seed

_DEFAULT_EPOCHS, _DEFAULT_STEP_RANGE = 6, (1200, 2400)
_INFERENCE_BATCH_SIZES = {"cpu": 16, "mps": 64, "cuda": 256}


@dataclass
class LearnedProvider(MaskProvider):
    """A training image gets its mask from the decoders that were trained without its patient.

    Trained decoders are cached by content, so folds, trials and resumed runs share them.
    """

    name = "predicted"
    resize = "stretch"

    extractor: TokenExtractor = field(init=False, repr=False)
    decoders: list[Decoder] = field(init=False, repr=False)
    _extractor_key: str = field(init=False, repr=False)
    # The training cohort, and the rows of each decoder.
    _training: tuple[Samples, list[np.ndarray]] | None = field(default=None, repr=False)

    @property
    def _source(self) -> bool | str:
        source = self.config.segmenter.pretrained
        return bool(self.config.model.pretrained) if source is None else source

    @property
    def image_size(self) -> int:
        return WINDOW_SCALE * self.config.segmenter.size

    def get_used_settings(self) -> set[str]:
        names = {f"segmenter.{name}" for name in vars(self.config.segmenter)}
        names |= {"train.cuda_graphs", "train.precision"}
        return names | ({"model.pretrained"} if self.config.segmenter.pretrained is None else set())

    def describe(self) -> Iterator[str]:
        settings, state = self.config.segmenter, "pretrained" if self._source else "untrained"
        yield (
            "Lesion masks were predicted by convolutional decoders on the tokens of a frozen, "
            f"{state} {settings.backbone} at {settings.size} pixels, which were trained with "
            "cross-entropy and Dice loss on the masks of the training fold. A second pass "
            "segmented an enlarged window around the lesion that the first had located."
        )
        yield (
            "Each training patient's mask came from decoders that were trained without that "
            "patient, and each held-out patient's from the mean of the fold's decoders."
        )

    @property
    def weights_name(self) -> str | None:
        model, backbone = self.config.model, self.config.segmenter.backbone
        if self._source is True and model.pretrained is True and not model.args:
            return backbone  # the classifier's file, if it has the same backbone
        return f"segmenter-{backbone}" if self._source else None

    def fetch_weights(self) -> bytes:
        backbone, source = self.config.segmenter.backbone, self._source
        checkpoint = read_checkpoint(Path(source), backbone) if isinstance(source, str) else None
        return serialize_weights(fetch_weights(backbone, {}, source, checkpoint))

    def check_training(self, context: FitContext) -> None:
        settings = self.config.segmenter
        capabilities = get_capabilities(settings.backbone, {})
        if not (capabilities.block_count and (patch_size := capabilities.patch_size)):
            raise ConfigError(
                f"segmenter.backbone must be a plain vision transformer, not {settings.backbone}."
            )
        if settings.size % patch_size:
            raise ConfigError(
                f"segmenter.size {settings.size} is not a multiple of the patch size {patch_size}."
            )
        maps = read_true_maps(context.samples, MAP_SCALE * settings.size // patch_size)
        has_lesion = maps.any(axis=(1, 2))
        for fold in context.outer_folds.requested:
            if not any(has_lesion[rows].any() for rows in list_member_rows(context, fold)):
                raise DataError(
                    f"Every mask in a training fold of {context.samples.cohort.path} is empty, so "
                    "data.mask_source predicted has no lesion to learn: check data.mask_values."
                )

    def fit_baselines(self, context: FitContext) -> list[MaskProvider]:
        return [ClusteringProvider(self.config, annotated_only=True).fit(context)]

    def _create_extractor(self, channel_count: int, weights: Path | None = None) -> TokenExtractor:
        """Untrained blocks add no information to the first one's tokens, so they are dropped."""
        backbone, size = self.config.segmenter.backbone, self.config.segmenter.size
        depth = 1 if self._source else 1 / get_capabilities(backbone, {}).block_count
        with use_seed(0):
            return TokenExtractor(
                ModelSettings(backbone, depth=depth), channel_count, size, weights
            )

    def _set_extractor(self, extractor: TokenExtractor) -> None:
        self.extractor, self._extractor_key = extractor.eval(), _hash_module(extractor)

    def _load_extractor(self, context: FitContext) -> None:
        channel_count = self.get_images(context.samples).channels
        self._set_extractor(self._create_extractor(channel_count, context.provider_weights))

    def _open_tokens(self, samples: Samples) -> TokenCache:
        images = self.get_images(samples)
        return TokenCache(self.config, samples, images, self.extractor, self._extractor_key)

    def _count_steps(self, row_count: int) -> int:
        default_count = np.clip(_DEFAULT_EPOCHS * row_count // BATCH_SIZE, *_DEFAULT_STEP_RANGE)
        return self.config.segmenter.steps or int(default_count)

    def _build_trainings(
        self, tokens: TokenCache, members: list[np.ndarray], inputs: DecoderInputs
    ) -> dict[str, FitSpec]:
        """Return the training on the views of each of `members`, by its cache key."""
        config, views, trainings = self.config, tokens.views, {}
        for member_rows in members:
            indices = np.flatnonzero(np.isin(views.rows, member_rows))
            seed = derive_seed(config.seed, "segmenter", hash_content(member_rows))
            options = self._count_steps(int((indices < views.whole_count).sum())), seed
            key = hash_content(inputs.key, indices, views.maps[indices], *options)
            trainings[key] = create_decoder_spec(
                self.extractor, inputs, views.maps, indices, *options, config.train.cuda_graphs
            )
        return trainings

    def _build_weight_spec(self, key: str, decoder: torch.nn.Module) -> ArraySpec:
        size = sum(tensor.numel() for tensor in decoder.state_dict().values())
        return ArraySpec(key, (size,), np.float32, lambda: [_flatten_state(decoder)])

    def _train_decoders(self, context: FitContext, members: list[np.ndarray]) -> list[Decoder]:
        """Load each decoder from the cache, or train it and store it there."""
        tokens = self._open_tokens(context.samples)
        inputs = DecoderInputs(tokens.view_spec.key, get_cached_array(*tokens.view_spec))
        trainings = self._build_trainings(tokens, members, inputs)
        template, device = (
            create_decoder(self.extractor),
            resolve_network_device(self.config.device),
        )
        weights = {
            key: get_cached_array(*weight_spec)
            for key in trainings
            if is_cached(weight_spec := self._build_weight_spec(key, template))
        }
        pending_keys = [key for key in trainings if key not in weights]
        # A CPU trains one at a time, so an interruption loses at most one.
        for keys in batched(pending_keys, len(trainings) if device.type == "cuda" else 1):
            specs = [trainings[key] for key in keys]
            modules = fit_many(specs, device, self.config.cluster.concurrent_fits)
            for key, module in zip(keys, modules, strict=True):
                weights[key] = get_cached_array(*self._build_weight_spec(key, module.network))
        return [_load_flat_state(create_decoder(self.extractor), weights[key]) for key in trainings]

    def _list_run_members(self, context: FitContext) -> list[np.ndarray]:
        folds = context.outer_folds.requested
        members = (rows for fold in folds for rows in list_member_rows(context, fold))
        return [*{rows.tobytes(): rows for rows in members}.values()]

    def prepare(self, context: FitContext) -> None:
        self._load_extractor(context)
        self._train_decoders(context, self._list_run_members(context))
        for baseline in self.fit_baselines(context):
            baseline.prepare(context)

    def estimate_cost(self, context: FitContext) -> Cost:
        """Time the first images and steps. The steps run on placeholder inputs of equal shape."""
        self._load_extractor(context)
        tokens, members = self._open_tokens(context.samples), self._list_run_members(context)
        spec, views = tokens.view_spec, tokens.views
        placeholder = np.broadcast_to(np.ones(spec.shape[1:], np.float16), spec.shape)
        trainings = self._build_trainings(tokens, members, DecoderInputs(spec.key, placeholder))
        template, timer = create_decoder(self.extractor), RateTimer()
        step_count = sum(
            training.create_module().settings.epochs * training.data.steps_per_epoch
            for key, training in trainings.items()
            if not is_cached(self._build_weight_spec(key, template))
        )
        if step_count:
            inputs = DecoderInputs("placeholder", np.array(placeholder[:BATCH_SIZE]))
            options = np.arange(len(inputs.pixels)), step_count, 0, self.config.train.cuda_graphs
            training = create_decoder_spec(self.extractor, inputs, views.maps, *options)
            training.should_stop = partial(timer.record_items, 1)
            fit_many([training], resolve_network_device(self.config.device), 1)
        # A window costs as much as a whole image, and each fold has its own windows.
        image_count = len(context.samples)
        pass_count = image_count * len(context.outer_folds.requested) * bool(step_count)
        pass_count += image_count * (not is_cached(tokens.image_spec))
        pass_count += (len(views.rows) - views.whole_count) * (not is_cached(spec))
        passes = tokens.image_spec._replace(key="passes", shape=(pass_count, *spec.shape[1:]))
        seconds = estimate_caching_seconds(passes) + timer.seconds_per_item * step_count
        decoder_count = len(list_member_rows(context, context.outer_folds.current))
        model_bytes = decoder_count * _flatten_state(template).nbytes
        baseline_cost = ClusteringProvider(self.config, annotated_only=True).estimate_cost(context)
        return baseline_cost + Cost(shared_seconds=seconds, model_bytes=model_bytes)

    def fit(self, context: FitContext) -> Self:
        self._load_extractor(context)
        members = list_member_rows(context, context.outer_folds.current)
        self.decoders, self._training = (
            self._train_decoders(context, members),
            (context.samples, members),
        )
        return self

    def estimate_maps(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        is_used = np.ones((len(self.decoders), len(rows)), bool)
        if self._training and self._training[0] is samples:
            is_used = np.array([~np.isin(rows, member_rows) for member_rows in self._training[1]])
        tokens = self._open_tokens(samples)
        size = WINDOW_SCALE * MAP_SCALE * self.extractor.grid_size
        key = hash_content(tokens.image_spec.key, *map(_hash_module, self.decoders), rows, is_used)

        def compute_maps() -> list[np.ndarray]:
            inputs = get_cached_array(*tokens.image_spec)
            maps = np.empty((len(rows), size, size), np.uint8)
            selections, selection_indices = np.unique(is_used.T, axis=0, return_inverse=True)
            with open_progress_bar("masks", len(rows)) as advance:
                for index, selection in enumerate(selections):
                    segmenter = Segmenter(self.extractor, compress(self.decoders, selection))
                    segmenter.to(tokens.device)
                    indices = np.flatnonzero(selection_indices == index)
                    for batch in batched(indices, _INFERENCE_BATCH_SIZES[tokens.device.type]):
                        predict = partial(_predict_batch, segmenter, tokens, inputs, rows[[*batch]])
                        probabilities = call_on_scheduler_thread(predict)
                        maps[[*batch]] = [*map(convert_probabilities_to_map, probabilities)]
                        advance(len(batch))
            return [maps]

        return get_cached_array(key, (len(rows), size, size), np.uint8, compute_maps)

    def to_state(self) -> dict[str, Any]:
        return {
            "channels": self.extractor.channel_count,
            "extractor": self.extractor.state_dict(),
            "decoders": [decoder.state_dict() for decoder in self.decoders],
        }

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        extractor = self._create_extractor(state["channels"])
        extractor.load_state_dict(state["extractor"])
        self._set_extractor(extractor)
        self.decoders = [create_decoder(extractor).eval() for _ in state["decoders"]]
        for decoder, decoder_state in zip(self.decoders, state["decoders"], strict=True):
            decoder.load_state_dict(decoder_state)
        return self

    def get_layers(self) -> list[torch.nn.Module]:
        return [Segmenter(self.extractor, self.decoders)]

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        size = self.image_size
        overrides = {"size": size, "resize": self.resize, "clahe": 0.0, "crop_to_mask": False}
        return {
            "source": self.name,
            "input": "image in 0..1",
            "shape": [channel_count, size, size],
            "preparation": self.config.preparation | overrides | {"channel_count": channel_count},
            "digest": hash_content(*map(_hash_module, self.decoders)),
        }


@torch.inference_mode()
def _predict_batch(
    segmenter: Segmenter, tokens: TokenCache, inputs: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return what `segmenter` does, from cached tokens and without unneeded second passes."""
    batch = torch.from_numpy(np.take(inputs, rows, 0)).to(tokens.device)
    maps, windows, has_lesion = segmenter.run_first_pass(batch)
    if has_lesion.any():
        windows = windows[has_lesion]
        window_inputs = tokens.extract_windows(rows[has_lesion.cpu().numpy()], windows)
        maps[has_lesion] = paste_windows(maps[has_lesion], segmenter.decode(window_inputs), windows)
    return maps.cpu().numpy()


def _hash_module(module: torch.nn.Module) -> str:
    return hash_content(*(tensor.cpu().numpy() for tensor in module.state_dict().values()))


def _flatten_state(module: torch.nn.Module) -> np.ndarray:
    return torch.cat([tensor.float().flatten() for tensor in module.state_dict().values()]).numpy()


def _load_flat_state(decoder: Decoder, values: np.ndarray) -> Decoder:
    tensors = decoder.state_dict().values()
    parts = torch.tensor(values).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))
    return decoder.eval()
