"""Image networks as torch modules that include their input normalisation."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from medswarm.errors import ConfigError
from medswarm.models.network.architecture import has_feature_stages, has_token_blocks
from medswarm.models.network.architecture.pooling import pool_by_attention, pool_by_mean
from medswarm.models.network.backbones import create_backbone
from medswarm.models.network.pretrained.normalization import Normalization
from medswarm.models.settings import ModelSettings
from medswarm.tasks.base import Task
from medswarm.tasks.multiclass import MULTICLASS

_POOLINGS = {"mean": pool_by_mean, "attention": pool_by_attention}
_POOLED_STAGE_COUNT = 3
_INITIALIZERS: dict[str, Any] = {
    "xavier": nn.init.xavier_normal_,
    "kaiming": nn.init.kaiming_normal_,
}


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the initialisation of layers, and restore the caller's random state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _zero_init_residual_blocks(backbone: nn.Module) -> None:
    """Initialise each residual block to the identity, so that training needs far fewer steps."""
    for block in backbone.modules():
        norms = [layer for layer in block.children() if isinstance(layer, nn.BatchNorm2d)]
        if norms and getattr(block, "has_skip", False):
            nn.init.zeros_(norms[-1].weight)


class ImageNetwork(nn.Module):
    """Maps [N, C, H, W] images in 0..1 to logits, or, with no classes, to features.

    Args:
        settings: The architecture. Its `mean` and `std` override any other normalisation.
        channels: Channel count of the images.
        size: Side of the images in pixels.
        classes: Number of logits, or 0 for a feature extractor.
        weights: A run's copy of the pretrained weights, which replaces the download.
        statistics: The (mean, SD) per channel. The default is the backbone's.
        graph: The traced graph of a custom backbone, if `weights` does not contain it.

    Example:
        >>> network = ImageNetwork(ModelSettings(), channels=1, size=32, classes=2)
        >>> network(torch.rand(4, 1, 32, 32)).shape
        torch.Size([4, 2])
    """

    backbone: Any
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        settings: ModelSettings,
        *,
        channels: int,
        size: int,
        classes: int,
        weights: Path | None = None,
        statistics: tuple[Sequence[float], Sequence[float]] | None = None,
        graph: Tensor | None = None,
    ) -> None:
        super().__init__()
        default_norm = Normalization.from_settings(settings, channels)
        # A grey image broadcasts against three means, such as a frozen backbone's.
        has_three_means = statistics is None or (default_norm and len(default_norm.mean) == 3)
        input_channels = 3 if has_three_means and channels == 1 else channels
        options = {
            "in_chans": input_channels,
            "num_classes": classes,
            "drop_rate": settings.dropout,
        }
        self.input_size, self.full_size = settings.size, settings.size or size
        self.backbone = create_backbone(settings, self.full_size, weights, graph, **options)
        if settings.pooling in _POOLINGS:
            _POOLINGS[settings.pooling](self.backbone, classes)
        self.block_indices: list[int] = []
        self.pools_stages = settings.pooling == "layers" and not has_token_blocks(self.backbone)
        if settings.pooling == "layers" and (
            classes or (self.pools_stages and not has_feature_stages(self.backbone))
        ):
            raise ConfigError(
                "model.pooling layers is for a frozen vision transformer, or a frozen CNN in "
                "stages, such as ConvNeXt."
            )
        if settings.pooling == "layers" and not self.pools_stages:
            block_count = len(self.backbone.blocks)
            depths = {max(round(block_count * sixths / 6), 1) for sixths in range(2, 7)}
            self.block_indices = [depth - 1 for depth in sorted(depths)]
        self.last_maps = nn.Identity()  # the layer that Grad-CAM hooks
        normalization = default_norm or statistics
        normalization = normalization or Normalization.from_config(self.backbone.pretrained_cfg)
        for name, values in zip(("mean", "deviation"), normalization, strict=True):
            channel_values = (list(values) * input_channels)[:input_channels]
            self.register_buffer(name, torch.tensor(channel_values).view(-1, 1, 1))
        self._initialize_weights(settings.init, pretrained=bool(weights or settings.pretrained))
        self.to(memory_format=torch.channels_last)

    def _initialize_weights(self, scheme: str, pretrained: bool) -> None:
        classifier = self.backbone.get_classifier()
        if isinstance(classifier, nn.Linear):
            # timm scales this layer by its fan-out, which gives huge logits with few classes.
            nn.init.normal_(classifier.weight, std=0.01)
        if not pretrained:
            _zero_init_residual_blocks(self.backbone)
        if scheme != "default":
            for layer in (classifier if pretrained else self.backbone).modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    _INITIALIZERS[scheme](layer.weight)

    def set_prior_logits(self, logits: list[float]) -> None:
        """Set the classifier's bias to the prior `logits`."""
        if (bias := getattr(self.backbone.get_classifier(), "bias", None)) is not None:
            bias.data.copy_(torch.tensor(logits))

    def _normalize_images(self, images: Tensor) -> Tensor:
        if self.input_size:
            images = functional.interpolate(images, self.input_size, mode="bilinear")
        return ((images - self.mean) / self.deviation).to(memory_format=torch.channels_last)

    def compute_maps(self, images: Tensor) -> Tensor:
        return self.last_maps(self.backbone.forward_features(self._normalize_images(images)))

    def forward(self, images: Tensor) -> Tensor:
        maps = self.compute_maps(images)
        if self.training or not (maps.is_cuda and torch.is_autocast_enabled("cuda")):
            return self.backbone.forward_head(maps)
        # Logits in bf16 have three digits, which would tie the scores of different patients.
        with torch.autocast("cuda", enabled=False):
            return self.backbone.forward_head(maps.float())

    @property
    def feature_count(self) -> int:
        if self.pools_stages:
            stages = self.backbone.feature_info[-_POOLED_STAGE_COUNT:]
            return 2 * sum(stage["num_chs"] for stage in stages)
        if self.block_indices:
            return 2 * len(self.block_indices) * self.backbone.num_features
        return self.backbone.head_hidden_size

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The shape [H, W, C] of the patch tokens that `features` can append."""
        return (*self.backbone.patch_embed.grid_size, self.backbone.num_features)

    def features(self, images: Tensor, with_maps: bool = False) -> Tensor:
        """Return the pooled features. `with_maps` needs `model.pooling layers`."""
        if self.pools_stages:
            return self._pool_stages(images)
        if not self.block_indices:
            return self.backbone.forward_head(self.compute_maps(images), pre_logits=True)
        # Intermediate blocks retain texture and shape, which pretraining removes from the last.
        layers = self.backbone.forward_intermediates(
            self._normalize_images(images),
            indices=self.block_indices,
            norm=True,
            return_prefix_tokens=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        features, maps = [], []
        for layer in layers:
            patches, prefix = layer if isinstance(layer, tuple) else (layer, None)
            features += [patches.amax(1) if prefix is None else prefix[:, 0], patches.mean(1)]
            maps.append(patches)
        if with_maps:  # the last block's tokens are less local than those before it
            features.append(maps[-2:][0].flatten(1))
        return torch.cat(features, 1)

    def _pool_stages(self, images: Tensor) -> Tensor:
        """Return the maximum and the mean of each channel of a CNN's last stages."""
        *maps, last_maps = self.backbone.forward_intermediates(
            self._normalize_images(images), intermediates_only=True
        )[-_POOLED_STAGE_COUNT:]
        maps.append(self.last_maps(last_maps))
        return torch.cat([x for stage in maps for x in (stage.amax((2, 3)), stage.mean((2, 3)))], 1)


