"""Progressive resizing: a network's first epochs on a CPU use smaller images."""

import math

import torch
from timm.models import EfficientNet
from torch import nn

from medswarm.models.network.image_network import ImageNetwork
from medswarm.models.settings import TrainSettings

# The sides of equally long stages, relative to the full side: 128, 160 and 192 px for 224 px.
_STAGE_SCALES = (4 / 7, 5 / 7, 6 / 7)
_MIN_FULL_SIZE_FRACTION = 0.25  # of the epochs
_MIN_SIZE = 128
_NETWORK_STRIDE = 32


class ResizingSchedule:
    """Sets the `input_size` of `network` for each epoch, which its validation also uses.

    It applies to timm's MnasNet and EfficientNet family, which takes images of any size. It does
    not apply on a GPU, whose graphs have one shape, nor with early stopping, which compares the
    losses of different epochs.
    """

    def __init__(self, network: nn.Module, settings: TrainSettings) -> None:
        self._network: ImageNetwork | None = None
        self._original_size: int | None = None
        if (
            settings.progressive_resizing
            and not settings.early_stopping
            and isinstance(network, ImageNetwork)
            and isinstance(network.backbone, EfficientNet)
        ):
            self._network, self._original_size = network, network.input_size
        self._full_size_fraction = max(_MIN_FULL_SIZE_FRACTION, settings.average)

    def list_reduced_sizes(self, epoch_count: int, device: torch.device) -> list[int]:
        """Return the image side in each of the first epochs. The other epochs use the full side."""
        if self._network is None or device.type != "cpu":
            return []
        full_size = self._network.full_size
        reduced_count = epoch_count - math.ceil(round(self._full_size_fraction * epoch_count, 6))
        stages = (len(_STAGE_SCALES) * epoch // reduced_count for epoch in range(reduced_count))
        map_sizes = (round(_STAGE_SCALES[stage] * full_size / _NETWORK_STRIDE) for stage in stages)
        sizes = (max(_MIN_SIZE, _NETWORK_STRIDE * map_size) for map_size in map_sizes)
        return [size for size in sizes if size < full_size]

    def get_pixel_fraction(self, epoch_count: int, device: torch.device) -> float:
        """Return the pixel count of a training, relative to one at the full size throughout."""
        if self._network is None:
            return 1
        sizes, full_size = self.list_reduced_sizes(epoch_count, device), self._network.full_size
        return 1 - sum(1 - (size / full_size) ** 2 for size in sizes) / epoch_count

    def set_epoch(self, epoch: int, epoch_count: int, device: torch.device) -> None:
        if self._network is not None:
            sizes = self.list_reduced_sizes(epoch_count, device)
            self._network.input_size = sizes[epoch] if epoch < len(sizes) else self._original_size

    def restore_size(self) -> None:
        if self._network is not None:
            self._network.input_size = self._original_size
