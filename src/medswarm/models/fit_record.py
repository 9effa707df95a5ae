"""The type of the `record` entry of a fold's result file. Its keys are part of the run format."""

from typing import Any, Literal, TypedDict

# What is averaged: the outputs of whole models, those of heads on shared features, or the weights
# of networks with the same start.
EnsembleMethod = Literal["models", "heads", "weights"]


class MemberRecord(TypedDict):
    trial: int
    weight: float
    settings: dict[str, Any]


class EnsembleRecord(TypedDict):
    """The trials that a tuned model averages. The first is the search's chosen trial."""

    method: EnsembleMethod
    members: list[MemberRecord]
    fitness: float
    single_fitness: float  # of the first member alone, on the same cases
    fold_count: int  # the inner folds behind both fitnesses
    seconds: float  # of the inner fits beyond the search's own


class SelectionRecord(TypedDict):
    features: list[str]  # all candidates
    selected: list[str]
    error: float
    fitness: float
    history: list[float]  # the best fitness per generation


class CandidateRecord(TypedDict):
    """One source of a portfolio's candidate."""

    name: str
    backbone: str  # empty if the source reads no image features
    source: str
    skill: float  # the fraction of the constant model's inner-validation loss that it removed
    weight: float  # 0 if it was not retained
    is_pruned: bool  # its training was stopped early


class FitRecord(TypedDict, total=False):
    """What the stages and the fold runner record about one fit, for the report."""

    curves: dict[str, list[float]]
    device: str
    pieces: int  # the maximum number of micro-batches per batch
    initial_size: int  # the image side that progressive resizing started from
    selection: SelectionRecord
    sources: dict[str, float]  # the fusion weight per source
    candidates: list[CandidateRecord]
    spacing_power: int  # the power of the field of view that scales a regression target
    blend: dict[str, float]  # the mixture weight per head
    ablation_decisions: dict[str, dict[str, Any]]  # `Decision.to_state()` per ablation
    gain_over_commonest: float  # the final model's training accuracy minus the majority rate
    collapsed: bool  # the final model is degenerate, so `predict` averages the fold models
    trials: int
    chosen: dict[str, Any]  # the selected trial's settings
    ensemble: EnsembleRecord
    seconds: float
    train_size: int
