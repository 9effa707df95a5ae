import cv2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

import medswarm
from medswarm.cli.main import main
from medswarm.errors import ConfigError, DataError
from medswarm.imaging.preprocessing.prepare import prepare_image
from medswarm.models.heads.binary_relevance import fit_binary_relevance
from medswarm.models.heads.head import MatrixHead, TrainingRows
from medswarm.tasks.ordinal import OrdinalTask

NAMES = ["Effusion", "Mass", "Nodule"]
GRADES = ["none", "mild", "moderate", "severe"]
SCALE = [0, 1, 2, 3, 4]
FAST_SETTINGS = {"device": "cpu", "folds.count": 3, "head.name": "logistic"}


def join_labels(label_mask, names=NAMES):
    return ["|".join(np.array(names)[row]) or "No Finding" for row in label_mask]


def has_label(values, name):
    return np.array([name in value.split("|") for value in values])


def build_multilabel(seed=0, signal=3.0):
    """Return three nearly equal rows per patient. Two patients have the label Hernia."""
    rng, patients = np.random.default_rng(seed), np.repeat(np.arange(90), 3)
    label_mask = np.c_[rng.random((90, 3)) < [0.4, 0.3, 0.2], np.arange(90) < 2]
    values = rng.normal(size=(90, 12))
    values[:, :4] += signal * label_mask
    frame = pd.DataFrame(values[patients] + rng.normal(0, 0.2, (270, 12))).add_prefix("x")
    labels = np.array(join_labels(label_mask, [*NAMES, "Hernia"]))
    return frame.assign(patient_id=[f"P{seed}-{n}" for n in patients], label=labels[patients])


def train_run(frame, directory, recipe="auto", command=medswarm.train, **overrides):
    """Train on `frame` as a CSV file. The keyword `head_name` stands for `head.name`."""
    directory.mkdir(exist_ok=True)
    frame.to_csv(path := directory / "data.csv", index=False)
    settings = FAST_SETTINGS | {
        name.replace("_", ".", 1): value for name, value in overrides.items()
    }
    return command(recipe, settings | {"data.path": path}, out=directory / "run")


@pytest.fixture(scope="module")
def multilabel_run(tmp_path_factory):
    return train_run(build_multilabel(), tmp_path_factory.mktemp("multilabel"))


def test_multilabel_metrics_match_scikit_learn(multilabel_run):
    rows, scores = multilabel_run.patients, multilabel_run.metrics["per_patient"]
    y_true = np.array([has_label(rows["label"], name) for name in NAMES]).T
    y_pred = np.array([has_label(rows["predicted"], name) for name in NAMES]).T
    y_prob = rows[[f"p_{name}" for name in NAMES]]
    assert scores["too_rare"] == ["Hernia"] and (pooled_scores := scores["pooled"])["auroc"] > 0.9
    assert pooled_scores["auroc"] == pytest.approx(metrics.roc_auc_score(y_true, y_prob))
    assert pooled_scores["auprc"] == pytest.approx(metrics.average_precision_score(y_true, y_prob))
    assert pooled_scores["f1"] == pytest.approx(metrics.f1_score(y_true, y_pred, average="macro"))
    assert rows.groupby("fold")["label"].apply(lambda c: has_label(c, "Nodule").sum()).std() < 1.2
    assert "Hernia" in (multilabel_run.path / "report.html").read_text()


def test_a_report_is_written_when_every_finding_is_too_rare_to_score(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["x", "y", "z"])
    frame["label"] = ["Mass|Nodule", "Mass", "Nodule", "No Finding"] * 15
    frame["split"] = ["train"] * 56 + ["test"] * 4
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    run = medswarm.train("auto", {"data.path": path, "head.name": "logistic"}, out=tmp_path / "run")
    assert run.metrics["too_rare"] == ["Mass", "Nodule"]
    assert "too few or too alike" in (run.path / "report.html").read_text()


def test_every_command_supports_multilabel_runs(multilabel_run, tmp_path):
    build_multilabel(seed=1).to_csv(path := tmp_path / "new.csv", index=False)
    y_pred = has_label(medswarm.predict(multilabel_run, path)["predicted"], "Mass")
    assert (y_pred == has_label(pd.read_csv(path)["label"], "Mass")).mean() > 0.8
    external_result = medswarm.evaluate(multilabel_run, data={"path": build_multilabel(seed=1)})
    assert external_result["pooled"]["auroc"] > 0.9
    assert medswarm.evaluate(multilabel_run)["pooled"] == pytest.approx(
        multilabel_run.metrics["pooled"]
    )
    importance = pd.read_csv(medswarm.explain(multilabel_run, count=2) / "importance.csv")
    assert set(importance["feature"][:3]) == {"x0", "x1", "x2"}
    search = {"search_trials": 3, "search_objective": "auroc", "decision_sensitivity": 0.9}
    search |= {"head_name": "mlp", "head_budget": 600, "decision_calibrate": True}
    tuned_run = train_run(build_multilabel(), tmp_path, "rmo-nn", medswarm.tune, **search)
    assert tuned_run.metrics["pooled"]["sensitivity"] > 0.8
    medswarm.compare([multilabel_run, tuned_run], metric="auroc", out=tmp_path / "both")
    assert medswarm.export(tuned_run).exists()


