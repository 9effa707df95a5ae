"""Counts how often a comparison with a reader reports that the model adds, in simulation.

Run `python benchmarks/reader_comparison.py`. Each cohort has 250 patients in 5 folds, 40% of them
positive, and the reader's score has six categories.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
from harness import save_results
from scipy.special import expit

from medswarm.evaluation.comparison.reader.matching import Pairing
from medswarm.evaluation.comparison.reader.reader_tests import analyze_reader
from medswarm.evaluation.comparison.reader.targets import BinaryTarget
from medswarm.tasks.multiclass import MULTICLASS

COHORT_COUNT, PATIENT_COUNT = 300, 250
CUTS = [-0.8, 0, 0.7, 1.4, 2.2]
# The model's logit, from the label, the reader's category and standard normal noise.
SCENARIOS = {
    "pure noise": lambda y_true, category, noise: noise,
    "the reader's category plus noise": lambda y_true, category, noise: category + noise - 3,
    "independent evidence": lambda y_true, category, noise: y_true + noise,
}


def measure_gain_rate(compute_logits, rng):
    run = SimpleNamespace(task=MULTICLASS, metrics={"classes": ["0", "1"]}, disagreement=0.0)
    ids, gain_count = np.arange(PATIENT_COUNT), 0
    y_true = (ids < 0.4 * PATIENT_COUNT).astype(int)
    labels = y_true.astype(str)
    rows = pd.DataFrame({"id": ids, "group": ids, "fold": ids % 5, "label": labels})
    for _ in range(COHORT_COUNT):
        reader_noise, model_noise = rng.normal(size=(2, PATIENT_COUNT))
        categories = np.digitize(1.5 * y_true + reader_noise, CUTS)
        outputs = expit(compute_logits(y_true, categories, model_noise))
        cohort = rows.assign(predicted=labels, p_0=1 - outputs, p_1=outputs)
        pairing = Pairing(cohort.assign(reader_score=categories), "patient", [])
        result = analyze_reader("reader", pairing, {}, BinaryTarget(run, "1"), "auroc")
        gain_count += result.combined_test.low > 0
    return gain_count / COHORT_COUNT


if __name__ == "__main__":
    rates = {
        name: round(measure_gain_rate(compute_logits, np.random.default_rng(0)), 4)
        for name, compute_logits in SCENARIOS.items()
    }
    save_results("reader_comparison", {"cohorts": COHORT_COUNT, **rates})
