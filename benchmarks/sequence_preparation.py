"""Preparing patients with four MR sequences of 240 × 240 × 155: time and memory, against MONAI.

    python benchmarks/sequence_preparation.py [PATIENTS]

Both read each file, reorient it, rescale its intensities between the 0.1th and 99.9th
percentiles, resize every slice, and store the four channels in 8 bits. The figures are CPU time
in one process.
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np

SEQUENCES, SHAPE, SIDE = ["t1", "t1ce", "t2", "flair"], (240, 240, 155), 224
HEADER_BYTES = 352


def write_patients(root: Path, count: int) -> None:
    """Write noisy ellipsoid volumes. Only the middle slice is compressed anew for each patient."""
    rng = np.random.default_rng(0)
    x, y, z = np.ogrid[-1:1:240j, -1:1:240j, -1:1:155j]
    head = (x / 0.6) ** 2 + (y / 0.75) ** 2 + (z / 0.9) ** 2 < 1
    start = HEADER_BYTES + 2 * SHAPE[0] * SHAPE[1] * (SHAPE[2] // 2)
    end = start + 2 * SHAPE[0] * SHAPE[1]
    for level, name in enumerate(SEQUENCES, 1):
        voxels = (head * rng.normal(400 * level, 60, SHAPE)).astype(np.int16)
        content = nibabel.Nifti1Image(voxels, np.diag([-1, -1, 1, 1])).to_bytes()
        prefix, suffix = gzip.compress(content[:start], 6), gzip.compress(content[end:], 6)
        middle_slice = np.frombuffer(content[start:end], np.int16)
        for patient in range(count):
            patient_slice = gzip.compress(
                (middle_slice + (middle_slice > 0) * np.int16(patient)).tobytes(), 1
            )
            (root / f"p{patient}").mkdir(parents=True, exist_ok=True)
            (root / f"p{patient}/p{patient}_{name}.nii.gz").write_bytes(
                prefix + patient_slice + suffix
            )


def time_medswarm(root: Path, cache: Path) -> None:
    from medswarm.data.loading import load_cohort
    from medswarm.data.prepared import prepare_images
    from medswarm.data.settings import DataSettings

    os.environ.update(MEDSWARM_CACHE=str(cache), LOKY_MAX_CPU_COUNT="1")
    settings = DataSettings(path=str(root), sequences=SEQUENCES, size=SIDE)
    start = time.process_time()
    images = prepare_images(load_cohort(settings, labelled=False), settings)
    assert images.pixels.shape == (len(list(root.iterdir())) * SHAPE[2], 4, SIDE, SIDE)
    print(time.process_time() - start)


def time_monai(root: Path, cache: Path) -> None:
    from monai import data, transforms

    steps = [
        transforms.LoadImaged(SEQUENCES, ensure_channel_first=True),
        transforms.Orientationd(SEQUENCES, "LPS"),
        transforms.ScaleIntensityRangePercentilesd(SEQUENCES, 0.1, 99.9, 0, 255, clip=True),
        transforms.ConcatItemsd(SEQUENCES, "image"),
        transforms.DeleteItemsd(SEQUENCES),
        transforms.Resized("image", (SIDE, SIDE, -1)),
        transforms.CastToTyped("image", np.uint8),
    ]
    start = time.process_time()
    files = [
        {name: str(directory / f"{directory.name}_{name}.nii.gz") for name in SEQUENCES}
        for directory in root.iterdir()
    ]
    dataset = data.PersistentDataset(files, transforms.Compose(steps), cache)
    for batch in data.DataLoader(dataset):
        assert batch["image"].shape == (1, 4, SIDE, SIDE, SHAPE[2])
    print(time.process_time() - start)


def get_resident_bytes(process_group: int) -> int:
    page_count = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has just ended
            fields = path.read_text().rpartition(")")[2].split()
            page_count += int(fields[21]) * (int(fields[2]) == process_group)
    return page_count * os.sysconf("SC_PAGE_SIZE")


def measure_contender(contender: str, root: Path) -> dict[str, float]:
    """Return the CPU seconds excluding imports, and the peak memory of all its processes."""
    cache, peak = root.with_name("cache"), 0
    command = [sys.executable, __file__, contender, str(root), str(cache)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        while process.poll() is None:
            peak = max(peak, get_resident_bytes(process.pid))
            time.sleep(0.2)
        seconds = float(process.stdout.read())
    shutil.rmtree(cache)
    return {"seconds": round(seconds, 1), "peak_mb": peak // 10**6}


def main(patient_count: int) -> None:
    from harness import save_results

    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "scans")
        write_patients(root, patient_count)
        results = {name: measure_contender(name, root) for name in ("ours", "monai")}
    save_results("sequence_preparation", {"patients": patient_count, **results})


if __name__ == "__main__":
    if len(sys.argv) > 2:
        {"ours": time_medswarm, "monai": time_monai}[sys.argv[1]](*map(Path, sys.argv[2:]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 10)
