from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import medswarm
from medswarm.data.loading import load_cohort
from medswarm.errors import ConfigError
from medswarm.evaluation.explanation.gradcam import compute_grad_cam
from medswarm.experiment.config import auto
from medswarm.experiment.config.auto import compute_auto_settings
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.engine.request import Request
from medswarm.experiment.runs.saved_model import Model
from medswarm.imaging.preprocessing.prepare import prepare_image
from medswarm.models.network.image_network import ImageNetwork, NetworkEnsemble
from medswarm.models.network.learning_rates import build_parameter_groups, get_frozen_parameters
from medswarm.progress import collect_diagnostics

DINO_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
SMALL_ARGS = {"embed_dim": 32, "num_heads": 2, "depth": 4}


def load_backbone(run):
    return Model.load(run.get_fold_files(0).model, "cpu").classifier.ensemble.networks[0].backbone


def compute_settings(data_path, overrides):
    config = Config().with_overrides({"data.path": data_path, "device": "cpu", **overrides})
    return compute_auto_settings(load_cohort(config.data), config, overrides)


@pytest.mark.parametrize(
    ("overrides", "is_transformer"),
    [
        ({}, True),
        ({"data.size": 224}, True),
        ({"model.backbone": DINO_BACKBONE, "model.pretrained": "weights.safetensors"}, True),
        ({"data.size": 128}, False),
        ({"model.pretrained": False}, False),
        ({"model.pretrained": "weights.safetensors"}, False),
        ({"model.backbone": "resnet18"}, False),
        ({"search.space": {"model.backbone": ["resnet18", "resnet50"]}}, False),
    ],
)
def test_transformer_settings_apply_only_to_transformers(images, overrides, is_transformer):
    settings = compute_settings(images, overrides | {"head.name": "network"})
    assert (
        (settings["model.backbone"] == DINO_BACKBONE)
        == ("train.frozen" in settings)
        == is_transformer
    )
    assert settings["data.size"] % (14 if is_transformer else 32) == 0
    lr_range = settings["search.space"]["train.lr"]
    assert lr_range["low"] < settings["train.lr"] < lr_range["high"]


@pytest.mark.parametrize(
    ("overrides", "head"),
    [
        ({}, "portfolio"),
        ({"model.backbone": "resnet18"}, "pooled"),
        ({"train.epochs": 3}, None),
        ({"model.pooling": "attention"}, None),
        ({"head.name": "svc"}, None),
    ],
)
def test_portfolio_is_the_default_unless_one_candidate_remains(images, overrides, head):
    assert compute_settings(images, overrides).get("head.name") == head


@pytest.mark.parametrize(
    ("overrides", "names", "is_per_image"),
    [
        ({}, ["convnext", "fine-tuned"], True),
        ({"model.backbone": "resnet18"}, ["fine-tuned"], True),
        ({"head.per_image": "false", "data.measures": "false"}, ["convnext", "fine-tuned"], False),
        ({"head.poolings": ["attention"]}, ["convnext", "fine-tuned"], False),
    ],
)
def test_network_competes_if_an_inner_fold_can_validate_it(
    overrides, names, is_per_image, images, monkeypatch
):
    assert "fine-tuned" not in compute_settings(images, overrides).get("head.candidates", {})
    monkeypatch.setattr(auto, "_MIN_NETWORK_CASE_COUNT", 24)
    settings = compute_settings(images, overrides)
    assert [*settings["head.candidates"]] == names and "train.lr" in settings["search.space"]
    assert settings.get("head.per_image", False) == is_per_image


def test_many_plain_images_get_the_network_alone(images, monkeypatch):
    assert compute_settings(images, {})["head.name"] == "portfolio"
    monkeypatch.setattr(auto, "_MIN_NETWORK_IMAGE_COUNT", 4)
    settings = compute_settings(images, {})
    assert "head.candidates" not in settings and settings["train.members"] == 2
    assert "fine-tuned" in compute_settings(images, {"head.name": "portfolio"})["head.candidates"]


def test_size_is_multiple_of_patch_size_without_pretraining(images):
    settings = compute_settings(
        images, {"model.backbone": DINO_BACKBONE, "model.pretrained": False}
    )
    assert settings["data.size"] % 14 == 0 and "train.frozen" not in settings


