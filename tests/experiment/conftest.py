import cv2
import numpy as np
import pandas as pd
import pytest

import medswarm
from medswarm.models.heads import blend_members

TINY_NETWORK = {"model.backbone": "test_efficientnet", "model.pretrained": False}
TINY_NETWORK |= {"data.size": 32, "data.clahe": 0}
# Overrides that make each recipe fast.
RECIPE_OVERRIDES = {
    "mnasnet-asco": {
        **TINY_NETWORK,
        "train.epochs": 3,
        "search.latency": 2,
        "search.space": {"train.lr": {"low": 1e-3, "high": 1e-2}, "model.dropout": [0.1, 0.3]},
    },
    "cnn-rmo": {**TINY_NETWORK, "augment.copies": 2, "head.budget": 600},
    "eelm": {"data.size": 32, "head.budget": 100, "head.members": 2},
    "rmo-nn": {"head.budget": 1000},
    "ggo-mlp": {"select.budget": 100, "head.steps": 40},
    "ebs-svc": {},
    "ebs-adaboost": {"head.trees": 10},
    "ebs-gpc": {},
    "auto": {},
}
IMAGE_RECIPES = ("mnasnet-asco", "cnn-rmo", "eelm")


def _write_images(directory, patients=24, seed=0, signal=True, prefix="P"):
    """Write two images per patient and a manifest. With `signal`, "sick" has a bright square."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    for index in range(2 * patients):
        is_sick = index // 2 % 2
        image = rng.normal(80, 30, (36, 40))
        top, left = rng.integers(4, 14, 2)
        image[top : top + 16, left : left + 16] += 120 * is_sick * signal
        cv2.imwrite(str(directory / f"{index}.png"), image.clip(0, 255).astype(np.uint8))
        rows.append((f"{index}.png", "sick" if is_sick else "well", f"{prefix}{index // 2}"))
    frame = pd.DataFrame(rows, columns=["image", "label", "patient_id"])
    frame.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def _write_table(path, rows=120, features=4, seed=0, signal=True):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, features)).round(4)).add_prefix("x")
    is_sick = np.arange(rows) % 2 == 1
    frame["x0"] += 3 * is_sick * signal
    frame["sex"] = rng.choice(["f", "m"], rows)
    frame.loc[::17, "x1"] = np.nan
    frame.assign(label=np.where(is_sick, "sick", "well")).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def write_images():
    return _write_images


@pytest.fixture(scope="session")
def write_table():
    return _write_table


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return _write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return _write_table(tmp_path_factory.mktemp("table") / "table.csv")


@pytest.fixture(scope="session")
def quick(images, table):
    """Return a function that builds the settings of a short run of a recipe, with its data."""

    def build_settings(recipe, overrides=()):
        path = images if recipe in IMAGE_RECIPES else table
        base_settings = {"data.path": path, "device": "cpu", "folds.count": 2, "train.final": False}
        base_settings |= {"search.trials": 3, "search.folds": 2}
        return base_settings | RECIPE_OVERRIDES[recipe] | dict(overrides)

    return build_settings


@pytest.fixture
def run_recipe(quick, tmp_path):
    """Return a function that trains or tunes a short run in a subdirectory of `tmp_path`."""

    def start_run(recipe, overrides=(), name="run", command=medswarm.train):
        return command(recipe, quick(recipe, overrides), out=tmp_path / name)

    return start_run


@pytest.fixture
def fast_blend(monkeypatch):
    """Shorten the training of the `auto` head's two slow members, which have no settings."""
    monkeypatch.setattr(blend_members, "_ROUND_COUNTS", (5, 10))
    monkeypatch.setattr(blend_members, "_TREE_COUNT", 10)


@pytest.fixture(params=RECIPE_OVERRIDES)
def recipe(request):
    return request.param


@pytest.fixture(scope="session")
def trained(quick, tmp_path_factory):
    """Return a function that caches a recipe's finished run. Tests must not modify that run."""
    runs = {}

    def get_run(recipe):
        if recipe not in runs:
            overrides = {"train.epochs": 25, "train.lr": 5e-3} if recipe == "mnasnet-asco" else {}
            settings = quick(recipe, {"train.final": True, **overrides})
            runs[recipe] = medswarm.train(recipe, settings, out=tmp_path_factory.mktemp("run"))
        return runs[recipe]

    return get_run
