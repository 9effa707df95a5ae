import numpy as np
import pytest
import torch
from sklearn.base import clone

from medswarm.models.swarm import shared_generations, swarm_training
from medswarm.models.swarm.eelm_classifier import EELMClassifier
from medswarm.models.swarm.rmo_classifier import RMOClassifier
from medswarm.models.training.lockstep import run_in_lockstep
from medswarm.optimizers import create, group
from medswarm.optimizers.group import STACKABLE_METHODS, OptimizerGroup


@pytest.fixture
def group_sizes(monkeypatch):
    sizes, run_as_members = [], shared_generations._run_as_members

    def record_size(trainings):
        sizes.append(len(trainings))
        run_as_members(trainings)

    monkeypatch.setattr(shared_generations, "_run_as_members", record_size)
    return sizes


@pytest.fixture
def datasets(blobs):
    X, y = blobs
    return [(X[5:], y[5:]), (X[:-22], y[:-22]), (X[:, :2], y), (X[::2], y[::2])]


@pytest.mark.parametrize("method", [*STACKABLE_METHODS, "rmo-printed", "iwca-apso-printed"])
@pytest.mark.parametrize("dimension", [3, 13])  # the member count, and the population size
def test_stacked_optimizers_reach_the_state_that_they_reach_alone(method, dimension):
    def create_members():
        bounds = [torch.full((dimension,), 1.0 + seed) for seed in range(3)]
        return [
            create(method, -bound, bound, budget=100, population=13, seed=seed)
            for seed, bound in enumerate(bounds)
        ]

    def evaluate(x):
        return (x - 0.3).abs().amax(-1).masked_fill(x[..., 0] > 0.8, torch.nan)

    members = create_members()
    optimizers = OptimizerGroup(members)
    for limit in 50, 100:
        while optimizers.has_budget(limit):
            optimizers.tell(evaluate(optimizers.ask()))
        assert optimizers._stack
        optimizers.close()
    for member, expected in zip(members, create_members(), strict=True):
        while not expected.done:
            expected.tell(evaluate(expected.ask()))
        actual_state, expected_state = member.state_dict()["state"], expected.state_dict()["state"]
        torch.testing.assert_close(actual_state, expected_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("parameters", "expected_sizes"),
    [
        ({}, [3]),
        ({"hidden": (), "loss": "log_loss", "balanced": True}, [3]),
        ({"hidden": (4, 3), "trainer": "swarm-bp-ern", "steps": 2}, [3]),
        ({"batch_size": 160}, [2]),
        ({"method": "ggo"}, []),
        ({"trainer": "adam", "steps": 2}, []),
    ],
    ids=str,
)
def test_fit_many_equals_fit(datasets, group_sizes, parameters, expected_sizes):
    model = RMOClassifier(budget=400, **parameters)
    for actual, dataset in zip(model.fit_many(datasets), datasets, strict=True):
        expected = clone(model).fit(*dataset)
        np.testing.assert_array_equal(actual.weights_, expected.weights_)
        np.testing.assert_array_equal(actual.history_, expected.history_)
    assert group_sizes == expected_sizes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_stacked_members_equal_separate_members(blobs, device, monkeypatch):
    monkeypatch.setattr(swarm_training, "BLOCK_EVALUATIONS", 100)
    model = EELMClassifier(4, 3, budget=250, batch_size=100, device=device)
    actual = clone(model).fit(*blobs)
    monkeypatch.setattr(group, "get_stack_key", lambda optimizer: None)
    np.testing.assert_array_equal(actual.weights_, model.fit(*blobs).weights_)


def test_lockstep_tasks_share_generations_in_each_round(datasets, group_sizes):
    weights = {}

    def fit_twice(index):
        models = [RMOClassifier(budget=budget).fit(*datasets[index]) for budget in (100, 200)]
        weights[index] = models[1].weights_

    run_in_lockstep(fit_twice, [0, 1, 3], max_count=2)
    assert group_sizes == [2, 2]
    for index in 0, 1, 3:
        expected = RMOClassifier(budget=200).fit(*datasets[index])
        np.testing.assert_array_equal(weights[index], expected.weights_)


def test_failed_lockstep_task_unwinds_the_others(blobs):
    ended_tasks = []

    def fit_or_fail(index):
        try:
            RMOClassifier(hidden=(index,), budget=100).fit(*blobs)
        finally:
            ended_tasks.append(index)

    with pytest.raises(ValueError, match="at least 1"):
        run_in_lockstep(fit_or_fail, [2, 0, 3], max_count=3)
    assert ended_tasks == [0, 2]
    assert shared_generations.training_submitter.get() is None
