"""Fitness evaluations per second for a 9-5-2 network, compared with two peer libraries.

medswarm trains the folds of a table the size of Wisconsin. The peers run their standard PSO on one
training fold. Rates are per CPU second on one thread, and the contenders take turns.
"""

from functools import partial
from statistics import median

import numpy as np
import torch
from harness import measure_min_cpu_seconds, save_results
from mealpy import PSO, FloatVar
from metaperceptron import MhaMlpClassifier
from peer_rate import count_calls
from sklearn.datasets import make_classification
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from medswarm.models.swarm.rmo_classifier import RMOClassifier

BUDGET, PEER_BUDGET, FOLD_COUNT, ROUND_COUNT = 10_000, 1500, 10, 3
TABLE = make_classification(700, 9, n_informative=5, random_state=0)
X, y = (part[:630] for part in TABLE)


class NumpyNetwork:
    targets = np.eye(2)[y]

    def compute_error(self, weights: np.ndarray) -> float:
        activations = np.tanh(X @ weights[:45].reshape(9, 5) + weights[45:50])
        outputs = 1 / (1 + np.exp(-(activations @ weights[50:60].reshape(5, 2) + weights[60:])))
        return np.mean((outputs - self.targets) ** 2)


def fit_mealpy(population: int) -> None:
    bounds = FloatVar([-5] * 62, [5] * 62)
    problem = {
        "obj_func": NumpyNetwork().compute_error,
        "bounds": bounds,
        "minmax": "min",
        "log_to": None,
    }
    PSO.OriginalPSO(PEER_BUDGET // population, population).solve(problem, seed=0)


def fit_metaperceptron(population: int) -> None:
    MhaMlpClassifier(
        hidden_layers=(5,),
        act_names="Tanh",
        dropout_rates=None,
        optim="OriginalPSO",
        optim_params={"epoch": PEER_BUDGET // population, "pop_size": population},
        verbose=False,
    ).fit(X, y)


def cross_validate(population: int, fold_count: int) -> None:
    """Fit the folds together, as `medswarm train rmo-nn` does, and predict their held-out rows."""
    (features, labels), model = TABLE, RMOClassifier(population=population)
    splits = list(StratifiedKFold(fold_count).split(features, labels))
    models = model.fit_many((features[train], labels[train]) for train, _ in splits)
    for fitted_model, (_, test) in zip(models, splits, strict=True):
        fitted_model.predict(features[test])


def measure_rates(population: int) -> dict[str, object]:
    mealpy, perceptron = partial(fit_mealpy, population), partial(fit_metaperceptron, population)
    one_by_one = partial(cross_val_predict, RMOClassifier(population=population), *TABLE, cv=5)
    jobs = {  # each with its evaluation count
        "ten_folds": (partial(cross_validate, population, FOLD_COUNT), FOLD_COUNT * BUDGET),
        "metaperceptron": (
            perceptron,
            count_calls(perceptron, MhaMlpClassifier, "objective_function"),
        ),
        "five_folds": (partial(cross_validate, population, 5), 5 * BUDGET),
        "five_folds_one_by_one": (one_by_one, 5 * BUDGET),
        "mealpy": (mealpy, count_calls(mealpy, NumpyNetwork, "compute_error")),
    }
    rounds = [
        {name: count / measure_min_cpu_seconds(job, 1) for name, (job, count) in jobs.items()}
        for _ in range(ROUND_COUNT)
    ]
    return {
        "population": population,
        "median_rates": {name: round(median(rates[name] for rates in rounds)) for name in jobs},
        "times_metaperceptron": {
            name: [round(rates[name] / rates["metaperceptron"]) for rates in rounds]
            for name in jobs
            if "folds" in name
        },
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    save_results("network_fitness", [measure_rates(population) for population in (30, 100)])
