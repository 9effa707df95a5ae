import shutil
from copy import copy
from types import SimpleNamespace

import cv2
import nibabel
import numpy as np
import pandas as pd
import pytest

import medswarm
from medswarm.cli.main import main
from medswarm.data.cohort import Cohort
from medswarm.data.settings import FoldSettings
from medswarm.data.splits.folds import make_folds
from medswarm.errors import ConfigError, DataError
from medswarm.experiment.commands.export import _export_segmenter
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.engine import aggregation
from medswarm.experiment.pipeline.masks.cross_fitting import list_member_rows
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.manifest import restore_samples
from medswarm.experiment.runs.saved_model import Model
from medswarm.imaging import prepare_image
from medswarm.imaging.io.mask_maps import convert_map_to_mask
from medswarm.imaging.io.sources import ImageSource
from medswarm.imaging.segmentation.probabilities import convert_probabilities_to_mask

SETTINGS = {
    "device": "cpu",
    "data.mask_source": "predicted",
    "model.pretrained": False,
    "segmenter.backbone": "test_vit",
    "segmenter.size": 64,
    "segmenter.steps": 25,
    "folds.only": [0],
    "train.final": False,
}
SHAPE = 40, 56


def create_image(rng, is_sick):
    """Return noise with a bright disc, which is larger if `is_sick`, and the disc's mask."""
    centre = [int(rng.integers(14, side - 14)) for side in SHAPE[::-1]]
    mask = cv2.circle(np.zeros(SHAPE, np.uint8), centre, 7 + 4 * is_sick, 1, -1)
    return (rng.integers(20, 90, SHAPE) + 150 * mask).astype(np.uint8), mask


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """20 patients with two images each. The last four patients have no masks."""
    directory, rng, rows = tmp_path_factory.mktemp("data"), np.random.default_rng(0), []
    for index in range(40):
        image, mask = create_image(rng, is_sick := index // 2 % 2)
        cv2.imwrite(str(directory / f"{index}.png"), image)
        if mask_name := f"outline-{index}.png" * (index < 32):
            cv2.imwrite(str(directory / mask_name), 255 * mask)
        rows.append((f"{index}.png", mask_name, ["well", "sick"][is_sick], f"P{index // 2}"))
    frame = pd.DataFrame(rows, columns=["image", "mask", "label", "patient_id"])
    frame.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def run(manifest, tmp_path_factory):
    return medswarm.train(
        "auto", SETTINGS | {"data.path": manifest}, out=tmp_path_factory.mktemp("run")
    )


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr(aggregation, aggregation.write_report.__name__, lambda *_: None)


def read_mask_file(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) > 0


@pytest.mark.usefixtures("skip_report")
def test_held_out_masks_change_no_prediction_of_their_fold(run, manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSWARM_CACHE", str(tmp_path / "cache"))  # so that it trains again
    directory = shutil.copytree(manifest.parent, tmp_path / "data")
    for index, name in enumerate(run.predictions["id"]):
        if (path := directory / f"outline-{name}").exists():  # emptied or inverted, in turn
            cv2.imwrite(str(path), np.uint8(255 * (index % 2)) * ~read_mask_file(path))
    settings = SETTINGS | {"data.path": directory / "labels.csv"}
    other_run = medswarm.train("auto", settings, out=tmp_path / "run")
    pd.testing.assert_frame_equal(other_run.predictions, run.predictions, check_exact=True)
    dice, other_dice = (
        entry.metrics["segmentation"]["providers"]["predicted"]["pooled"]["dice"]
        for entry in (run, other_run)
    )
    assert other_dice < 0.2 and dice > 0.75


def test_training_images_get_masks_only_from_decoders_that_exclude_them(run):
    samples, rows = restore_samples(run, run.config)[0], np.arange(2)
    provider = Model.load(run.get_fold_files(0).model, "cpu").classifier.mask_provider
    provider.decoders = provider.decoders[:2]
    fitted_provider = copy(provider)
    fitted_provider._training = samples, [rows[:1], rows[1:]]
    maps = fitted_provider.estimate_maps(samples, rows)
    assert not np.array_equal(maps, provider.estimate_maps(samples, rows))
    for row, decoder in zip(rows, fitted_provider.decoders[::-1], strict=True):
        provider.decoders = [decoder]
        np.testing.assert_allclose(maps[row], provider.estimate_maps(samples, rows)[row], atol=1)


@pytest.mark.parametrize(
    ("folds", "expected_count"),
    [({}, 10), ({"count": 10}, 10), ({"repeats": 2}, 20), ({"count": 2}, 12)],
)
def test_decoders_exclude_the_held_out_fold_and_every_patient_once(folds, expected_count):
    groups = np.arange(80) // 2
    frame = pd.DataFrame({"id": np.arange(80).astype(str), "label": (groups % 2).astype(str)})
    images = [ImageSource("image", masks=("mask",) * bool(group % 3)) for group in groups]
    cohort, config = Cohort("data", frame, images), Config(folds=FoldSettings(**folds))
    splits = make_folds(cohort, groups, config.folds, 0)
    context = SimpleNamespace(config=config, samples=Samples(cohort, []), groups=groups)
    context.outer_folds, distinct_members = SimpleNamespace(splits=splits), set()
    for fold in [*range(len(splits)), None]:
        members = list_member_rows(context, fold)
        is_member = np.array([np.isin(groups, groups[rows]) for rows in members])
        assert not is_member.all(axis=0).any()
        assert fold is None or not is_member[:, splits[fold].test].any()
        distinct_members |= {rows.tobytes() for rows in members}
    assert len(distinct_members) == expected_count


def test_new_images_need_no_masks(run, manifest, tmp_path):
    for name in run.predictions["id"]:
        shutil.copy(manifest.parent / name, tmp_path)
    frame = run.predictions.drop(columns="predicted").rename(columns={"id": "image"})
    frame[["image", "group"]].rename(columns={"group": "patient_id"}).to_csv(
        tmp_path / "new.csv", index=False
    )
    predictions = medswarm.predict(run, tmp_path / "new.csv", {"device": "cpu"})
    np.testing.assert_allclose(predictions["p_sick"], run.predictions["p_sick"], atol=1e-4)
    assert run.config.data.crop_to_mask and run.metrics["pooled"]["auroc"] == 1


def test_segment_writes_the_masks_that_the_report_scores(run, manifest, tmp_path):
    arguments = [manifest, "--run", run.path, "--out", tmp_path, "--device", "cpu"]
    assert main(["segment", *map(str, arguments)]) == 0
    areas = {}
    for name, patient in run.predictions[["id", "group"]].to_numpy():
        y_pred = read_mask_file(tmp_path / "masks" / name)
        assert y_pred.shape == SHAPE
        if (path := manifest.parent / f"outline-{name}").exists():
            y_true = read_mask_file(path)
            counts = np.array([(y_pred & y_true).sum(), y_pred.sum() + y_true.sum()])
            areas[patient] = areas.get(patient, 0) + counts
    summary = run.metrics["segmentation"]
    level = summary["providers"]["predicted"]
    expected_dice = np.mean([2 * overlap / total for overlap, total in areas.values()])
    assert level["pooled"]["dice"] == pytest.approx(expected_dice, abs=1e-3)
    assert level["intervals"]["dice"][0] < expected_dice < level["intervals"]["dice"][1]
    assert level["patients"] == len(areas) and summary["empty_masks"] == 0
    assert summary["classifier"]["true_masks"]["pooled"]["auroc"] == 1
    report = (run.path / "report.html").read_text()
    assert all(text in report for text in ("Learned segmenter", "FFI-FRFCM", "True masks"))
    assert "True lesion masks" not in report
    assert (run.path / "cases.html").read_text().count("Dice 0.") == len(areas)


def test_an_empty_mask_uses_the_whole_image_and_is_counted(run, tmp_path):
    cv2.imwrite(str(tmp_path / "healthy.png"), np.full(SHAPE, 50, np.uint8))
    settings = {"device": "cpu", "data.unchecked": ["image"]}
    predictions = medswarm.predict(run, tmp_path / "healthy.png", settings)
    counts = {entry["code"]: entry["counts"] for entry in predictions.attrs["diagnostics"]}
    assert counts["empty_estimated_masks"] == {"masks": 1}
    assert np.isfinite(predictions["p_sick"]).all()


def test_the_exported_segmenter_gives_the_same_mask(run, manifest, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    provider = Model.load(run.get_fold_files(0).model, "cpu").classifier.mask_provider
    provider.decoders = provider.decoders[:1]  # tracing takes seconds for each one
    layers, description = provider.get_export_layers(), provider.describe_input(1)
    description = _export_segmenter(layers, description, tmp_path / "model.onnx")
    image = prepare_image(manifest.parent / "0.png", **description["preparation"])
    session = onnxruntime.InferenceSession(tmp_path / description["file"])
    probabilities = session.run(None, {"input": image[None] / np.float32(255)})[0][0]
    mask_map = provider.estimate_maps(restore_samples(run, run.config)[0], np.arange(1))[0]
    expected = convert_map_to_mask(mask_map, SHAPE)
    assert expected.any()
    assert (convert_probabilities_to_mask(probabilities, SHAPE) != expected).sum() <= 2


@pytest.mark.usefixtures("skip_report")
def test_volumes_select_slices_by_predicted_masks_and_keep_their_grid(tmp_path):
    rng, rows = np.random.default_rng(1), []
    affine = np.array([[0, -0.8, 0, 30], [0.8, 0, 0, -20], [0, 0, -3, 5], [0, 0, 0, 1]])
    for index in range(12):
        pixels, mask = create_image(rng, index % 2)
        image, masks = rng.integers(20, 90, (*SHAPE, 4), np.uint8), np.zeros((*SHAPE, 4), np.uint8)
        image[..., :2], masks[..., :2] = pixels[..., None], mask[..., None]
        for name, voxels in ((f"scan{index}.nii", image), (f"outline{index}.nii", masks)):
            nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / name)
        rows.append((f"scan{index}.nii", f"outline{index}.nii", "ab"[index % 2], f"P{index}"))
    frame = pd.DataFrame(rows, columns=["image", "mask", "label", "patient_id"])
    frame.to_csv(tmp_path / "labels.csv", index=False)
    settings = SETTINGS | {"data.path": tmp_path / "labels.csv", "folds.count": 3}
    run = medswarm.train("auto", settings, out=tmp_path / "run")
    assert run.config.data.slices == "mask" and len(run.predictions) == 4 * 4
    level = run.metrics["segmentation"]["providers"]["predicted"]
    assert level["distance_unit"] == "mm" and level["images_without_lesion"] == 8
    arguments = [tmp_path / "scan0.nii", "--run", run.path, "--out", tmp_path / "out"]
    assert main(["segment", *map(str, arguments)]) == 0
    result = nibabel.load(tmp_path / "out" / "masks" / "scan0.nii.gz")
    np.testing.assert_allclose(result.affine, affine, atol=1e-5)
    y_pred, y_true = result.get_fdata(), nibabel.load(tmp_path / "outline0.nii").get_fdata()
    assert 2 * (y_pred * y_true).sum() / (y_pred + y_true).sum() > 0.6


@pytest.mark.usefixtures("skip_report")
def test_eelm_pools_its_features_over_the_providers_mask(manifest, tmp_path):
    settings = {"data.path": manifest, "data.mask_source": "ffi-frfcm", "segmenter.size": 64}
    settings |= {"data.size": 32, "head.budget": 0, "folds.only": [0], "train.final": False}
    run = medswarm.train("eelm", settings | {"device": "cpu"}, out=tmp_path)
    classifier = Model.load(run.get_fold_files(0).model, "cpu").classifier
    assert classifier.mask_provider.polarity == "bright"
    assert {name.partition("_")[0] for name in classifier.inner.step.names} == {"mask", "image"}
    assert run.metrics["segmentation"]["providers"]["ffi-frfcm"]["pooled"]["dice"] > 0.8


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"segmenter.backbone": "resnet18"}, ConfigError, "vision transformer, not resnet18"),
        ({"segmenter.size": 70}, ConfigError, "patch size 16"),
        ({"data.mask_values": 7}, DataError, "Every mask in a training fold"),
        ({"data.mask_source": "ground_truth"}, ConfigError, "data.mask_source is ground_truth"),
    ],
)
def test_invalid_settings_are_rejected_before_the_run(manifest, tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        medswarm.train("auto", SETTINGS | settings | {"data.path": manifest}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_cohort_without_masks_is_rejected(images, tmp_path):
    with pytest.raises(DataError, match="needs masks of at least 2 patients"):
        medswarm.train("auto", SETTINGS | {"data.path": images}, out=tmp_path)
