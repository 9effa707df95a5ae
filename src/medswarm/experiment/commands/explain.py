"""The `explain` command: Grad-CAM for image networks, feature importance for other models."""

from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from medswarm.errors import ConfigError
from medswarm.evaluation.explanation import importance
from medswarm.evaluation.report.presentation.registry import get_presentation
from medswarm.experiment.commands.predictor import Predictor, open_predictor
from medswarm.experiment.config.run_config import Settings, merge_overrides
from medswarm.experiment.pipeline.fusion.case_graph import PerImageHead
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.run import OutputPath, Run, RunLike
from medswarm.experiment.runs.saved_model import Model
from medswarm.progress import log_info
from medswarm.storage.atomic import write_bytes
from medswarm.storage.output_directories import resolve_output_directory
from medswarm.storage.safe_csv import write_csv
from medswarm.tasks.decision import Decision

_MAX_PERMUTED_ROWS = 2000
_DEFAULT_COUNT = 24

type _Overlay = tuple[bytes, dict[str, Any]]  # a PNG and its row of overlays.csv


class _HeldOutFold(NamedTuple):
    model: Model
    rows: np.ndarray  # the shuffled held-out rows
    explained_rows: np.ndarray  # the prefix of `rows` that gets overlays and SHAP values


def explain(
    run: RunLike,
    path: Any = None,
    settings: Settings = None,
    *,
    count: int | None = None,
    out: OutputPath = None,
    **sections: Any,
) -> Path:
    """Write Grad-CAM overlays or feature importances, and return their directory.

    Args:
        run: A run, or its directory.
        path: New images. By default, held-out samples are explained, each by its fold's model.
        settings: `data` settings that describe the layout of `path`, by dotted name.
        count: The maximum number of overlays and of samples with SHAP values. The default is 24
            for held-out samples, and all the images at `path`.
        out: A new or empty directory. The default is `explanations` in the run directory.
        **sections: Settings by section, such as `data={"pattern": "{group}/*.png"}`.

    Example:
        >>> directory = medswarm.explain("run", count=2)
        >>> pd.read_csv(directory / "overlays.csv")
    """
    run, overrides = Run.open(run), merge_overrides(settings, sections)
    if overrides and path is None:
        raise ConfigError(f"{next(iter(overrides))} describes new images: pass their path too.")
    if count is not None and count < 1:
        raise ConfigError(f"count must be at least 1, but got {count}.")
    directory = resolve_output_directory(out, run.path / "explanations")
    if path is None:
        _explain_test_samples(run, count or _DEFAULT_COUNT, directory)
        return directory
    with open_predictor(run, path, overrides | {"device": "cpu"}) as predictor:
        if not predictor.models[0].classifier.uses_backbone:
            raise ConfigError("Feature importance is measured on the held-out folds: omit `path`.")
        samples = predictor.load_samples(labelled=False)
        rows = np.arange(len(samples))[:count]
        outputs = predictor(samples).outputs[rows]
        overlays = _render_overlays(predictor.models[0], predictor.decision, samples, rows, outputs)
        _write_overlays(islice(overlays, count), directory)
    return directory


def _explain_test_samples(run: Run, count: int, directory: Path) -> None:
    predictor = Predictor.open(run, {"device": "cpu"})
    classifier, samples = predictor.models[0].classifier, predictor.restore_samples(run)[0]
    folds = list(_load_folds(run, samples, count))
    if classifier.uses_backbone:
        overlays = chain.from_iterable(
            _render_overlays(
                model, model.decision, samples, rows, _predict_rows(model, samples, rows)
            )
            for model, _, rows in folds
            if len(rows)
        )
        _write_overlays(islice(overlays, count), directory)
    if not classifier.uses_backbone or classifier.has_named_features:
        _write_importance(folds, samples, run.info["positive"], directory)


def _load_folds(run: Run, samples: Samples, count: int) -> Iterator[_HeldOutFold]:
    """Yield the finished folds, with `count` explained rows assigned to them round-robin."""
    splits = run.get_splits(samples.ids)
    rows_by_fold = {
        fold: np.random.default_rng(fold).permutation(splits[fold].test)[:_MAX_PERMUTED_ROWS]
        for fold in run.list_finished_folds()
    }
    order = sorted((rank, fold) for fold, rows in rows_by_fold.items() for rank in range(len(rows)))
    counts = Counter(fold for _, fold in order[:count])
    for fold, rows in rows_by_fold.items():
        yield _HeldOutFold(
            Model.load(run.get_fold_files(fold).model, "cpu"), rows, rows[: counts[fold]]
        )


