"""An average of classifiers predicts, loads, exports and explains like its members."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from medswarm.data.loading import load_cohort
from medswarm.evaluation.explanation.gradcam import compute_grad_cam
from medswarm.experiment.config.recipes import load_recipe
from medswarm.experiment.pipeline.average import AveragedClassifier
from medswarm.experiment.pipeline.average_inputs import merge_named_features
from medswarm.experiment.pipeline.fit_context import FitContext, OuterFolds
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.saved_model import Model, fit_classifier

WEIGHTS = [3.0, 1.0]


def fit_average(recipe, settings, member_settings):
    config = load_recipe(recipe, settings)
    samples = Samples.from_cohort(load_cohort(config.data), config)
    rows = np.arange(len(samples))
    context = FitContext(config, samples, rows // 2, rows, None, 0, OuterFolds([], None, [], rows))
    members = [
        fit_classifier(replace(context, config=config.with_overrides(overrides)))
        for overrides in member_settings
    ]
    return AveragedClassifier(config, members, WEIGHTS), samples, rows


def reload_model(average, samples, path):
    decision = samples.task.create_default_decision(samples.y_true)
    columns = {} if samples.is_table else None
    Model(average.config, samples.classes, columns, 1, average, decision).save(path)
    return Model.load(path, "cpu")


def test_table_average_loads_exports_and_names_its_features(quick, tmp_path):
    settings = quick("ebs-svc", {"head.name": "logistic"})
    average, samples, rows = fit_average("ebs-svc", settings, [{}, {"head.name": "svc"}])
    first, second = (member.predict_outputs(samples, rows) for member in average.members)
    expected = pytest.approx(0.75 * first + 0.25 * second, abs=1e-5)
    model = reload_model(average, samples, tmp_path / "model.safetensors")
    assert model.predict_raw_outputs(samples, rows) == expected
    predict, values, _ = model.classifier.get_named_features(samples, rows)
    assert predict(values) == expected
    features = torch.tensor(model.classifier.compute_embeddings(samples, rows)[0])
    assert model.to_torch(for_export=True)(features).numpy() == expected


def test_image_average_pools_cases_and_exports_each_preparation(quick, tmp_path):
    settings = quick("mnasnet-asco", {"train.epochs": 1, "data.per": "patient"})
    pooled = {"head.name": "pooled", "head.poolings": ["mean"], "data.size": 48}
    pooled |= {"features.finetune": False}
    average, samples, rows = fit_average("mnasnet-asco", settings, [{}, pooled])
    case_rows = rows[samples.case_keys == 0]
    means = [member.predict_outputs(samples, case_rows).mean(0) for member in average.members]
    expected = pytest.approx(0.75 * means[0] + 0.25 * means[1], abs=1e-4)
    model = reload_model(average, samples, tmp_path / "model.safetensors")
    assert model.predict_raw_outputs(samples, case_rows)[1] == expected
    description = model.classifier.describe_input(1)
    assert description["inputs"] == {"input": [None, 1, 32, 32], "input_2": [None, 1, 48, 48]}
    assert description["other_inputs"]["input_2"]["preparation"]["size"] == 48
    images = [torch.tensor(m.get_input_pixels(samples, case_rows)) / 255 for m in average.members]
    assert model.to_torch(for_export=True)(tuple(images)).detach().numpy()[0] == expected
    assert compute_grad_cam(model.to_torch(), images[0])[0].shape == (2, 32, 32)


def test_permuting_a_merged_feature_preserves_per_member_scaling():
    values = np.random.default_rng(0).normal(size=(20, 2))
    parts = [(lambda x: x[:, :1], values, ["a", "b"]), (lambda x: x, 2 * values[:, :1] + 1, ["a"])]
    predict, matrix, names = merge_named_features(parts, [1, 1])
    assert names == ["a", "b"]
    assert predict(matrix[::-1])[:, 0] == pytest.approx((3 * values[::-1, 0] + 1) / 2)
