"""Runs the medswarm command in a subprocess, and generates its input data."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from sklearn.datasets import make_classification

MEDSWARM_COMMAND = [sys.executable, "-m", "medswarm"]


def measure_command(*arguments: object) -> dict[str, float]:
    """Return the command's wall time, including start-up, and its peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([*MEDSWARM_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"medswarm {arguments} failed with wait status {status}.")
    return {
        "seconds": round(time.perf_counter() - start, 2),
        "gigabytes": round(usage.ru_maxrss / 1e6, 2),
    }


def write_table(path: Path, row_count: int) -> Path:
    values, labels = make_classification(row_count, 12, n_informative=6, random_state=0)
    pd.DataFrame(values.round(4)).add_prefix("x").assign(label=labels).to_csv(path, index=False)
    return path
