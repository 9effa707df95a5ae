"""Measures how many images of one public set the model of another marks as out of distribution.

    python benchmarks/out_of_distribution.py DATA_DIRECTORY RUNS_DIRECTORY

Each set holds out 30% of its patients, and trains on at most 250 images of the others. The model is
a cheap one on texture features, since the flags depend only on the prepared pixels.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import save_results

import medswarm

TRAINING_IMAGE_COUNT, OTHER_IMAGE_COUNT, IMAGES_PER_PATIENT = 250, 100, 3
MODEL_SETTINGS = {"head.name": "logistic", "data.size": 224, "folds.only": [0]}
SETTINGS = {
    "breast_usg": {"data.classes": ["benign", "malignant"]},
    "nih_cxr": {},
    "brain_cheng": {},
    "idc_patches": {},
}


def list_images(directory: Path) -> pd.DataFrame:
    if (manifest := directory / "labels.csv").exists():
        frame = pd.read_csv(manifest, dtype=str).filter(["image", "label", "labels", "patient_id"])
        return frame.assign(image=[str(directory / name) for name in frame["image"]])
    paths = sorted(directory.rglob("*.png"))
    rows = [(str(path), path.parent.name, path.parent.parent.name) for path in paths]
    return pd.DataFrame(rows, columns=["image", "label", "patient_id"])


def main(data_directory: Path, runs_directory: Path) -> None:
    rng, training, held_out, results = np.random.default_rng(0), {}, {}, {}
    for name in SETTINGS:
        frame = list_images(data_directory.absolute() / name)
        patients = rng.permutation(frame["patient_id"].unique())
        frame = frame.sample(frac=1, random_state=1)
        is_held_out = frame["patient_id"].isin(patients[: int(0.3 * len(patients))])
        training[name], held_out[name] = frame[~is_held_out], frame[is_held_out]
    for name, settings in SETTINGS.items():
        if not (run := runs_directory / name).exists():
            data = {"data.path": training[name].head(TRAINING_IMAGE_COUNT)}
            medswarm.train("ebs-svc", MODEL_SETTINGS | data | settings, out=run)
        model = medswarm.load_model(run)
        frame = model.predict(held_out[name].groupby("patient_id").head(IMAGES_PER_PATIENT))
        patients = frame.groupby("patient")["out_of_distribution"].any()
        results[name] = {"held-out patients": [int(patients.sum()), len(patients)]}
        for other in [other for other in SETTINGS if other != name]:
            flags = model.predict(held_out[other].head(OTHER_IMAGE_COUNT))["out_of_distribution"]
            results[name][other] = [int(flags.sum()), len(flags)]
    save_results("out_of_distribution", results)


if __name__ == "__main__":
    warnings.simplefilter("ignore", medswarm.MedswarmWarning)
    main(*map(Path, sys.argv[1:]))
