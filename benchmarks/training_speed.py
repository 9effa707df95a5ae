"""Five folds of MnasNet at 224 px on a CPU: time and held-out accuracy of medswarm and tuned MONAI.

Each contender has a process of its own, since the allocator's settings are process-wide. Its time
covers reading the images, and training and predicting each fold, but not the imports.
"""

import argparse
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from harness import run_in_subprocess, save_results
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GroupKFold
from slices import write_slices
from training_peers import DEVICE, Medswarm, Monai, Training

from medswarm.models.hardware import has_native_bf16

LIBRARIES = {"medswarm": "medswarm.models.training.scheduler", "monai": "monai"}
FOLD_COUNT, BATCH_SIZE = 5, 32
# Large, bright lesions, which a network learns in a few steps.
LESION_SCALE = 2.5


def cross_validate(name: str, manifest: Path, epoch_count: int, resizing: bool) -> dict[str, float]:
    torch.jit.interface = lambda cls: cls  # MONAI 1.6 needs it, and torch 2.16 has removed it
    import_module(LIBRARIES[name])
    torch.manual_seed(0)
    table = pd.read_csv(manifest)
    labels, classes = pd.factorize(table["label"], sort=True)
    splits = list(GroupKFold(FOLD_COUNT).split(table, groups=table["patient_id"]))
    trainings = [Training(len(rows), 0, epoch_count, BATCH_SIZE, rows=rows) for rows, _ in splits]
    probabilities = np.zeros((len(labels), len(classes)))
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    contender = Monai(manifest) if name == "monai" else Medswarm(manifest, resizing=resizing)
    for network, (_, rows) in zip(contender.train(trainings, bool), splits, strict=True):
        probabilities[rows] = contender.predict_logits(network, rows).softmax(1).numpy()
    return {
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
        "balanced_accuracy": round(balanced_accuracy_score(labels, probabilities.argmax(1)), 3),
        "auroc": round(roc_auc_score(np.eye(len(classes))[labels], probabilities), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=40, help="generated images, at least 40")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--resizing", action="store_true", help="set train.progressive_resizing")
    options = parser.parse_args()
    if DEVICE.type != "cpu":
        sys.exit("This benchmark is for a CPU: hide the GPU, or run benchmarks/cuda.py.")
    with TemporaryDirectory() as directory:
        os.environ["MEDSWARM_CACHE"] = directory
        manifest = write_slices(
            Path(directory) / "slices", options.images, lesion_scale=LESION_SCALE
        )
        results = {
            name: run_in_subprocess(
                cross_validate, name, manifest, options.epochs, options.resizing
            )
            for name in LIBRARIES
        }
    ratios = {
        clock: round(results["monai"][clock] / results["medswarm"][clock], 2)
        for clock in ("seconds", "cpu_seconds")
    }
    conditions = vars(options) | {"threads": torch.get_num_threads()}
    suffix = "_without_bf16" * (not has_native_bf16(DEVICE)) + "_resizing" * options.resizing
    save_results(f"training_speed_cpu{suffix}", conditions | results | {"speedup": ratios})


if __name__ == "__main__":
    main()