def test_random_multilabel_targets_score_at_chance(tmp_path):
    run = train_run(build_multilabel(signal=0), tmp_path, head_name="forest", head_trees=30)
    assert run.metrics["pooled"]["auroc"] < 0.62


def test_indicator_columns_match_lists_and_skip_uncertain_labels(multilabel_run, tmp_path):
    frame, names = build_multilabel(), [*NAMES, "Hernia"]
    table = frame.assign(**{n: has_label(frame["label"], n).astype(int) for n in names})
    table = table.drop(columns="label")
    indicator_run = train_run(table, tmp_path / "same", data_label="|".join(names))
    pd.testing.assert_frame_equal(indicator_run.predictions, multilabel_run.predictions)
    table["Mass"] = table["Mass"].astype(object)
    table.loc[:29, "Mass"], table.loc[30:59, "Mass"] = -1, ""
    run = train_run(table, tmp_path / "uncertain", data_label="|".join(names))
    rows = run.predictions[run.predictions["id"].astype(int) >= 60]
    expected = metrics.roc_auc_score(has_label(rows["label"], "Mass"), rows["p_Mass"])
    assert run.metrics["per_class"]["Mass"]["auroc"] == pytest.approx(expected)


@pytest.mark.parametrize("ordered", [False, True])
def test_network_learns_multilabel_and_ordinal_targets(ordered, quick, tmp_path):
    rng = np.random.default_rng(0)
    label_mask = rng.random((72, 2)) < 0.5
    images = rng.normal(70, 15, (72, 32, 32))
    images[:, 4:12] += 100 * label_mask[:, :1, None]
    images[:, 20:28] += 100 * label_mask[:, 1:, None]
    for index, image in enumerate(images.clip(0, 255).astype(np.uint8)):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
    labels = label_mask.sum(1) if ordered else join_labels(label_mask, NAMES[:2])
    frame = pd.DataFrame({"image": [f"{n}.png" for n in range(72)], "label": labels})
    frame.assign(patient_id=frame.index).to_csv(tmp_path / "labels.csv", index=False)
    overrides = {"data.path": tmp_path / "labels.csv", "train.epochs": 20, "train.lr": 5e-3}
    overrides |= {"folds.test_fraction": 0.3, "augment.policy": "none"}
    overrides |= {"data.ordered": [0, 1, 2]} if ordered else {}
    run = medswarm.train("mnasnet-asco", quick("mnasnet-asco", overrides), out=tmp_path / "run")
    assert run.metrics["pooled"]["auroc"] > 0.85
    assert len(list(medswarm.explain(run, count=2).glob("*.png"))) == 2
    rows = run.predictions
    pixels = [prepare_image(tmp_path / name, **run.config.preparation) for name in rows["id"]]
    session = onnxruntime.InferenceSession(medswarm.export(run))
    (onnx_output,) = session.run(None, {"input": np.array(pixels, np.float32) / 255})
    np.testing.assert_allclose(onnx_output, rows.filter(regex="^p_"), atol=1e-4)


def test_multilabel_npz_is_read(tmp_path):
    rng = np.random.default_rng(0)
    label_mask = rng.random((60, 2)) < 0.5
    stds = (5 + 30 * label_mask[:, 1])[:, None, None]
    images = rng.normal(80 + 80 * label_mask[:, :1, None], stds, (60, 32, 32))
    np.savez(
        tmp_path / "set.npz", images=images.clip(0, 255).astype(np.uint8), labels=1 * label_mask
    )
    overrides = {
        "data.path": tmp_path / "set.npz",
        "head.name": "pooled",
        "model.pretrained": False,
    }
    run = medswarm.train("auto", FAST_SETTINGS | overrides, out=tmp_path / "run")
    assert run.metrics["classes"] == ["0", "1"] and run.metrics["pooled"]["auroc"] > 0.9


def build_ordinal(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(240, 15))).add_prefix("x")
    severity = frame["x0"] + frame["x1"] + rng.normal(0, 1.3, 240)
    return frame.assign(label=pd.qcut(severity, [0, 0.35, 0.65, 0.85, 1], labels=GRADES))


def test_ordinal_task_improves_kappa_and_matches_scikit_learn(tmp_path):
    runs = [train_run(build_ordinal(0), tmp_path, data_ordered=GRADES, train_final=False)]
    runs.append(train_run(build_ordinal(0), tmp_path / "unordered", train_final=False))
    pairs = [[run.predictions[c].map(GRADES.index) for c in ("label", "predicted")] for run in runs]
    kappas = [metrics.cohen_kappa_score(*pair, weights="quadratic") for pair in pairs]
    scores, rows = runs[0].metrics, runs[0].predictions
    assert scores["pooled"]["kappa"] == pytest.approx(kappas[0]) and kappas[0] > kappas[1]
    assert scores["pooled"]["mae"] == pytest.approx(metrics.mean_absolute_error(*pairs[0]))
    auroc = metrics.roc_auc_score(pairs[0][0] >= 2, rows["p_moderate"] + rows["p_severe"])
    assert scores["per_cut"]["moderate or higher"]["auroc"] == pytest.approx(auroc, abs=1e-4)
    assert medswarm.compare(runs, metric="kappa", out=tmp_path / "both")["difference"][0] > 0


