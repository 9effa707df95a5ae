"""The tuned model averages several trials."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import medswarm
from medswarm.errors import ConfigError
from medswarm.experiment.config.recipes import load_recipe
from medswarm.experiment.engine import trial_ensemble
from medswarm.experiment.runs.saved_model import Model
from medswarm.experiment.search import ensemble_rules as rules
from medswarm.experiment.search.greedy_average import select_average
from medswarm.storage.state import load_state


def select_equally(candidates, compute_loss, max_size, is_allowed):
    """Replaces `select_average`, so that a test's average does not depend on a tiny fit's noise."""
    numbers = list(candidates[:max_size])
    while not is_allowed(numbers):
        numbers.pop()
    return dict.fromkeys(numbers, 1 / len(numbers))


def read_ensemble(run, fold=0):
    return load_state(run.get_fold_files(fold).result)["record"]["ensemble"]


@pytest.mark.parametrize("seed", range(5))
def test_greedy_average_omits_poor_and_disallowed_trials(seed):
    errors = np.random.default_rng(seed).normal(size=(6, 300))
    errors[1] *= 10

    def compute_loss(weights):
        return np.mean(sum(weight * errors[n] for n, weight in weights.items()) ** 2)

    weights = select_average(range(6), compute_loss, 6, lambda numbers: 5 not in numbers)
    assert weights == dict.fromkeys([0, 2, 3, 4], 0.25) and next(iter(weights)) == 0
    partner = min(range(1, 6), key=lambda n: np.mean((errors[0] + errors[n]) ** 2))
    assert [*select_average(range(6), compute_loss, 2, bool)] == [0, partner]


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("mnasnet-asco", {}, 5),
        ("mnasnet-asco", {"search.trials": 6}, 2),
        ("mnasnet-asco", {"search.guide": "none"}, 1),
        ("ebs-svc", {"head.name": "logistic"}, 1),
        ("ebs-svc", {"head.name": "logistic", "search.ensemble_size": 40}, 30),
    ],
)
def test_ensemble_size(recipe, overrides, expected):
    assert rules.get_ensemble_size(load_recipe(recipe, overrides)) == expected


def test_ensemble_size_must_be_positive():
    with pytest.raises(ConfigError, match="ensemble_size must be auto or at least 1"):
        load_recipe("ebs-svc", {"search.ensemble_size": 0})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"search.max_latency": 15}, 3),
        ({"search.max_latency": 15, "train.flips": True}, 1),
        ({"search.max_parameters": 4.5}, 2),
        ({"search.max_parameters": 9, "train.members": 2}, 2),
    ],
)
def test_limits_bound_the_sum_over_members(overrides, expected):
    config = load_recipe("mnasnet-asco", overrides)
    architectures = {config.model.backbone: {"latency": 4.0, "parameters": 2.0}}
    configs = [config.with_overrides({"train.epochs": count}) for count in range(1, 6)]
    assert sum(rules.meets_limits(configs[:n], architectures) for n in range(1, 6)) == expected


def test_table_model_is_the_mean_of_its_trials_heads(quick, table, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_ensemble, "select_average", select_equally)
    settings = quick("ebs-svc", {"folds.only": [0]})
    run = medswarm.tune("ebs-svc", settings, search={"ensemble_size": 2}, out=tmp_path / "tuned")
    ensemble = read_ensemble(run)
    assert (ensemble["method"], len(ensemble["members"])) == ("heads", 2)
    settings = {name: value for name, value in settings.items() if name != "search.trials"}
    member_runs = [
        medswarm.train("ebs-svc", settings | member["settings"], out=tmp_path / str(index))
        for index, member in enumerate(ensemble["members"])
    ]
    expected = np.mean([entry.predictions["p_sick"] for entry in member_runs], 0)
    # The second head has another seed, which changes the folds of its Platt scaling.
    assert run.predictions["p_sick"].to_numpy() == pytest.approx(expected, abs=0.05)
    trials = pd.read_csv(run.path / "trials.csv")
    assert trials["trial"][trials["chosen"]].tolist() == [ensemble["members"][0]["trial"]]
    assert "their outputs were averaged" in (run.path / "report.html").read_text()
    medswarm.resume(run, decision={"calibrate": True})
    assert len(Model.load(run.get_fold_files(0).model).classifier.head.models) == 2


def test_networks_keep_within_limit_and_resume_without_stored_outputs(
    quick, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial_ensemble, "select_average", select_equally)
    settings = quick("mnasnet-asco", {"folds.only": [0], "train.epochs": 1})
    settings |= {"search.ensemble_size": 3, "search.max_latency": 5, "cluster.concurrent_fits": 2}
    run = medswarm.tune("mnasnet-asco", settings, out=tmp_path / "run")
    ensemble, expected = read_ensemble(run), run.predictions
    assert (ensemble["method"], len(ensemble["members"])) == ("models", 2)  # of 2 ms each
    assert ensemble["fold_count"] == 2
    predictions = medswarm.load_model(run).predict(images).set_index("id").loc[expected["id"]]
    assert predictions["p_sick"].tolist() == pytest.approx(expected["p_sick"].tolist(), abs=1e-5)
    assert len(pd.read_csv(medswarm.explain(run, count=1) / "overlays.csv")) == 1
    files = run.get_fold_files(0)
    files.result.unlink()
    shutil.rmtree(files.trials / "outputs")
    assert_frame_equal(medswarm.resume(run).predictions, expected)


def test_weights_of_trials_with_one_start_are_averaged(quick, tmp_path, monkeypatch):
    from medswarm.experiment.pipeline import network_training

    settings = quick("mnasnet-asco", {"folds.only": [0], "train.epochs": 1})
    monkeypatch.setattr(rules, "have_same_start", lambda configs: True)
    monkeypatch.setattr(trial_ensemble, "select_average", select_equally)
    monkeypatch.setattr(trial_ensemble._Selection, "_score_outputs", lambda *_: 0.5)
    fit_many, biases = network_training.fit_many, []

    def record_biases(*args):
        modules = fit_many(*args)
        biases[:] = [[*module.network.parameters()][-1].detach().clone() for module in modules]
        return modules

    monkeypatch.setattr(network_training, "fit_many", record_biases)
    settings |= {"search.ensemble_size": 2, "search.max_latency": 3, "search.trials": 2}
    run = medswarm.tune("mnasnet-asco", settings, out=tmp_path)
    assert read_ensemble(run)["method"] == "weights"
    (network,) = Model.load(run.get_fold_files(0).model, "cpu").classifier.ensemble.networks
    assert len(biases) == 2 and not torch.equal(*biases)
    torch.testing.assert_close([*network.parameters()][-1].detach(), (biases[0] + biases[1]) / 2)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"train.lr": 0.1, "augment.policy": "full", "model.dropout": 0.1}, True),
        ({}, {"model.backbone": "semnasnet_075"}, False),
        ({}, {"train.members": 2}, False),
        ({"model.pretrained": False}, {"train.lr": 0.1}, False),
    ],
)
def test_same_start(first, second, expected):
    config = load_recipe("mnasnet-asco", first)
    assert rules.have_same_start([config, config.with_overrides(second)]) == expected
