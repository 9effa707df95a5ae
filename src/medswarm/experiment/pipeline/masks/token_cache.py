"""The cached inputs of a cohort's decoders: its whole images, and windows around its lesions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from medswarm.data.cache.array_cache import ArraySpec, get_cached_array, hash_content
from medswarm.data.prepared import PreparedImages
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.mask_provider import find_annotated_rows, read_true_maps
from medswarm.experiment.pipeline.network_stages import (
    get_precision_key,
    open_inference_precision,
    run_batches,
)
from medswarm.experiment.pipeline.samples import Samples
from medswarm.imaging.io.mask_maps import FOREGROUND_LEVEL
from medswarm.models.hardware import resolve_network_device, run_in_micro_batches
from medswarm.models.segmentation.network import MAP_SCALE, TokenExtractor
from medswarm.models.segmentation.windows import (
    create_full_windows,
    enclose_masks,
    perturb_windows,
    sample_windows,
)
from medswarm.models.training.coroutine import call_on_scheduler_thread
from medswarm.progress import open_progress_bar

_VERSION = 2  # part of the cache keys: increment it when the tokens or the training change
_MAX_TWO_WINDOW_IMAGE_COUNT = 1000  # a larger cohort has one training window per image
_EMPTY_WINDOW_FRACTION = 0.2  # of the images without a lesion, which teach rejecting a candidate
_TRUE_MAP_SCALE = 4  # the resolution of the masks that windows are cut from, relative to a target
_BLOCK_SIZE = 64
# A CPU takes one window at a time, so that its result cannot depend on other patients' masks.
_WINDOW_BATCH_SIZES = {"cpu": 1, "mps": 32, "cuda": 64}


@dataclass
class TrainingViews:
    rows: np.ndarray  # the cohort's row of each view; whole images come first
    windows: Tensor
    maps: np.ndarray  # uint8 targets [views, S, S]
    whole_count: int


@dataclass
class TokenCache:
    config: Config
    samples: Samples
    images: PreparedImages
    extractor: TokenExtractor
    extractor_key: str

    @property
    def device(self) -> torch.device:
        return resolve_network_device(self.config.device)

    @cached_property
    def image_spec(self) -> ArraySpec:
        """The cache entry of the decoder inputs of every whole image."""
        config, images, count = self.config, self.images, len(self.samples)
        key = hash_content(_VERSION, images.key, self.extractor_key, get_precision_key(config))
        extractor = self.extractor.to(self.device)
        blocks = partial(run_batches, extractor, config, images, np.arange(count))
        return ArraySpec(key, (count, *extractor.output_shape), np.float16, blocks)

    @cached_property
    def views(self) -> TrainingViews:
        """The views of the annotated images. Those of one image depend on no other's mask."""
        size, rows = MAP_SCALE * self.extractor.grid_size, find_annotated_rows(self.samples)
        true_maps = read_true_maps(self.samples, _TRUE_MAP_SCALE * size)
        lesion_windows = torch.cat(
            [
                enclose_masks(torch.tensor(true_maps[block] >= FOREGROUND_LEVEL))
                for block in _split_blocks(rows)
            ]
        )
        has_lesion = true_maps.max(axis=(1, 2))[rows] >= FOREGROUND_LEVEL
        view_rows, windows = [rows], [create_full_windows(lesion_windows)]
        for index in range(1 + (len(true_maps) <= _MAX_TWO_WINDOW_IMAGE_COUNT)):
            values = np.random.default_rng(index).random((len(true_maps), 6), np.float32)[rows]
            draws, is_used = torch.from_numpy(values), has_lesion.copy()
            is_used |= values[:, 3] < _EMPTY_WINDOW_FRACTION
            base_windows = lesion_windows.clone()
            base_windows[~has_lesion, :2] = 2 * draws[~has_lesion, 4:] - 1
            view_rows.append(rows[is_used])
            windows.append(perturb_windows(base_windows, draws[:, :3])[is_used])
        all_rows, all_windows = np.concatenate(view_rows), torch.cat(windows)
        maps = [
            _sample_maps(true_maps[all_rows[block]], all_windows[block], size)
            for block in _split_blocks(np.arange(len(all_rows)))
        ]
        return TrainingViews(all_rows, all_windows, np.concatenate(maps), len(rows))

    @cached_property
    def view_spec(self) -> ArraySpec:
        """The cache entry of the decoder inputs of `views`."""
        views = self.views
        key = hash_content(self.image_spec.key, views.rows, views.windows.numpy())
        shape = (len(views.rows), *self.extractor.output_shape)
        return ArraySpec(key, shape, np.float16, self._iter_view_inputs)

    def _iter_view_inputs(self) -> Iterator[np.ndarray]:
        views, inputs = self.views, get_cached_array(*self.image_spec)
        yield from (inputs[block] for block in _split_blocks(views.rows[: views.whole_count]))
        rows, windows = views.rows[views.whole_count :], views.windows[views.whole_count :]
        with open_progress_bar("images", len(rows)) as advance:
            for block in _split_blocks(np.arange(len(rows))):
                extract = partial(self.extract_windows, rows[block], windows[block])
                yield call_on_scheduler_thread(extract).cpu().numpy()
                advance(len(block))

    @torch.inference_mode()
    def extract_windows(self, rows: np.ndarray, windows: Tensor) -> Tensor:
        """Return the decoder inputs of one window of each of `rows`, on the device."""
        device, extractor = self.device, self.extractor.to(self.device)
        pixels, windows = torch.tensor(self.images.pixels[rows]).to(device), windows.to(device)

        def extract(indices: Tensor) -> Tensor:
            return extractor(pixels[indices] / 255, windows[indices]).half()

        batches = torch.arange(len(rows), device=device).split(_WINDOW_BATCH_SIZES[device.type])
        with open_inference_precision(self.config):
            return torch.cat([run_in_micro_batches(extract, indices) for indices in batches])


def _split_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return map(np.array, batched(rows, _BLOCK_SIZE))


def _sample_maps(maps: np.ndarray, windows: Tensor, size: int) -> np.ndarray:
    values = sample_windows(torch.tensor(maps[:, None]).float(), windows, 2 * size)
    return torch.nn.functional.avg_pool2d(values, 2)[:, 0].round().byte().numpy()
