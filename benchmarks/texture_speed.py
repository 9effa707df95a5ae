"""Texture features against scikit-image's graycomatrix and graycoprops: CPU time and difference.

scikit-image has no coarseness, so its time covers twelve features and ours all thirteen.
"""

from functools import partial

import cv2
import numpy as np
from harness import measure_min_cpu_seconds, save_results
from scipy.stats import kurtosis, skew
from skimage import data
from skimage.feature import graycomatrix, graycoprops

from medswarm.imaging.features.texture import compute_texture_features

PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "ASM", "energy", "entropy", "correlation")


def extract_peer_features(grey: np.ndarray) -> np.ndarray:
    values = grey.ravel().astype(float)
    matrix = graycomatrix(grey, [1], np.arange(4) * np.pi / 4, 256, symmetric=True, normed=True)
    second_order = {name: graycoprops(matrix, name).mean() for name in PROPERTIES}
    second_order["entropy"] /= np.log(2)
    first_order = values.mean(), values.var(), values.std(), skew(values), kurtosis(values)
    return np.array([*first_order, *second_order.values()])


def main() -> None:
    results = {}
    for side in (128, 224, 512):
        originals = data.camera(), data.brick(), data.grass(), data.moon()
        images = [
            cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA) for image in originals
        ]
        medswarm_seconds, peer_seconds = (
            measure_min_cpu_seconds(
                partial(lambda f, batch: list(map(f, batch)), extract, images), repeats=9
            )
            for extract in (compute_texture_features, extract_peer_features)
        )
        relative_errors = [
            abs(compute_texture_features(image)[:12] / extract_peer_features(image) - 1)
            for image in images
        ]
        results[f"{side} px"] = {
            "medswarm_ms": 1000 * medswarm_seconds / len(images),
            "scikit_image_ms": 1000 * peer_seconds / len(images),
            "speedup": peer_seconds / medswarm_seconds,
            "largest_relative_difference": float(np.max(relative_errors)),
        }
    save_results("texture_speed", results)


if __name__ == "__main__":
    main()
