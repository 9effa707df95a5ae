"""Held-out coverage of the conformal prediction sets of `decision.coverage`.

Usage: python benchmarks/conformal_coverage.py COHORT_COUNT [TABLE.csv ...]

Each simulated design gets COHORT_COUNT cohorts, and each table as many fold seeds.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from harness import save_results

from medswarm.experiment.engine.inner_validation import fit_decisions, fit_with_validation
from medswarm.experiment.engine.request import Request
from medswarm.experiment.runs.held_out import Predictions

COVERAGE = 0.9
PATIENT_COUNT, FEATURE_COUNT = 200, 6
# Name: the class count, the maximum number of rows per patient, and further settings.
DESIGNS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "2 classes": (2, 1, {}),
    "2 classes, 1 to 6 rows per patient": (2, 6, {}),
    "4 classes, 1 to 6 rows per patient": (4, 6, {"decision.calibrate": True}),
    "4 grades": (4, 1, {"data.ordered": ["0", "1", "2", "3"]}),
}


def draw_cohort(seed: int, class_count: int, max_row_count: int) -> pd.DataFrame:
    """Return a table whose rows share their patient's label and half of their variance."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(PATIENT_COUNT, FEATURE_COUNT))
    latent = features[:, :3].sum(1) + rng.normal(size=PATIENT_COUNT)
    labels = np.digitize(latent / 2, [0] if class_count == 2 else [-0.67, 0, 0.67])
    patients = np.repeat(np.arange(PATIENT_COUNT), rng.integers(1, max_row_count + 1, len(labels)))
    rows = features[patients] + rng.normal(size=(len(patients), FEATURE_COUNT))
    return pd.DataFrame(rows).add_prefix("x").assign(patient_id=patients, label=labels[patients])


def measure_sets(settings: dict[str, Any], directory: Path) -> list[float]:
    """Cross-validate, and return the coverage of the cases and of the samples, and the set size."""
    overrides = {"head.name": "logistic", "decision.coverage": COVERAGE, "device": "cpu"}
    study = Request("auto", overrides | settings, tuned=False).build_setup().study
    samples, case_hits, sample_hits, sizes = study.samples, [], [], []
    for fold, split in enumerate(study.splits):
        context = study.create_context(study.config, fold, split.train, split.validation)
        fitted = fit_with_validation(study, fold, context, directory)
        decision, _ = fit_decisions(study, fold, study.config.decision, fitted.validation)
        outputs = fitted.classifier.predict_outputs(samples, split.test)
        *_, sets, case_sets = Predictions.from_raw_outputs(samples, split.test, outputs, decision)
        assert sets is not None
        assert case_sets is not None
        case_rows = samples.get_cases(split.test).first_rows
        case_hits += [*case_sets[np.arange(len(case_rows)), samples.y_true[case_rows]]]
        sample_hits += [*sets[np.arange(len(sets)), samples.y_true[split.test]]]
        sizes += [*case_sets.sum(1)]
    return [float(np.mean(values)) for values in (case_hits, sample_hits, sizes)]


def summarize_cohorts(results: Iterable[list[float]]) -> dict[str, dict[str, float]]:
    """Return the mean and the standard error of each result of `measure_sets`."""
    frame = pd.DataFrame(results, columns=["case_coverage", "sample_coverage", "set_size"])
    return frame.agg(["mean", "sem"]).round(4).to_dict()


def main(cohort_count: int, tables: list[str]) -> None:
    figures = {}
    with TemporaryDirectory() as directory:
        path = Path(directory) / "cohort.csv"
        for name, (class_count, max_row_count, settings) in DESIGNS.items():
            results = []
            for seed in range(cohort_count):
                draw_cohort(seed, class_count, max_row_count).to_csv(path, index=False)
                results.append(measure_sets({"data.path": path, **settings}, path.parent))
            figures[name] = summarize_cohorts(results)
        for table in tables:
            runs = ({"data.path": table, "seed": seed} for seed in range(cohort_count))
            figures[Path(table).name] = summarize_cohorts(
                measure_sets(run, path.parent) for run in runs
            )
    save_results("conformal_coverage", {"cohorts": cohort_count, **figures})


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
