"""Regression and survival on images of discs, whose diameter in mm is pixels times spacing."""

from dataclasses import replace
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

from medswarm.data.loading import load_cohort
from medswarm.errors import ConfigError, DataError
from medswarm.experiment.engine.request import Request
from medswarm.experiment.pipeline import network_stages
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.models.training.spec import Monitor
from medswarm.progress import collect_diagnostics
from medswarm.storage.state import load_state, save_state

TRAIN, TEST = np.arange(48), np.arange(48, 64)
COMMON = {"device": "cpu", "model.pretrained": False, "search.folds": 2, "data.size": 32}
REGRESSION = {"data.task": "regression", "data.label": "diameter"}
SURVIVAL = {"data.time": "days", "data.event": "died"}
SPATIAL = {"head.name": "pooled", "head.poolings": ["mean", "spatial"]}
SPATIAL |= {"model.backbone": "test_vit", "model.pooling": "layers"}
NETWORK = {"model.backbone": "test_resnet", "train.epochs": 2, "train.flips": False}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    radii, spacings = rng.uniform(6, 14, 64), rng.uniform(0.2, 0.8, 64).round(3)
    distances = np.hypot(*(np.indices((32, 40)) - np.array([16, 20])[:, None, None]))
    for index, radius in enumerate(radii):
        image = 180 * (distances < radius) + rng.integers(60, size=distances.shape)
        cv2.imwrite(str(directory / f"{index}.png"), image.astype(np.uint8))
    ages = rng.normal(60, 10, 64).round()
    hazards = np.exp((radii - 10) / 2 + (ages - 60) / 8)
    columns = {
        "image": [f"{index}.png" for index in range(64)],
        "patient_id": [f"P{index}" for index in range(64)],
        "Pixel size (mm)": spacings,
        "diameter": (2 * radii * spacings).round(2),
        "radius_px": radii.round(2),
        "age": ages,
        "days": np.ceil(rng.exponential(500 / hazards)),
        "died": (rng.random(64) < 0.8).astype(int),
    }
    pd.DataFrame(columns).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def create_context(manifest, settings, recipe="auto"):
    study = Request(recipe, COMMON | {"data.path": manifest} | settings, False).build_setup().study
    return study.create_context(study.config, 0, TRAIN, None)


def fit_stage(context):
    return build_classifier(context.config, is_table=False).fit(context)


def restore_stage(stage, path):
    save_state(path, stage.to_state())
    return build_classifier(stage.config, is_table=False).load_state(load_state(path), 1)


def load_new_samples(context, manifest, frame):
    frame.to_csv(path := manifest.with_name("new.csv"), index=False)
    schema = context.samples.cohort.build_schema(context.config.data)
    cohort = load_cohort(replace(schema, path=str(path)), labelled=False)
    return Samples(cohort, [], 1, schema.per, context.config.task)


def run_exported_graph(stage, samples, rows, **inputs):
    inputs["input"] = samples.get_images(stage.config).pixels[rows] / 255
    tensors = [torch.tensor(inputs[name]).float() for name in stage.describe_input(1)["inputs"]]
    with torch.no_grad():
        return stage.get_export_layers()[0].eval()(tuple(tensors)).numpy()


@pytest.fixture(scope="module")
def pooled(manifest):
    context = create_context(manifest, REGRESSION | SPATIAL | {"data.clinical": ["age"]})
    return context, fit_stage(context)


def test_length_is_predicted_through_the_inferred_spacing_column(pooled):
    context, stage = pooled
    assert (context.config.data.spacing, stage.size_scaling.power) == ("Pixel size (mm)", 1)
    y_true = context.samples.y_true
    errors = stage.predict_outputs(context.samples, TEST)[:, 0] - y_true[TEST]
    out_of_fold_errors = stage.get_out_of_fold_outputs()[:, 0] - y_true[TRAIN]
    # The spacing alone gives a mean absolute error of about 2 mm.
    assert np.abs(errors).mean() < 0.6
    assert np.abs(out_of_fold_errors).mean() < 0.8


def test_clinical_ablation_does_not_use_the_spacing(pooled):
    context, stage = pooled
    ablations, y_true = stage.build_ablations(context), context.samples.y_true[TRAIN]
    errors = {
        name: np.abs(ablation.get_out_of_fold_outputs()[:, 0] - y_true).mean()
        for name, ablation in ablations.items()
    }
    assert errors["images"] < 0.8
    assert errors["clinical"] > 0.95 * np.abs(y_true - np.median(y_true)).mean()


def test_restored_stage_and_its_graph_predict_the_same(pooled, manifest, tmp_path):
    context, stage = pooled
    samples, restored = context.samples, restore_stage(stage, tmp_path / "state")
    expected = stage.predict_outputs(samples, TEST)
    np.testing.assert_allclose(restored.predict_outputs(samples, TEST), expected, rtol=1e-4)
    rows = TEST[:1]
    clinical = stage.sources["clinical"].encoder.transform(samples.cohort.clinical.iloc[rows])
    fields = 40 * pd.read_csv(manifest)["Pixel size (mm)"].to_numpy()[rows]
    outputs = run_exported_graph(restored, samples, rows, clinical=clinical, field_of_view=fields)
    np.testing.assert_allclose(outputs, expected[:1], rtol=1e-4)


