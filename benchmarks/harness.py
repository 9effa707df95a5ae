"""Timing and result storage for all benchmarks."""

import json
import os
import subprocess
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from cpuinfo import get_cpu_info

RESULTS_DIRECTORY = Path(os.environ.get("BENCHMARK_RESULTS", Path(__file__).parent / "results"))


def measure_min_seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall time of `repeats` runs, which has the least scheduling noise."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_min_cpu_seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum CPU time of `repeats` runs, which other processes do not inflate."""
    return min(timeit.repeat(job, timer=time.process_time, repeat=repeats, number=1))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, to isolate process-wide settings between libraries."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@cache
def describe_hardware() -> str:
    hardware = f"{get_cpu_info()['brand_raw']}, {os.cpu_count()} cores"
    return hardware + (f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "")


def get_commit() -> str:
    """Return the abbreviated commit of this checkout, with "-dirty" if the product was edited.

    `BENCHMARK_COMMIT` overrides it, for a copy of the source that is not a git repository.
    """
    if commit := os.environ.get("BENCHMARK_COMMIT"):
        return commit

    def run_git(*arguments: str) -> str:
        repository = Path(__file__).parents[1]
        return subprocess.check_output(["git", *arguments], cwd=repository, text=True).strip()

    is_dirty = bool(run_git("status", "--porcelain", "--", "src", "configs"))
    return run_git("rev-parse", "--short", "HEAD") + "-dirty" * is_dirty


def save_results(name: str, results: Any, echo: bool = True) -> None:
    """Print `results` and save them, with the commit and the hardware, as results/<name>.json."""
    content = {
        "commit": get_commit(),
        "hardware": describe_hardware(),
        "torch": torch.__version__,
        "figures": results,
    }
    text = json.dumps(content, indent=1)
    if echo:
        print(text)
    path = RESULTS_DIRECTORY / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")
