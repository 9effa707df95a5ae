"""CPU time and memory of the tasks and their tools, at a usual size and at ten times that size.

Usage: python benchmarks/task_growth.py [SCENARIO ...]. Linux only, since it reads /proc.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from harness import save_results
from sklearn.datasets import make_blobs
from slices import write_slices

import medswarm
from medswarm.data.loading import load_cohort
from medswarm.data.prepared import prepare_images
from medswarm.data.settings import DataSettings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import mask_files

ROW_COUNT, PREDICTED_ROW_COUNT, SLICE_COUNT, SLICE_SIDE = 1000, 2000, 40, 512
GRADES = ["none", "mild", "moderate", "severe"]
ONE_FOLD = {"folds.only": [0], "train.final": False}
OUTCOME_SETTINGS = {
    "regression": {"data.task": "regression"},
    "survival": {"data.time": "days", "data.event": "died"},
}

Steps = Iterator[tuple[str, Callable[[], object]]]


def write_table(path: Path, row_count: int, task: str, shift: float = 0) -> Path:
    """Write 12 numeric columns and the target of `task`. `shift` is added to one row in ten."""
    rng = np.random.default_rng(row_count)
    values = rng.normal(size=(row_count, 12))
    signal = values[:, :4].sum(1) / 2 + values[:, 4] * values[:, 5] / 2
    values[::10, 0] += shift
    label = signal + rng.normal(size=row_count)
    days, follow_up = rng.exponential([np.exp(-signal), np.ones(row_count)]) * 1000
    targets = {
        "classes": {"label": np.where(label > 0, "sick", "well")},
        "grades": {"label": pd.qcut(label, len(GRADES), GRADES)},
        "regression": {"label": label.round(3)},
        "survival": {"days": np.ceil(np.minimum(days, follow_up)), "died": 1 * (days < follow_up)},
    }
    frame = pd.DataFrame(values.round(3)).add_prefix("x").assign(**targets[task])
    frame.assign(patient_id=[f"P{index}" for index in range(row_count)]).to_csv(path, index=False)
    return path


def list_outcome_steps(task: str, directory: Path, factor: int) -> Steps:
    path = write_table(directory / "table.csv", ROW_COUNT * factor, task)
    train = partial(medswarm.train, "auto", data={"path": path})
    settings = OUTCOME_SETTINGS[task]
    yield "auto, one fold", partial(train, settings | ONE_FOLD, out=directory / "auto")
    linear_settings = settings | {"head.name": "linear"}
    yield "linear, five folds", partial(train, linear_settings, out=directory / "linear")
    path = write_table(directory / "new.csv", PREDICTED_ROW_COUNT * factor, task)
    yield "predict", partial(medswarm.predict, directory / "auto", path)


def list_class_steps(directory: Path, factor: int) -> Steps:
    path, run = (
        write_table(directory / "table.csv", ROW_COUNT * factor, "classes"),
        directory / "run",
    )
    settings = {"data.path": path, "head.name": "logistic", "decision.coverage": 0.9}
    yield "conformal sets, five folds", partial(medswarm.train, "auto", settings, out=run)
    table = pd.read_csv(path)
    scores = table[["patient_id"]].assign(score=(3 - table["x0"]).round().clip(1, 5))
    compare = partial(medswarm.compare, [run, scores], out=directory / "reader")
    yield "compare with a reader", compare
    path = write_table(directory / "new.csv", PREDICTED_ROW_COUNT * factor, "classes", shift=12)
    yield "predict with out-of-distribution flags", partial(medswarm.predict, run, path)


def list_grade_steps(directory: Path, factor: int) -> Steps:
    """Train on the same four labels as classes and as grades. The images' labels are random."""
    manifest = write_slices(directory / "slices", 160 * factor, 32)
    frame = pd.read_csv(manifest)
    grades = np.random.default_rng(0).permutation(np.resize(GRADES, len(frame) // 4))
    frame.assign(label=grades.repeat(4)).to_csv(manifest, index=False)
    # Without head.name, `auto` would train a network on the larger cohort.
    pooled_head = {"head.name": "pooled", "model.pretrained": False}
    inputs = {
        "images": {"data.path": manifest, "data.size": 32} | pooled_head,
        "table": {"data.path": write_table(directory / "table.csv", 300 * factor, "grades")},
    }
    for kind, settings in inputs.items():
        for task, order in (("classes", None), ("grades", GRADES)):
            os.environ["MEDSWARM_CACHE"] = str(directory / f"{task}-cache")
            overrides = settings | ONE_FOLD | {"data.ordered": order}
            train = partial(medswarm.train, "auto", overrides, out=directory / f"{kind}-{task}")
            yield f"{kind} as {task}, one fold", train


def list_wide_steps(directory: Path, factor: int) -> Steps:
    data = make_blobs(300, 2000 * factor, centers=2, cluster_std=8, random_state=0)
    settings = {"data.path": data, "data.independent": True, "head.name": "eelm"} | ONE_FOLD
    yield "eelm, one fold", partial(medswarm.train, "auto", settings, out=directory / "run")
    yield "EELMClassifier.fit", partial(medswarm.EELMClassifier().fit, *data)


def list_mask_steps(directory: Path, factor: int) -> Steps:
    """Prepare one series, whose mask is a disc on each slice."""
    slice_count, shape = SLICE_COUNT * factor, (SLICE_SIDE, SLICE_SIDE)
    series, centre, radius = mask_files.build_axial_series(slice_count, shape), SLICE_SIDE / 2, 60
    disc = np.hypot(*(np.indices(shape) - centre)) < radius
    masks, angles = np.broadcast_to(disc, (slice_count, *shape)), np.linspace(0, 2 * np.pi, 200)
    polygon = centre + radius * np.column_stack([np.sin(angles), np.cos(angles)])
    datasets = {
        "SEG": mask_files.build_segmentation(series, {"lesion": masks}),
        "RTSTRUCT": mask_files.build_structure_set(
            series, {"lesion": [(index, polygon) for index in range(slice_count)]}
        ),
    }
    for name, dataset in datasets.items():
        series.write_images(directory / name / "images", masks)
        mask_files.save_dataset(dataset, directory / name / "mask.dcm")
        yield name, partial(prepare_masked_images, directory / name)


def prepare_masked_images(directory: Path) -> None:
    settings = DataSettings(path=str(directory), size=224)
    images = prepare_images(load_cohort(settings, labelled=False), settings, masks=True)
    assert images.masks is not None and images.masks.any(axis=(1, 2)).all()


SCENARIOS = {
    "regression": partial(list_outcome_steps, "regression"),
    "survival": partial(list_outcome_steps, "survival"),
    "classes": list_class_steps,
    "grades": list_grade_steps,
    "wide": list_wide_steps,
    "masks": list_mask_steps,
}


def read_megabytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) // 1024


def measure_step(step: Callable[[], object]) -> dict[str, float]:
    """Return the CPU seconds of `step`, and its peak memory above that at its start."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's VmHWM
    start_megabytes, start_time = read_megabytes("VmRSS"), time.process_time()
    step()
    seconds = round(time.process_time() - start_time, 2)
    return {"seconds": seconds, "added_mb": read_megabytes("VmHWM") - start_megabytes}


def measure_scenario(name: str, factor: int) -> dict[str, dict[str, float]]:
    with TemporaryDirectory() as directory:
        os.environ |= {"MEDSWARM_CACHE": f"{directory}/cache", "LOKY_MAX_CPU_COUNT": "1"}
        steps = SCENARIOS[name](Path(directory), factor)
        return {title: measure_step(step) for title, step in steps}


if __name__ == "__main__":
    warnings.simplefilter("ignore", medswarm.MedswarmWarning)
    names = sys.argv[1:] or [*SCENARIOS]
    measure_scenario(names[0], 1)  # imports most modules
    for name in names:
        results = {f"{factor}x": measure_scenario(name, factor) for factor in (1, 10)}
        save_results(f"task_growth/{name}", results)
