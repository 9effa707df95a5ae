"""Conversion of a segmenter's lesion probabilities to a mask."""

import cv2
import numpy as np

from medswarm.imaging.io.mask_maps import FOREGROUND_LEVEL, convert_map_to_mask

THRESHOLD = 0.4  # selected on inner validation; at 0.5, the masks are too small
# A component's mass is the sum of probability**4, which favours confident over large components.
MASS_EXPONENT = 4
_MIN_RELATIVE_MASS = 0.5


def convert_probabilities_to_map(probabilities: np.ndarray) -> np.ndarray:
    """Return the uint8 mask map of `probabilities` [H, W], without its minor components."""
    mask_map = np.minimum(probabilities * (FOREGROUND_LEVEL / THRESHOLD), 255).astype(np.uint8)
    _, labels = cv2.connectedComponents((mask_map >= FOREGROUND_LEVEL).astype(np.uint8))
    masses = np.bincount(labels.ravel(), probabilities.ravel() ** MASS_EXPONENT)
    is_minor = masses < _MIN_RELATIVE_MASS * masses[1:].max(initial=0)
    mask_map[is_minor[labels] & (labels > 0)] = 0
    return mask_map


def convert_probabilities_to_mask(probabilities: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the boolean mask that medswarm derives from the output of an exported segmenter.

    Args:
        probabilities: The lesion probabilities [H, W] of one image.
        shape: The image's native height and width.

    Example:
        >>> convert_probabilities_to_mask(np.pad(np.ones((4, 4)), 6), (64, 48)).shape
        (64, 48)
    """
    return convert_map_to_mask(convert_probabilities_to_map(probabilities), shape)
