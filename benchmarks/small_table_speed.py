"""The CPU time of `train auto` on small tables.

    python benchmarks/small_table_speed.py DATA_DIRECTORY

On Pima, the whole command, from process start to the report, is compared with a process that only
imports torch, scikit-learn and pandas. On 200 generated rows, `medswarm.train` is timed after its
imports, with the blend and with the logistic head.
"""

import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import MEDSWARM_COMMAND, write_table
from experiments import DATASETS
from harness import save_results

import medswarm


def measure_process_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_train_seconds(path: Path, head: str, output_directory: Path) -> float:
    start = time.process_time()
    medswarm.train("auto", {"data.path": path, "head.name": head}, out=output_directory)
    return time.process_time() - start


def measure_cpu_seconds(pima_path: Path) -> dict[str, float]:
    with TemporaryDirectory() as name:
        directory = Path(name)
        path = write_table(directory / "table.csv", 200)
        arguments = ["train", "auto", "--data.path", pima_path, "--out", directory / "pima"]
        measure_train_seconds(path, "logistic", directory / "warm-up")  # imports the libraries
        return {
            "imports": measure_process_seconds(
                sys.executable, "-c", "import torch, sklearn, pandas"
            ),
            "pima command": measure_process_seconds(*MEDSWARM_COMMAND, *arguments),
            "200 rows, logistic": measure_train_seconds(path, "logistic", directory / "logistic"),
            "200 rows, auto": measure_train_seconds(path, "auto", directory / "auto"),
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore", medswarm.MedswarmWarning)
    times = measure_cpu_seconds(Path(sys.argv[1], DATASETS["pima"][1]))
    seconds = {key: round(value, 2) for key, value in times.items()}
    ratio = round(seconds["pima command"] / seconds["imports"], 2)
    save_results("small_table_speed", {"cpu_seconds": seconds, "pima command / imports": ratio})
