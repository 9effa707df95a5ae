"""Synthetic greyscale slices of three classes, for speed benchmarks without real data."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd

CLASSES = ("clear", "ring", "solid")


def write_slices(
    directory: Path, count: int, side: int = 256, seed: int = 0, lesion_scale: float = 1
) -> Path:
    """Write PNG files, four per patient, and return their manifest.

    `lesion_scale` multiplies the radius and the contrast of the lesions.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    for index in range(count):
        label = CLASSES[index // 4 % len(CLASSES)]
        centre_x, centre_y = rng.uniform(-0.4, 0.4, 2)
        distance = np.hypot(x - centre_x, y - centre_y) / rng.uniform(0.12, 0.3) / lesion_scale
        lesion = (distance < 1) & (distance >= 0.6 * (label == "ring")) & (label != "clear")
        tissue = cv2.resize(rng.normal(100, 20, (12, 12)), (side, side))
        image = tissue + lesion_scale * rng.uniform(20, 70) * lesion + rng.normal(0, 12, x.shape)
        cv2.imwrite(str(directory / f"{index}.png"), image.clip(0, 255).astype(np.uint8))
        rows.append({"image": f"{index}.png", "label": label, "patient_id": f"P{index // 4}"})
    pd.DataFrame(rows).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"
