"""A fold's inner-validation outputs, and the decision rules that are fitted on them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.experiment.runs.probe import MAIN_MODEL
from medswarm.experiment.runs.run import FINAL
from medswarm.experiment.runs.saved_model import fit_classifier
from medswarm.tasks.decision import Decision
from medswarm.tasks.decision_settings import DecisionSettings


@dataclass
class ValidationOutputs:
    """Uncalibrated outputs of training rows, each from a fit without that row's group."""

    rows: list[np.ndarray]  # one block per inner split
    outputs: dict[str, list[np.ndarray]]  # the same blocks, for `MAIN_MODEL` and each ablation

    def to_state(self) -> dict[str, Any]:
        return {"rows": self.rows, "outputs": self.outputs}

    @classmethod
    def from_result(cls, result: dict[str, Any]) -> Self | None:
        """Return the outputs that a fold's `result` stores, if any."""
        state = result.get("validation")
        return cls(state["rows"], state["outputs"]) if state else None


class FittedFold(NamedTuple):
    context: FitContext
    classifier: Classifier
    ablations: dict[str, Classifier]
    validation: ValidationOutputs | None


def fit_with_validation(
    study: Study, fold: FoldName, context: FitContext, checkpoints: Path
) -> FittedFold:
    """Fit the fold's classifier. Fit inner models only if the decision rule needs them."""
    validation = None
    if study.validates_decision and not has_out_of_fold_outputs(context):
        inner = fit_inner_models(study, fold, context, checkpoints)
        # With one validation set, keep the model that is calibrated.
        if len(study.get_inner_splits(fold)) == 1:
            return inner
        validation = inner.validation
    classifier = fit_classifier(context)
    ablations = _build_ablations(classifier, context, fold)
    validation = validation or _collect_outputs(context, classifier, ablations)
    return FittedFold(context, classifier, ablations, validation)


def has_out_of_fold_outputs(context: FitContext) -> bool:
    members = context.split_ensemble(context.ensemble.method) if context.ensemble else [context]
    return context.validation is None and all(
        build_classifier(member.config, member.samples.is_table).provides_out_of_fold_outputs(
            member
        )
        for member in members
    )


def fit_inner_models(
    study: Study, fold: FoldName, context: FitContext, checkpoints: Path
) -> FittedFold:
    """Fit a model on each inner split. Return the last, with the validation outputs of all."""
    splits, outputs = study.get_inner_splits(fold), defaultdict(list)
    for index, (train, rows) in enumerate(splits):
        inner = replace(context, train=train, validation=rows, record={})
        inner.checkpoints = checkpoints / f"inner-{index}"
        classifier = fit_classifier(inner)
        ablations = _build_ablations(classifier, inner, fold)
        for name, model in {MAIN_MODEL: classifier, **ablations}.items():
            outputs[name].append(model.predict_outputs(study.samples, rows))
    validation = ValidationOutputs([rows for _, rows in splits], dict(outputs))
    return FittedFold(inner, classifier, ablations, validation)


def _collect_outputs(
    context: FitContext, classifier: Classifier, ablations: dict[str, Classifier]
) -> ValidationOutputs | None:
    """Return the validation outputs that need no further fit, if there are any."""
    models = {MAIN_MODEL: classifier, **ablations}
    if (rows := context.validation) is not None:
        blocks = {name: [m.predict_outputs(context.samples, rows)] for name, m in models.items()}
        return ValidationOutputs([rows], blocks)
    if not has_out_of_fold_outputs(context):
        return None
    outputs = {
        name: values
        for name, model in models.items()
        if (values := model.get_out_of_fold_outputs()) is not None
    }
    if MAIN_MODEL not in outputs:
        return None
    is_held_out = ~np.isnan(outputs[MAIN_MODEL]).any(1)
    blocks = {name: [values[is_held_out]] for name, values in outputs.items()}
    return ValidationOutputs([context.train[is_held_out]], blocks)


def _build_ablations(
    classifier: Classifier, context: FitContext, fold: FoldName
) -> dict[str, Classifier]:
    """The final model needs ablations only to evaluate a cohort that lacks its clinical columns."""
    is_needed = fold != FINAL or context.samples.cohort.clinical is not None
    return classifier.build_ablations(context) if is_needed else {}


def fit_decisions(
    study: Study, fold: FoldName, settings: DecisionSettings, validation: ValidationOutputs | None
) -> tuple[Decision, dict[str, dict[str, Any]]]:
    """Return the fold's decision rule, and the state of each ablation's."""
    samples = study.samples
    if not study.validates_decision:
        rows = samples.get_cases(study.get_split(fold).train).first_rows
        return samples.task.create_default_decision(samples.y_true[rows]), {}
    assert validation is not None
    decisions = {
        name: _fit_decision(study, fold, settings, validation.rows, blocks)
        for name, blocks in validation.outputs.items()
    }
    decision = decisions.pop(MAIN_MODEL)
    return decision, {name: entry.to_state() for name, entry in decisions.items()}


def _fit_decision(
    study: Study,
    fold: FoldName,
    settings: DecisionSettings,
    rows: list[np.ndarray],
    outputs: list[np.ndarray],
) -> Decision:
    """Fit the decision on the mean per case of the `outputs` of each block of `rows`."""
    samples, groups = study.samples, study.groups
    cases = [samples.get_cases(block) for block in rows]
    case_rows = np.concatenate([block.first_rows for block in cases])
    means = np.concatenate(
        [block.compute_mean(values) for block, values in zip(cases, outputs, strict=True)]
    )
    decision = samples.task.fit_grouped_decision(
        settings, samples.y_true[case_rows], means, study.positive, groups[case_rows]
    )
    fold_rows = np.union1d(study.get_split(fold).train, np.concatenate(rows))
    if len(fold_case_rows := samples.get_cases(fold_rows).first_rows) > len(case_rows):
        decision = decision.match_cohort(means, samples.y_true[fold_case_rows])
    if settings.coverage is None:
        return decision
    sample_rows = np.concatenate(rows)
    return decision.fit_prediction_sets(
        settings.coverage,
        (samples.y_true[sample_rows], np.concatenate(outputs), groups[sample_rows]),
        (samples.y_true[case_rows], means, groups[case_rows]),
    )
