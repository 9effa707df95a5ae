"""Projections of a volume along its three axes, as input images for a frozen network."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medswarm.data.cache.array_cache import get_cached_array, hash_content
from medswarm.data.cases import Cases, get_case_indices
from medswarm.errors import DataError
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.samples import Samples


def project_volume(slices: Tensor) -> Tensor:
    """Project [D, C, side, side] in 0..1 to [3, channels, side, side], quantised to 1/255.

    For a greyscale volume, the channels are the mean, maximum and SD. Otherwise they are the mean
    of each channel. The square root of the mean enhances a small object in an empty volume.
    """
    views = []
    for axis in (0, 2, 3):
        stack = slices.movedim(axis, 0).movedim(2 if axis else 1, 1)
        mean = stack.mean(0)
        planes = [mean.sqrt()]
        if slices.shape[1] == 1:
            std = ((stack * stack).mean(0) - mean * mean).clamp_min(0).sqrt()
            planes += [stack.amax(0), 2 * std]
        projection = torch.cat(planes)[None]
        views.append(functional.interpolate(projection, slices.shape[2:], mode="bilinear"))
    return (255 * torch.cat(views).clamp(0, 1)).round() / 255


@dataclass
class _ViewImages:
    """Implements the parts of `Samples` and `PreparedImages` that a feature step uses."""

    key: str
    pixels: np.ndarray
    use_cache: bool
    colour: bool = False

    def __len__(self) -> int:
        return len(self.pixels)

    def get_images(self, config: Any) -> Self:
        return self


def _build_view_images(samples: Samples, config: Config) -> tuple[_ViewImages, np.ndarray]:
    """Return three projections per volume of the cohort, and each sample's volume index."""
    if "volume" not in samples.cohort.samples:
        raise DataError(f"{samples.cohort.path} holds no volumes, which head.poolings views needs.")
    images, keys = samples.get_images(config), get_case_indices(samples.cohort, "volume")
    order, starts = Cases.from_rows(keys, np.arange(len(keys))).segments

    def iter_blocks() -> Any:
        for rows in np.split(order, starts[1:]):
            volume = torch.from_numpy(images.pixels[rows]) / 255
            yield (255 * project_volume(volume)).round().numpy()

    channel_count, side, _ = images.pixels.shape[1:]
    key = hash_content(images.key, keys, "views")
    shape = (3 * len(starts), 3 if channel_count == 1 else channel_count, side, side)
    pixels = get_cached_array(key, shape, np.uint8, iter_blocks)
    return _ViewImages(key, pixels, samples.use_cache), keys


def extract_view_features(step: Any, samples: Samples, rows: np.ndarray) -> np.ndarray:
    """Return [cases, 3 · features] from `step`, averaged over the volumes of each case."""
    views, keys = _build_view_images(samples, step.config)
    volumes = Cases.from_rows(keys, rows)
    view_rows = (3 * keys[volumes.first_rows, None] + np.arange(3)).ravel()
    features = step.transform(views, view_rows).reshape(len(volumes.first_rows), -1)
    return samples.get_cases(volumes.first_rows).compute_mean(features)