def test_feature_cache_depends_on_pooling(run_recipe):
    first_run = run_recipe("cnn-rmo", {"model.backbone": "test_vit", "model.pooling": "mean"})
    second_run = run_recipe(
        "cnn-rmo", {"model.backbone": "test_vit", "model.pooling": "default"}, "b"
    )
    assert not np.allclose(first_run.predictions["p_sick"], second_run.predictions["p_sick"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_partly_frozen_transformer_trains_predicts_explains_and_exports(images, device, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), weights := tmp_path / "vit.safetensors")
    settings = {"device": device, "data.path": images, "data.size": 32, "folds.test_fraction": 0.3}
    settings |= {"model.backbone": "test_vit", "model.pretrained": weights, "train.lr": 1e-3}
    run = medswarm.train("auto", settings, train={"epochs": 10, "members": 1}, out=tmp_path / "run")
    assert run.metrics["pooled"]["accuracy"] >= 0.85
    initial_state, backbone = load_file(weights), load_backbone(run)
    tensors = backbone.blocks.named_parameters(prefix="blocks")
    changed_names = [
        name for name, value in tensors if value.ndim > 1 and not value.equal(initial_state[name])
    ]
    expected = [f"blocks.{n}.attn.{layer}.weight" for n in (1, 2, 3) for layer in ("qkv", "proj")]
    assert len(backbone.blocks) == 4 and changed_names == expected
    assert backbone.attn_pool.weigh.weight.any()
    assert "first 40% of the layers" in (run.path / "report.html").read_text(encoding="utf-8")
    assert len(list(medswarm.explain(run, count=2).glob("*.png"))) == 2

    if device == "cuda" and torch.cuda.get_device_name() == "Simulated GPU":
        return  # torch's exporter cannot trace under the simulation
    predictions = run.predictions
    pixels = np.stack([prepare_image(images.parent / name, size=32) for name in predictions["id"]])
    session = onnxruntime.InferenceSession(medswarm.export(run))
    (onnx_output,) = session.run(None, {"input": pixels.astype(np.float32) / 255})
    tolerance = 1e-4 if device == "cpu" else 0.02
    np.testing.assert_allclose(onnx_output[:, 0], predictions["p_sick"], atol=tolerance)


def test_truncated_transformer_initializes_another_run(images, write_images, tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), weights := tmp_path / "vit.safetensors")
    base = {"device": "cpu", "data.size": 32, "folds.only": [0], "train.final": False}
    base |= {"train.epochs": 1, "train.frozen": 1, "data.path": images}
    model = {"backbone": "test_vit", "pretrained": weights, "depth": 0.5}
    first_run = medswarm.train("auto", base, model=model, out=tmp_path / "first")
    base |= {"data.path": write_images(tmp_path / "new", seed=4, prefix="Q")}
    second_run = medswarm.train(
        "auto", base, model={"pretrained": first_run}, out=tmp_path / "second"
    )
    blocks = [load_backbone(run).blocks for run in (first_run, second_run)]
    assert len(blocks[1]) == 3
    torch.testing.assert_close(blocks[0].state_dict(), blocks[1].state_dict())
    with pytest.raises(ConfigError, match="holds 3 of the 6 blocks"):
        medswarm.train(
            "auto", base, model={"pretrained": first_run, "depth": 1}, out=tmp_path / "3"
        )


@pytest.mark.parametrize(("margin", "is_trimmed"), [(0, False), (6, True), (20, False)])
def test_only_moderate_borders_are_trimmed(margin, is_trimmed, write_images, tmp_path):
    manifest = write_images(tmp_path, 4, signal=False)
    for path in map(str, tmp_path.glob("*.png")):
        cv2.imwrite(path, np.pad(cv2.imread(path, cv2.IMREAD_GRAYSCALE), margin))
    assert ("data.resize" in compute_settings(manifest, {"head.name": "network"})) == is_trimmed


@pytest.mark.parametrize(
    ("backbone", "args", "pooling"),
    [
        ("vit_small_patch16_dinov3", SMALL_ARGS, "attention"),
        ("eva02_tiny_patch14_224", SMALL_ARGS, "attention"),
        ("beit_base_patch16_224", SMALL_ARGS, "mean"),
        ("deit_tiny_distilled_patch16_224", SMALL_ARGS, "default"),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 1, 1]}, "mean"),
    ],
)
def test_every_transformer_gets_the_settings_it_supports(backbone, args, pooling, images):
    def resolve_config(overrides):
        overrides |= {"model.backbone": backbone, "model.args": args}
        return Config().with_overrides(compute_settings(images, overrides) | overrides)

    def create_network(config, classes):
        settings = replace(config.model, pretrained=False)
        return ImageNetwork(settings, channels=3, size=config.data.size, classes=classes).eval()

    config, batch = resolve_config({"head.name": "network"}), torch.rand(1, 3, 112, 112)
    assert (config.train.lr, config.model.pooling) == (3e-4, pooling)
    network = create_network(config, classes=2)
    assert len({group["lr"] for group in build_parameter_groups(network, config.train)}) > 3
    assert get_frozen_parameters(network, config.train)
    assert compute_grad_cam(NetworkEnsemble([network], flips=False), batch)[0].shape == (
        1,
        112,
        112,
    )
    frozen_network = create_network(resolve_config({}), classes=0)
    assert frozen_network.features(batch).shape == (1, frozen_network.feature_count)


EXECUTION_OVERRIDES = {"train.logger": "csv", "train.checkpoint_seconds": 1, "train.devices": 2}
EXECUTION_OVERRIDES |= {"train.precision": "fp32", "train.cuda_graphs": False}


@pytest.mark.parametrize(("name", "value"), EXECUTION_OVERRIDES.items())
def test_execution_setting_leaves_auto_model_unchanged(name, value, images):
    def resolve_config(overrides):
        settings = {"data.path": images, "device": "cpu", "model.pretrained": False}
        return Request("auto", settings | overrides, tuned=False).build_setup().study.config

    with collect_diagnostics() as diagnostics:
        config = resolve_config({name: value})
    assert config == resolve_config({}).with_overrides({name: value})
    assert config.head.name == "pooled"
    assert any(entry.code == "unused_setting" and name in entry.message for entry in diagnostics)


@pytest.mark.parametrize(
    ("pattern", "region", "tint", "expected"),
    [
        ("0.png", np.s_[0, 0], 60, "full"),
        ("0.png", np.s_[:, :], 60, "full"),
        ("*.png", np.s_[:4, :12], 60, "full"),  # a burned-in annotation
        ("*.png", np.s_[:, :], 2, "full"),  # compression noise
        ("*.png", np.s_[8:28, 8:28], 60, "full+turn"),
    ],
)
def test_rot90_depends_on_cohort_colour(pattern, region, tint, expected, write_images, tmp_path):
    manifest = write_images(tmp_path, 4)
    for path in map(str, tmp_path.glob(pattern)):
        pixels = cv2.imread(path).clip(max=195)
        pixels[..., 2][region] += tint
        cv2.imwrite(path, pixels)
    assert compute_settings(manifest, {"head.name": "network"})["augment.policy"] == expected