@pytest.mark.parametrize("ordered", [False, True])
def test_targets_support_time_budget_resume_and_features(ordered, tmp_path):
    frame = build_ordinal(0) if ordered else build_multilabel()
    overrides = {"train_final": False} | ({"data_ordered": GRADES} if ordered else {})
    expected = train_run(frame, tmp_path / "complete", train_minutes=60, **overrides)
    partial_run = train_run(frame, tmp_path / "partial", folds_only=[1], **overrides)
    resumed_run = medswarm.resume(partial_run, {"folds.only": None})
    pd.testing.assert_frame_equal(resumed_run.predictions, expected.predictions)
    assert main(["features", str(expected.path), "--out", str(tmp_path / "features.csv")]) == 0
    assert len(pd.read_csv(tmp_path / "features.csv")) == len(frame)


def test_binary_relevance_combines_the_out_of_fold_outputs_of_its_cuts():
    class Lookup(MatrixHead):
        provides_out_of_fold_outputs = True

        def train(self, rows):
            rows.out_of_fold_outputs = np.eye(2)[rows.labels]
            return None

    grades, task = np.arange(12) % 3, OrdinalTask()  # no row has the last of four grades
    rows = TrainingRows(np.zeros((12, 1)), grades)
    fit_binary_relevance(Lookup(), rows, task, task.build_targets(grades, 4))
    np.testing.assert_allclose(rows.out_of_fold_outputs, np.eye(4)[grades], atol=0.05)


def test_kappa_is_a_search_objective(tmp_path):
    search = {"search_trials": 3, "search_objective": "kappa", "search_space": {"head.c": [0.1, 1]}}
    run = train_run(
        build_ordinal(1), tmp_path, "auto", medswarm.tune, data_ordered=GRADES, **search
    )
    assert pd.read_csv(run.path / "trials.csv")["fitness"].between(0.2, 0.7).all()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"data_ordered": GRADES[1:]}, DataError, "none, which data.ordered lacks"),
        ({"data_label": "x0"}, DataError, "measurement or a survival time"),
        ({"data_label": "x0|x1"}, DataError, "survival time"),
        ({"search_objective": "kappa"}, ConfigError, "kappa"),
    ],
)
def test_invalid_target_raises(settings, error, message, tmp_path):
    with pytest.raises(error, match=message):
        train_run(build_ordinal(0), tmp_path, **settings)


def build_graded_table(grades, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(grades, 240)
    marker, noise = labels + rng.normal(0, 1.3, 240), rng.normal(size=240)
    return pd.DataFrame({"marker": marker, "noise": noise, "label": labels})


def assert_scored_on_scale(scores, predictions):
    y_true, y_pred = (predictions[name].astype(int) for name in ("label", "predicted"))
    kappa = metrics.cohen_kappa_score(y_true, y_pred, labels=SCALE, weights="quadratic")
    assert scores["pooled"]["kappa"] == pytest.approx(kappa)
    assert scores["pooled"]["mae"] == pytest.approx(metrics.mean_absolute_error(y_true, y_pred))


def test_absent_middle_grade_counts_in_train_evaluate_and_compare(tmp_path):
    """A grade in data.ordered that no sample has keeps its index on the scale."""
    frame = build_graded_table([0, 1, 3, 4])
    run = train_run(frame, tmp_path, folds_count=2, data_ordered=SCALE, data_subgroups=["noise"])
    assert_scored_on_scale(run.metrics, run.predictions)
    assert "†" not in (run.path / "tables" / "subgroups.csv").read_text().splitlines()[2]

    table = build_graded_table(SCALE, seed=1)
    external_result = medswarm.evaluate(run, data={"path": table}, out=tmp_path / "external")
    assert_scored_on_scale(external_result, pd.read_csv(tmp_path / "external" / "predictions.csv"))

    nominal_run = train_run(frame, tmp_path / "unordered", folds_count=2, train_final=False)
    pair = medswarm.compare([nominal_run, run], metric="mae", out=tmp_path / "comparison").iloc[0]
    rows = nominal_run.predictions.astype({"label": int, "predicted": int})
    errors = (rows["label"] - rows["predicted"]).abs()
    assert pair["first_score"] == pytest.approx(errors.groupby(rows["fold"]).mean().mean())


def test_calibrated_model_never_predicts_absent_grades(tmp_path):
    overrides = {"data_ordered": SCALE, "decision_calibrate": True, "train_final": False}
    run = train_run(build_graded_table([1, 3]), tmp_path, folds_count=2, **overrides)
    assert_scored_on_scale(run.metrics, run.predictions)
    assert set(run.predictions["predicted"]) == {"1", "3"}
