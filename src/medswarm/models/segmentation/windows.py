"""Square windows around lesions, which the segmenter's second pass enlarges.

A window is the x and y of its centre and its half side, where the image spans -1 to 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

from medswarm.imaging.segmentation.probabilities import MASS_EXPONENT

_MARGIN = 2.0  # the window's side, relative to the lesion's longer side
_MIN_HALF_SIDE = 0.3
_CANDIDATE_THRESHOLD = 0.3  # below that of the mask, so that the second pass sees weak lesions
_MASS_KERNEL_SIZE = 13
_LOG_SCALE_RANGE, _MAX_SHIFT = (-0.3, 0.4), 0.25  # of training windows; the shift is in half sides


def create_full_windows(images: Tensor) -> Tensor:
    """Return the window [N, 3] that covers each of `images`."""
    return images.new_tensor([0.0, 0.0, 1.0]).expand(images.shape[0], 3)


def _get_cell_centres(size: int, device: torch.device) -> Tensor:
    return (torch.arange(size, device=device) + 0.5) * (2 / size) - 1


def _clamp_to_image(centres: Tensor, half_sides: Tensor) -> Tensor:
    half_sides = half_sides.clamp(_MIN_HALF_SIDE, 1.0)
    return torch.cat([centres.maximum(half_sides - 1).minimum(1 - half_sides), half_sides], 1)


def enclose_masks(masks: Tensor) -> Tensor:
    """Return the window [N, 3] around each of the 0/1 `masks` [N, S, S]."""
    coordinates = _get_cell_centres(masks.shape[-1], masks.device)
    is_occupied = torch.stack([masks.amax(1), masks.amax(2)], 1) > 0
    starts = torch.where(is_occupied, coordinates, 1.0).amin(2)
    stops = torch.where(is_occupied, coordinates, -1.0).amax(2)
    half_sides = (stops - starts).amax(1, keepdim=True) * (_MARGIN / 2)
    return _clamp_to_image((starts + stops) / 2, half_sides)


def locate_lesions(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the window of the strongest lesion of `probabilities` [N, S, S], and if there is one.

    The lesion is grown from its seed by dilations, which unlike a labelling can be exported.
    """
    values = probabilities[:, None]
    foreground = (values >= _CANDIDATE_THRESHOLD).float()
    masses = functional.avg_pool2d(
        values**MASS_EXPONENT, _MASS_KERNEL_SIZE, 1, _MASS_KERNEL_SIZE // 2
    )
    masses = masses * foreground
    region = foreground * (masses >= masses.amax((2, 3), keepdim=True))
    # A lesion that extends beyond half of the image gets the full window anyway.
    for _ in range(probabilities.shape[-1] // 4):
        region = foreground * functional.max_pool2d(region, 5, 1, 2)
    return enclose_masks(region[:, 0]), foreground.amax((1, 2, 3)) > 0


def perturb_windows(windows: Tensor, draws: Tensor) -> Tensor:
    """Scale and shift `windows` by `draws` [N, 3] in [0, 1), as the first pass's errors do."""
    low, high = _LOG_SCALE_RANGE
    half_sides = windows[:, 2:] * (low + (high - low) * draws[:, 2:]).exp()
    shifts = _MAX_SHIFT * half_sides * (2 * draws[:, :2] - 1)
    return _clamp_to_image(windows[:, :2] + shifts, half_sides)


def _build_grids(windows: Tensor, size: int) -> Tensor:
    """Unlike `affine_grid`, this has no matrix product, which autocast would round to bf16."""
    centres = _get_cell_centres(size, windows.device)
    points = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)
    return windows[:, None, None, :2] + windows[:, None, None, 2:] * points


def sample_windows(images: Tensor, windows: Tensor, size: int) -> Tensor:
    """Return the `windows` of `images` [N, C, H, W], interpolated to `size` pixels."""
    grids = _build_grids(windows, size)
    return functional.grid_sample(images, grids, padding_mode="border", align_corners=False)


def paste_windows(maps: Tensor, window_maps: Tensor, windows: Tensor) -> Tensor:
    """Return `maps` [N, S, S], in which `window_maps` replace the `windows`."""
    inverses = torch.cat([-windows[:, :2] / windows[:, 2:], 1 / windows[:, 2:]], 1)
    size = maps.shape[-1]
    is_inside = _build_grids(inverses, size).abs().amax(-1) <= 1
    return torch.where(is_inside, sample_windows(window_maps[:, None], inverses, size)[:, 0], maps)
