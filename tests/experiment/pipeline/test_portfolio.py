"""The portfolio: its race between frozen features and networks, its blend and its saved model."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from scipy.special import softmax
from sklearn.metrics import log_loss

import medswarm
from medswarm.errors import ConfigError
from medswarm.experiment.engine.request import Request
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fusion.case_sources import BASE
from medswarm.experiment.pipeline.portfolio import race
from medswarm.experiment.pipeline.portfolio.blend import OutOfFoldBlend, SourceKey
from medswarm.experiment.runs.saved_model import Model
from medswarm.imaging.preprocessing.prepare import prepare_image
from medswarm.models.network import backbones
from medswarm.storage.state import load_state, save_state
from medswarm.tasks.multiclass import MULTICLASS

CANDIDATES = {
    "cnn": {"model.backbone": "test_convnext", "model.pooling": "layers"},
    "fine-tuned": {"head.name": "network", "model.size": 16},
}
SETTINGS = {"device": "cpu", "data.size": 32, "search.folds": 2, "head.candidates": CANDIDATES}
SETTINGS |= {"model.backbone": "test_vit", "model.depth": 0.34, "train.epochs": 1}
SETTINGS |= {"head.components": 4, "train.flips": False}
FROZEN_KEY, NETWORK_KEY = SourceKey("frozen", "mean"), SourceKey("network", BASE)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """40 patients with two images each of a disc, whose radius determines every target."""
    directory, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    radii, distances = rng.uniform(5, 14, 40), np.hypot(*(np.indices((32, 32)) - 16))
    for index, radius in enumerate(radii.repeat(2)):
        image = 150 * (distances < radius) + rng.integers(100, size=distances.shape)
        cv2.imwrite(str(directory / f"{index}.png"), image.astype(np.uint8))
    noisy_radii, spacings = radii + rng.normal(0, 1.5, 40), rng.uniform(0.2, 0.8, 40).round(2)
    frame = pd.DataFrame({"patient_id": [f"P{index}" for index in range(40)], "mm": spacings})
    frame["label"] = np.where(noisy_radii > 9.5, "large", "small")
    frame["diameter"], frame["age"] = 2 * radii * spacings, rng.normal(60, 10, 40).round()
    frame["days"], frame["died"] = 2000 / noisy_radii, (rng.random(40) < 0.8).astype(int)
    frame = frame.loc[frame.index.repeat(2)].assign(image=[f"{i}.png" for i in range(80)])
    frame.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module", autouse=True)
def use_random_weights():
    def create_weights(name):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return timm.create_model(name, num_classes=0).state_dict()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(backbones, "_download_weights", create_weights)
        yield


def retain_networks(monkeypatch):
    """Retain every candidate, although one epoch from random weights learns nothing."""
    monkeypatch.setattr(race, "_MIN_GAIN", -np.inf)
    monkeypatch.setattr(OutOfFoldBlend, "_fit", lambda self, logits, kinds: [0.4] * len(logits))


@pytest.fixture(scope="module")
def run(manifest, tmp_path_factory):
    settings = SETTINGS | {"data.path": manifest, "data.label": "label"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        retain_networks(monkeypatch)
        output_directory = tmp_path_factory.mktemp("portfolio") / "run"
        return medswarm.train("auto", settings, folds={"test_fraction": 0.3}, out=output_directory)


def test_report_lists_each_candidate_from_the_records(run):
    records = load_state(run.get_fold_files(0).result)["record"]["candidates"]
    assert [record["name"] for record in records] == ["frozen", "cnn", "fine-tuned"]
    table = pd.read_csv(run.path / "tables" / "candidates.csv")
    assert table["Candidate"][1] == "cnn (test_convnext)"
    assert list(table["Kept"]) == [int(record["weight"] > 0) for record in records]
    np.testing.assert_allclose(table["Skill"], [record["skill"] for record in records], atol=1e-3)


def test_saved_model_and_graph_predict_each_image_alone(run, manifest):
    predictions = run.predictions
    assert predictions["p_large"].nunique() == len(predictions)
    model = Model.load(run.get_fold_files(0).model, "cpu")
    names = [name for name, _ in model.classifier.members]
    assert names == ["frozen", "cnn", "fine-tuned", "fine-tuned"]
    pixels = np.stack([prepare_image(manifest.parent / id, size=32) for id in predictions["id"]])
    outputs = model.to_torch(for_export=True)(torch.tensor(pixels) / 255).detach()
    np.testing.assert_allclose(outputs[:, 0], predictions["p_large"], atol=1e-4)
    one_image = medswarm.predict(run, manifest.parent / predictions["id"][0])
    assert one_image["p_large"].item() == pytest.approx(predictions["p_large"][0], abs=1e-4)
    assert len(list(medswarm.explain(run, count=1).glob("*.png"))) == 1


def test_run_stores_each_backbone_once(run):
    weights_path, model_path = run.get_weights_path("test_convnext"), run.get_fold_files(0).model
    state = load_state(model_path)["classifier"]["frozen"][1]["state"]["images"]["network"]
    references = [value["file"] for value in state.values() if isinstance(value, dict)]
    assert references and set(references) == {weights_path.name}


def test_later_run_starts_from_the_fine_tuned_network(run, manifest):
    request = Request("auto", {"data.path": manifest, "model.pretrained": run}, tuned=False)
    request.pretrained.load_checkpoint(request.config, {})
    network = Model.load(run.get_fold_files(0).model).classifier.members[2][1].base.ensemble
    torch.testing.assert_close(
        request.pretrained.checkpoint.state, network.networks[0].state_dict()
    )


def test_run_interrupted_between_networks_resumes_to_the_same_predictions(
    run, manifest, tmp_path, monkeypatch
):
    retain_networks(monkeypatch)
    train_network = race.NetworkRace._train_network

    def interrupt_second_network(self, mask, monitor):
        if self.networks:
            raise KeyboardInterrupt
        train_network(self, mask, monitor)

    settings = SETTINGS | {"data.path": manifest, "data.label": "label"}
    settings |= {"train.checkpoint_seconds": 0, "train.final": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(race.NetworkRace, "_train_network", interrupt_second_network)
        medswarm.train("auto", settings, folds={"test_fraction": 0.3}, out=tmp_path / "run")
    assert any((tmp_path / "run").glob("fold-0/**/fine-tuned-0/*"))
    pd.testing.assert_frame_equal(medswarm.resume(tmp_path / "run").predictions, run.predictions)


def create_context(manifest, settings):
    settings = SETTINGS | {"data.path": manifest, "model.pretrained": False} | settings
    study = Request("auto", settings, tuned=False).build_setup().study
    return study.create_context(study.config, 0, np.arange(60), None)


@pytest.mark.parametrize(
    "settings",
    [
        {"data.task": "regression", "data.label": "diameter", "data.spacing": "mm"},
        {"data.time": "days", "data.event": "died", "data.clinical": ["age"]},
    ],
)
def test_case_outputs_match_the_restored_model_and_graph(manifest, settings, monkeypatch, tmp_path):
    retain_networks(monkeypatch)
    context, rows = create_context(manifest, settings), np.arange(60, 62)
    config, samples = context.config, context.samples
    classifier = build_classifier(config, is_table=False).fit(context)
    expected = classifier.predict_outputs(samples, rows)
    assert classifier.trains_network and expected[0] == expected[1]
    assert np.isfinite(classifier.get_out_of_fold_outputs()).all()
    save_state(path := tmp_path / "state.safetensors", classifier.to_state())
    restored = build_classifier(config, is_table=False).load_state(load_state(path), 1)
    np.testing.assert_allclose(restored.predict_outputs(samples, rows), expected, rtol=1e-5)
    images = torch.tensor(samples.get_images(config).pixels[rows]) / 255
    if config.data.clinical:
        predict, values, names = restored.get_named_features(samples, rows)
        np.testing.assert_allclose(predict(values), expected, rtol=1e-5)
        np.testing.assert_allclose(
            restored.drop_clinical().predict_outputs(samples, rows),
            classifier.build_ablations(context)["images"].predict_outputs(samples, rows),
            rtol=1e-5,
        )
        other_input = values[:1, : names.index("age") + 1]
    else:
        assert restored.size_scaling.power == 1
        other_input = 32 * pd.read_csv(manifest)["mm"].to_numpy()[rows]
    outputs = restored.get_export_layers()[0]((images, torch.tensor(other_input)))
    np.testing.assert_allclose(outputs.detach(), expected[:1], rtol=1e-3, atol=1e-4)


@dataclass
class ScriptedNetwork:
    """Reports the same outputs after each of ten epochs, and logs what it trains on."""

    outputs: np.ndarray
    epoch_log: list = field(default_factory=list)

    def __deepcopy__(self, memo):
        return self

    def fit(self, context):
        curve = []
        for epoch in range(1, 11):
            self.epoch_log.append(context.train)
            if monitor := context.monitor:
                curve.append((epoch / 10, monitor.compute_loss(self.outputs[context.validation])))
                monitor.report_curve(curve)
        return self

    def predict_outputs(self, samples, rows):
        assert not np.isin(rows, self.epoch_log[-1]).any()
        return self.outputs[rows]


@pytest.fixture(scope="module")
def context(manifest):
    return create_context(manifest, {"data.label": "label", "search.folds": 3})


@pytest.mark.parametrize(
    ("margin", "epoch_count", "network_count"),
    [(-1, 3, 0), (None, 10, 0), (4, 20, 2)],
    ids=["worse", "redundant", "better"],
)
def test_network_trains_only_while_it_helps(context, margin, epoch_count, network_count):
    samples, rng = context.samples, np.random.default_rng(0)
    cases, one_hot = samples.get_cases(context.train), np.eye(2)[samples.labels]
    frozen_logits = 2 * one_hot + rng.normal(size=(40, 2)).repeat(2, 0)
    blend = OutOfFoldBlend(MULTICLASS, np.log([0.5, 0.5]), one_hot[cases.first_rows])
    blend.logits[FROZEN_KEY] = frozen_logits[cases.first_rows]
    network = ScriptedNetwork(softmax(frozen_logits if margin is None else margin * one_hot, 1))
    network_race = race.NetworkRace(NETWORK_KEY, network, context, cases, blend)
    network_race.run(2)
    assert (len(network.epoch_log), len(network_race.networks)) == (epoch_count, network_count)
    assert network_race.is_pruned == (epoch_count < 10)
    assert (NETWORK_KEY in blend.logits) == bool(network_count)


def test_blend_recovers_the_weights_of_independent_evidence():
    """Independent log-likelihood ratios add up, so each has the weight 1, and noise has 0."""
    rng, prior = np.random.default_rng(0), np.log([0.5, 0.5])
    targets = np.eye(2)[rng.integers(2, size=6000)]
    keys = [FROZEN_KEY, SourceKey("frozen", "clinical"), NETWORK_KEY, SourceKey("noise", "mean")]
    logits = [prior + signal * targets + rng.normal(size=targets.shape) for signal in (1, 1, 1, 0)]
    logits[2][3000:] = np.nan
    blend = OutOfFoldBlend(MULTICLASS, prior, targets, dict(zip(keys, logits, strict=True)))
    np.testing.assert_allclose([*map(blend.fit_weights(keys).get, keys)], [1, 1, 1, 0], atol=0.15)
    expected = 1 - log_loss(targets.argmax(1), softmax(logits[0], 1)) / np.log(2)
    assert blend.compute_skill(logits[0], np.ones(6000, bool)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head.candidates": {"a": {"data.size": 64}}}, "cannot set data.size"),
        ({"head.candidates": {"a": {"head.name": "svc"}}}, "pooled or network"),
        ({"head.candidates": {str(Path("a", "b")): {}}}, "cannot have the name"),
        ({"head.per_image": True, "data.clinical": ["age"]}, "excludes data.clinical"),
    ],
)
def test_invalid_portfolio_is_rejected(manifest, settings, message):
    with pytest.raises(ConfigError, match=message):
        create_context(manifest, {"data.label": "label"} | settings)
