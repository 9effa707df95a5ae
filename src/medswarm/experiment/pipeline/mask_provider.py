"""The interface of a stage that estimates lesion masks from images alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np

from medswarm.data.cache.array_cache import get_cached_array, hash_content
from medswarm.data.cache.fingerprints import hash_samples
from medswarm.data.cache.image_store import batch_by_volume
from medswarm.data.parallel import parallel_map
from medswarm.data.prepared import PreparedImages
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.stage import Stage
from medswarm.imaging.io.mask_maps import convert_mask_to_map
from medswarm.imaging.io.reading import close_files, read_mask
from medswarm.imaging.io.sources import ImageSource


@dataclass
class MaskProvider(Stage):
    name: ClassVar[str]  # the value of `data.mask_source`
    resize: ClassVar[str]  # the value of `data.resize` for its input images

    def estimate_maps(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """Return the uint8 mask maps [rows, S, S]; see `imaging.io.mask_maps`."""
        raise NotImplementedError

    def estimate_cost(self, context: FitContext) -> Cost:
        raise NotImplementedError

    def check_training(self, context: FitContext) -> None:
        """Raise if a requested fold cannot be fitted. It runs before the run directory exists."""

    def fit_baselines(self, context: FitContext) -> list["MaskProvider"]:
        """Return the providers that the report compares with this one."""
        return []

    @property
    def weights_name(self) -> str | None:
        """The name under which the run stores this stage's pretrained weights, if it has any."""
        return None

    def fetch_weights(self) -> bytes:
        """Return the weights of `weights_name` as safetensors."""
        raise NotImplementedError

    @property
    def image_size(self) -> int:
        return self.config.segmenter.size

    def get_images(self, samples: Samples) -> PreparedImages:
        """Return the whole images, independently of the classifier's size, crop and contrast."""
        settings = {"size": self.image_size, "resize": self.resize, "clahe": 0.0}
        return samples.get_images(self.config.with_overrides({"data": settings}))


def find_annotated_rows(samples: Samples) -> np.ndarray:
    """Return the rows that have a ground-truth mask. An empty mask is an annotation too."""
    return np.flatnonzero([bool(source.masks) for source in samples.cohort.images or []])


def read_true_maps(samples: Samples, size: int) -> np.ndarray:
    """Return the ground-truth masks as uint8 maps [N, size, size], with zeros where none exists."""
    sources = samples.cohort.images or []

    def read_blocks() -> Iterator[np.ndarray]:
        read_batch = partial(_read_maps, size)
        yield from chain(*parallel_map(read_batch, batch_by_volume(sources), "Reading masks"))
        close_files()

    key = hash_content("true mask maps", hash_samples(sources, True, False))
    return get_cached_array(key, (len(sources), size, size), np.uint8, read_blocks)


def _read_maps(size: int, sources: list[ImageSource]) -> np.ndarray:
    maps = np.zeros((len(sources), size, size), np.uint8)
    for mask_map, source in zip(maps, sources, strict=True):
        if (mask := read_mask(source)) is not None:
            mask_map[:] = convert_mask_to_map(mask, size)
    return maps
