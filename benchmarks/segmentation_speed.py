"""Segment one megapixel into four clusters, against scikit-fuzzy's c-means.

python benchmarks/segmentation_speed.py [MAMMOGRAM]

The figures are CPU time, except those of CUDA and of the mammogram.
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from tempfile import TemporaryDirectory

import torch
from harness import measure_min_cpu_seconds, measure_min_seconds, save_results
from phantoms import add_noise, generate_phantom

from medswarm.imaging.segmentation.segmenter import METHODS, segment

# The child reports its own peak: getrusage would include this process's memory at the fork.
END_TO_END_SCRIPT = """
import re, sys
from pathlib import Path
from medswarm.data.settings import DataSettings
from medswarm.experiment.commands.segment import segment_images
segment_images(DataSettings(path=sys.argv[1]), Path(sys.argv[2]))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def measure_end_to_end(path: str) -> dict[str, float]:
    """Start Python, read, segment, and write the mask and the overlay."""
    with TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        kilobytes = subprocess.check_output(
            [sys.executable, "-c", END_TO_END_SCRIPT, path, output_directory]
        )
        return {"seconds": time.perf_counter() - start, "peak_gb": int(kilobytes) * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mammogram", nargs="?", help="a full-size image to time from start-up")
    mammogram = parser.parse_args().mammogram
    from skfuzzy import cmeans

    image = add_noise(generate_phantom(0, side=1024), "gaussian", 30, seed=0)
    values = image.reshape(1, -1).astype(float)
    # The tolerance and iteration limit of scikit-fuzzy's example.
    peer_seconds = measure_min_cpu_seconds(
        lambda: cmeans(values, 4, 2, error=0.005, maxiter=1000, seed=0), repeats=1
    )
    results: dict[str, object] = {"scikit-fuzzy cmeans": {"seconds": peer_seconds}}
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        measure = measure_min_cpu_seconds if device == "cpu" else measure_min_seconds
        for method in METHODS:
            seconds = measure(partial(segment, image, method, device=device))
            results[f"{method} on {device}"] = {
                "seconds": seconds,
                "speedup": peer_seconds / seconds,
            }
    if mammogram:
        results["mammogram"] = measure_end_to_end(mammogram)
    save_results("segmentation_speed", results)


if __name__ == "__main__":
    main()
