"""The segmenter's modules: a frozen token extractor, and the decoders that are trained on it."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from medswarm.models.network.image_network import ImageNetwork
from medswarm.models.segmentation.windows import (
    create_full_windows,
    locate_lesions,
    paste_windows,
    sample_windows,
)
from medswarm.models.settings import ModelSettings

# Side lengths of one token's cell: in the decoder's copy of the image, and in its output.
PIXEL_SCALE, MAP_SCALE = 8, 4
# The resolution of the segmenter's input and output, relative to those of one pass.
WINDOW_SCALE = 2
_DEPTH_FRACTIONS = (0.5, 0.75, 1)  # of the blocks whose tokens are used
_WIDTHS = 48, 16, 8  # at 1, 2 and 4 times the resolution of the tokens
_DROPOUT = 0.1
_INITIAL_LOGIT = -2.5  # lesions cover a small fraction of an image


class TokenExtractor(ImageNetwork):
    """Maps a window of images [N, C, H, H] in 0..1 to decoder inputs [N, G, G, F] of G² tokens.

    Each cell holds its token from several blocks, and then its pixels.
    """

    def __init__(
        self, settings: ModelSettings, channels: int, size: int, weights: Path | None = None
    ) -> None:
        super().__init__(settings, channels=channels, size=size, classes=0, weights=weights)
        self.size, block_count = size, len(self.backbone.blocks)
        depths = {max(round(block_count * fraction), 1) for fraction in _DEPTH_FRACTIONS}
        self.block_indices = [depth - 1 for depth in sorted(depths)]
        self.channel_count, self.grid_size = channels, self.backbone.patch_embed.grid_size[0]
        self.token_width = len(depths) * self.backbone.num_features

    @property
    def output_shape(self) -> tuple[int, int, int]:
        width = self.token_width + self.channel_count * PIXEL_SCALE**2
        return self.grid_size, self.grid_size, width

    def forward(self, images: Tensor, windows: Tensor | None = None) -> Tensor:
        windows = create_full_windows(images) if windows is None else windows
        tokens = self.backbone.forward_intermediates(
            self._normalize_images(sample_windows(images, windows, self.size)),
            indices=self.block_indices,
            norm=True,
            intermediates_only=True,
        )
        pixels = sample_windows(images, windows, 2 * PIXEL_SCALE * self.grid_size)
        pixels = functional.avg_pool2d(pixels, 2)
        cells = functional.pixel_unshuffle(4 * pixels - 2, PIXEL_SCALE)
        return torch.cat([*tokens, cells], 1).permute(0, 2, 3, 1)


def _create_block(inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _upsample(values: Tensor, factor: int = 2) -> Tensor:
    return functional.interpolate(values, scale_factor=factor, mode="bilinear")


class Decoder(nn.Module):
    """Maps decoder inputs to lesion logits [N, 1, 4G, 4G].

    The tokens give coarse logits, which skip features from the pixels correct at two scales.
    """

    def __init__(self, token_width: int, channel_count: int) -> None:
        super().__init__()
        self.token_width = token_width
        coarse, middle, fine = _WIDTHS
        self.project = nn.Sequential(nn.Dropout2d(_DROPOUT), _create_block(token_width, coarse, 1))
        self.coarse_block = _create_block(coarse, coarse)
        self.coarse_output = nn.Conv2d(coarse, 1, 1)
        self.fine_skip = _create_block(4 * channel_count, fine)
        self.middle_skip = _create_block(fine, middle, stride=2)
        self.middle_input = nn.Conv2d(coarse, middle, 1)
        self.middle_block = _create_block(middle, middle)
        self.fine_input = nn.Conv2d(middle, fine, 1)
        self.fine_block = _create_block(fine, fine)
        self.fine_output = nn.Conv2d(fine, 1, 1)
        self.coarse_output.bias = nn.Parameter(torch.tensor([_INITIAL_LOGIT]))
        self.to(memory_format=torch.channels_last)

    def split_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens [N, G, G, T] and the pixels [N, 8G, 8G, C]."""
        cells = inputs[..., self.token_width :].permute(0, 3, 1, 2)
        pixels = functional.pixel_shuffle(cells, PIXEL_SCALE).permute(0, 2, 3, 1)
        return inputs[..., : self.token_width], pixels

    def decode(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        coarse = self.project(tokens.float().permute(0, 3, 1, 2))
        coarse = coarse + self.coarse_block(coarse)
        cells = functional.pixel_unshuffle(pixels.float().permute(0, 3, 1, 2), 2)
        skip = self.fine_skip(cells.contiguous(memory_format=torch.channels_last))
        middle = self.middle_block(_upsample(self.middle_input(coarse)) + self.middle_skip(skip))
        fine = self.fine_block(_upsample(self.fine_input(middle)) + skip)
        return _upsample(self.coarse_output(coarse), MAP_SCALE) + self.fine_output(fine)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.decode(*self.split_inputs(inputs))


class Segmenter(nn.Module):
    """Maps images to lesion probabilities [N, 8G, 8G], in two passes of the same decoders.

    The first pass locates the lesion in the whole image. The second one segments a window around
    it, where every lesion has a similar size.
    """

    def __init__(self, extractor: TokenExtractor, decoders: Iterable[Decoder]) -> None:
        super().__init__()
        self.extractor, self.decoders = extractor, nn.ModuleList(decoders)

    def decode(self, inputs: Tensor) -> Tensor:
        inputs = inputs.half()  # as in the cache
        return torch.stack([decoder(inputs)[:, 0].sigmoid() for decoder in self.decoders]).mean(0)

    def run_first_pass(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities, each lesion's window, and whether there is a lesion."""
        probabilities = self.decode(inputs)
        maps = _upsample(probabilities[:, None], WINDOW_SCALE)[:, 0]
        return maps, *locate_lesions(probabilities)

    def forward(self, images: Tensor) -> Tensor:
        maps, windows, has_lesion = self.run_first_pass(self.extractor(images))
        refined_maps = paste_windows(maps, self.decode(self.extractor(images, windows)), windows)
        return torch.where(has_lesion[:, None, None], refined_maps, maps)