def _predict_rows(model: Model, samples: Samples, rows: np.ndarray) -> np.ndarray:
    """Return the outputs for `rows`. A case-level model gets all the rows of their cases."""
    keys = samples.case_keys if model.classifier.predicts_cases else np.arange(len(samples))
    case_rows = np.flatnonzero(np.isin(keys, keys[rows]))
    return model.predict(samples, case_rows).outputs[case_rows.searchsorted(rows)]


def _render_overlays(
    model: Model, decision: Decision, samples: Samples, rows: np.ndarray, outputs: np.ndarray
) -> Iterator[_Overlay]:
    """Yield an overlay for each class that `decision` predicts for `rows`, or for the outcome."""
    from medswarm.evaluation.explanation import gradcam

    task = samples.task
    network, images = model.to_torch(), model.classifier.get_input_pixels(samples, rows)
    for row, pixels, sample_outputs in zip(rows, images, outputs, strict=True):
        image = torch.tensor(pixels)[None] / 255
        for layer in network.modules() if "view" in samples.cohort.samples else ():
            if isinstance(layer, PerImageHead):
                layer.view = samples.cohort.samples["view"].iloc[row]
        for index in task.select_explained_outputs(sample_outputs[None], decision):
            record = samples.cohort.samples.iloc[row].to_dict()
            if task.has_classes:
                heatmaps, _ = gradcam.compute_grad_cam(network, image, index, task.is_single_label)
                record |= {"class": samples.classes[index], "probability": sample_outputs[index]}
            else:
                heatmaps, _ = gradcam.compute_outcome_grad_cam(network, image)
                record.pop("label", None)  # the stratum
                record[task.output_name] = sample_outputs[index]
            yield gradcam.encode_overlay_png(pixels, heatmaps[0].numpy()), record


def _write_overlays(overlays: Iterable[_Overlay], directory: Path) -> None:
    records = []
    for index, (png, record) in enumerate(overlays):
        write_bytes(path := directory / f"{index:04}.png", png)
        records.append({"file": path.name, **record})
    write_csv(directory / "overlays.csv", pd.DataFrame(records))


def _write_importance(
    folds: list[_HeldOutFold], samples: Samples, positive: str | None, directory: Path
) -> None:
    if not (has_shap := find_spec("shap") is not None):
        log_info("SHAP values are omitted: pip install shap adds them.")
    loss_increases, shap_frames, task = [], [], samples.task
    classes, presentation = samples.classes or [task.output_name], get_presentation(task)
    for seed, (model, rows, explained_rows) in enumerate(folds):
        predict, X, names = model.classifier.get_named_features(samples, rows)
        importances = importance.compute_permutation_importance(
            predict, X, samples.y_true[rows], seed, task
        )
        loss_increases.append(pd.Series(importances, names))
        if has_shap and (count := len(explained_rows)):
            shap_values = importance.compute_shap_values(predict, X[:count], X, seed)
            levels = [samples.ids[explained_rows], names, classes]
            index = pd.MultiIndex.from_product(levels, names=["id", "feature", "class"])
            columns = {"shap": shap_values.ravel(), "value": X[:count].repeat(len(classes))}
            shap_frames.append(pd.DataFrame(columns, index))
    # A feature that a fold did not select has zero importance in that fold.
    by_fold, column = pd.DataFrame(loss_increases).fillna(0), presentation.importance_column
    table = pd.DataFrame({column: by_fold.mean(), "sd_over_folds": by_fold.std()})
    if has_shap:
        shap_table, plot_names = pd.concat(shap_frames), classes if positive is None else [positive]
        importance.write_shap_summary(
            shap_table.reset_index(), plot_names, presentation.shap_label, directory
        )
        shap_column = shap_table["shap"].droplevel([] if task.has_classes else "class")
        write_csv(directory / "shap.csv", shap_column.reset_index())
        output_count = sum(len(fold.explained_rows) for fold in folds) * len(classes)
        table["mean_abs_shap"] = shap_table["shap"].abs().groupby("feature").sum() / output_count
    table = table.sort_values(column, ascending=False).rename_axis("feature")
    write_csv(directory / "importance.csv", table.reset_index())
    importance.write_importance_plot(table[column], presentation.importance_label, directory)