def test_new_data_needs_a_spacing_in_the_training_unit(pooled, manifest):
    (context, stage), frame = pooled, pd.read_csv(manifest).head(3)
    samples = load_new_samples(context, manifest, frame.drop(columns="Pixel size (mm)"))
    with pytest.raises(DataError, match=r"pixel spacing.*0\.png.*Pixel size \(mm\)"):
        stage.predict_outputs(samples, np.arange(3))
    frame["Pixel size (mm)"] *= 1000
    with collect_diagnostics() as diagnostics, pytest.warns(match="field of view"):
        stage.check_samples(load_new_samples(context, manifest, frame), [stage])
    assert [(d.code, d.counts) for d in diagnostics] == [("field_of_view_shift", {"images": 3})]


def test_target_that_is_not_a_size_in_mm_needs_no_spacing(manifest):
    context = create_context(
        manifest, REGRESSION | {"data.label": "radius_px", "head.name": "pooled"}
    )
    stage, frame = fit_stage(context), pd.read_csv(manifest).filter(["image", "patient_id"])
    assert stage.size_scaling.power == 0
    outputs = stage.predict_outputs(load_new_samples(context, manifest, frame), TEST)
    assert np.abs(outputs[:, 0] - context.samples.y_true[TEST]).mean() < 1


def test_network_predicts_and_is_monitored_in_the_label_unit(manifest, tmp_path):
    context, monitored = create_context(manifest, REGRESSION | NETWORK), []
    assert context.config.augment.steps == {"flip", "rotate", "blur", "sharpen", "jitter", "erase"}
    monitor = Monitor(lambda outputs: monitored.append(outputs) or 0.0, lambda curve: None)
    stage, samples = fit_stage(replace(context, validation=TEST, monitor=monitor)), context.samples
    outputs = stage.predict_outputs(samples, TEST)
    assert stage.size_scaling.power == 1
    assert np.abs(outputs[:, 0] - samples.y_true[TEST]).mean() < 2.5
    np.testing.assert_allclose(monitored[-1], outputs, rtol=1e-4)
    fields = 40 * pd.read_csv(manifest)["Pixel size (mm)"].to_numpy()[TEST]
    restored = restore_stage(stage, tmp_path / "state")
    graph_outputs = run_exported_graph(restored, samples, TEST, field_of_view=2 * fields)
    np.testing.assert_allclose(graph_outputs, 2 * outputs, rtol=1e-4)


def test_requested_rescaling_is_kept_with_a_warning(manifest):
    with collect_diagnostics() as diagnostics, pytest.warns(match="rescales"):
        context = create_context(manifest, REGRESSION | NETWORK | {"augment.policy": "flip+zoom"})
    assert context.config.augment.steps == {"flip", "zoom"}
    assert "rescaling_augmentation" in [diagnostic.code for diagnostic in diagnostics]


def test_penalty_stays_searchable_when_its_default_is_adjusted(manifest):
    settings = {"data.path": manifest, "head.name": "linear", "model.backbone": "test_resnet"}
    settings |= {"search.space": {"head.c": [0.01, 1.0]}}
    config = Request("auto", COMMON | REGRESSION | settings, True)._resolve_config({})
    assert (config.head.c, config.search.space) == (0.001, {"head.c": [0.01, 1.0]})


@pytest.mark.parametrize("settings", [{"head.name": "pooled"}, NETWORK])
def test_fused_risks_are_centred_and_ordered(settings, manifest, tmp_path):
    context = create_context(manifest, SURVIVAL | settings | {"data.clinical": ["age"]})
    stage, samples = fit_stage(context), context.samples
    risks = restore_stage(stage, tmp_path / "state").predict_outputs(samples, TRAIN)[:, 0]
    np.testing.assert_allclose(risks, stage.predict_outputs(samples, TRAIN)[:, 0], atol=1e-5)
    assert abs(risks.mean()) < 0.05
    assert np.corrcoef(risks, np.log(samples.y_true[TRAIN, 0]))[0, 1] < -0.4
    # A network holds out only the first of the two inner folds.
    held_out_fraction = np.isfinite(stage.get_out_of_fold_outputs()).mean()
    assert held_out_fraction == pytest.approx(0.5 if stage.trains_network else 1, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SURVIVAL | SPATIAL, "spatial needs data.task regression"),
        (SURVIVAL | {"data.spacing": "age"}, "need data.task regression"),
        (REGRESSION | NETWORK | {"train.balance": True}, "regression has no classes"),
    ],
)
def test_unsupported_settings_raise_before_training(settings, message, manifest):
    with pytest.raises(ConfigError, match=message):
        create_context(manifest, settings)


def test_restored_stage_reads_the_frozen_features_that_training_cached(manifest, tmp_path):
    context = create_context(manifest, REGRESSION | SPATIAL | {"head.poolings": ["mean"]})
    stage = fit_stage(context)
    expected = stage.predict_outputs(context.samples, TEST)
    restored_stage = restore_stage(stage, tmp_path / "stage.safetensors")
    with patch.object(network_stages, "run_batches", wraps=network_stages.run_batches) as spy:
        np.testing.assert_array_equal(
            restored_stage.predict_outputs(context.samples, TEST), expected
        )
        spy.assert_not_called()
        other_stage = restore_stage(stage, tmp_path / "stage.safetensors")
        next(other_stage.step.network.parameters()).data.add_(1)
        other_stage.predict_outputs(context.samples, TEST)
        assert len(spy.call_args.args[3]) == len(TEST)