class FeatureExtractor(nn.Module):
    """A network without its classifier."""

    def __init__(self, network: ImageNetwork, with_maps: bool = False) -> None:
        super().__init__()
        self.network, self.with_maps = network, with_maps

    def forward(self, images: Tensor) -> Tensor:
        return self.network.features(images, self.with_maps)


class NetworkEnsemble(nn.Module):
    """The task's outputs, averaged over networks and, with `flips`, over mirror images.

    `output_scale` is an offset and a scale, which map that mean to the unit of a numeric target.
    """

    def __init__(
        self,
        networks: Iterable[ImageNetwork],
        flips: bool,
        task: Task = MULTICLASS,
        output_scale: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.flips, self.task, self.output_scale = flips, task, output_scale

    def forward(self, images: Tensor) -> Tensor:
        views = [images, images.flip(3)] if self.flips else [images]
        logits = [network(view) for network in self.networks for view in views]
        outputs = [self.task.compute_outputs(view_logits, torch) for view_logits in logits]
        mean = torch.stack(outputs).mean(0)
        return self.output_scale[0] + self.output_scale[1] * mean if self.output_scale else mean

    def features(self, images: Tensor) -> Tensor:
        networks: Iterable[Any] = self.networks
        return torch.cat([network.features(images) for network in networks], 1)


@torch.inference_mode()
def measure_latency(network: nn.Module, image: Tensor, repeats: int = 15) -> float:
    """Return the median milliseconds to classify `image`, on its device.

    A CPU is timed by this thread's CPU time. Wall time would count other processes' work, and
    on a busy machine would bias a search towards the smallest backbone.
    """
    network.to(image.device).eval()
    clock, durations = time.thread_time if image.is_cpu else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        network(image[None]).cpu()
        durations.append(clock() - start)
    return 1000 * median(durations)
