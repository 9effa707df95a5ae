"""CPU time of image preparation in one process: against MONAI, and at ten times the size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

SLICE_COUNT, SLICE_SIDE, MODEL_SIDE = 300, 512, 224
SCALING = {"files": (1_000, 128), "npz": (5_000, 50)}  # the smaller count, and the image side


def generate_images(count: int, side: int, channels: int = 1) -> np.ndarray:
    """Return distinct images with smooth structure and noise, which compress like scans."""
    rng = np.random.default_rng(0)
    base = cv2.resize(rng.integers(0, 200, (8, 8, channels), np.uint8), (side, side))
    images = np.repeat((base + rng.integers(0, 8, base.shape, np.uint8))[None], count, axis=0)
    images.reshape(count, -1)[:, :4] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
    return images


def write_files(directory: Path, count: int, side: int) -> Path:
    directory.mkdir()
    for index, image in enumerate(generate_images(count, side)):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory


def write_npz(stem: Path, count: int, side: int) -> Path:
    np.savez(stem, images=generate_images(count, side, channels=3))
    return stem.with_suffix(".npz")


def measure_in_process(path: str, size: int) -> dict[str, float]:
    from medswarm.data.loading import load_cohort
    from medswarm.data.prepared import prepare_images
    from medswarm.data.settings import DataSettings

    settings = DataSettings(path=path, size=size, resize="stretch")
    start = time.process_time()
    images = prepare_images(load_cohort(settings, labelled=False), settings)
    seconds = time.process_time() - start
    peak_kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {
        "images": len(images.pixels),
        "decoded": images.decoded,
        "seconds": round(seconds, 3),
        "peak_mb": peak_kilobytes // 1024,
    }


def measure_in_subprocess(path: Path, size: int) -> dict[str, float]:
    """Run `measure_in_process` in a new process, to isolate its peak memory."""
    environment = {**os.environ, "MEDSWARM_CACHE": f"{path}.cache", "LOKY_MAX_CPU_COUNT": "1"}
    command = [sys.executable, __file__, str(path), str(size)]
    return json.loads(subprocess.check_output(command, env=environment))


def time_monai(directory: Path) -> float:
    from monai import data, transforms

    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Resize((MODEL_SIDE, MODEL_SIDE)),
    ]
    start = time.process_time()
    files = sorted(map(str, directory.iterdir()))
    dataset = data.PersistentDataset(files, transforms.Compose(steps), f"{directory}.monai")
    for _ in data.DataLoader(dataset, batch_size=32):
        pass
    return round(time.process_time() - start, 3)


def compare_with_monai(root: Path) -> dict[str, object]:
    directory = write_files(root / "slices", SLICE_COUNT, SLICE_SIDE)
    results: dict[str, object] = {}
    for run in ("first_run", "second_run"):
        results[run] = {
            "ours": measure_in_subprocess(directory, MODEL_SIDE),
            "monai_seconds": time_monai(directory),
        }
    cv2.imwrite(str(directory / "0.png"), ~generate_images(1, SLICE_SIDE)[0])
    return {**results, "one_file_changed": measure_in_subprocess(directory, MODEL_SIDE)}


def main() -> None:
    from harness import save_results

    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        results = {"slices_512_to_224": compare_with_monai(root)}
        for kind, (count, side) in SCALING.items():
            write = write_files if kind == "files" else write_npz
            results[f"{kind}_{side}_px"] = {
                f"{factor}x": measure_in_subprocess(
                    write(root / f"{kind}{factor}", count * factor, side), side
                )
                for factor in (1, 10)
            }
    save_results("preparation", results)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure_in_process(sys.argv[1], int(sys.argv[2]))))
    else:
        main()
