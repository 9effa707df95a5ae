"""Selects the trials that a fold's tuned model averages, on inner validation data only."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from medswarm.data.cache.array_cache import hash_content
from medswarm.experiment.engine.executors import Executor
from medswarm.experiment.engine.study import FoldName, Study
from medswarm.experiment.engine.trial_outputs import (
    Validation,
    get_part_rows,
    read_outputs,
    run_validation,
)
from medswarm.experiment.pipeline.ensemble import Ensemble, Member
from medswarm.experiment.search import ensemble_rules as rules
from medswarm.experiment.search.architectures import compute_penalty
from medswarm.experiment.search.greedy_average import Weights, select_average
from medswarm.experiment.search.trials import Trial
from medswarm.models.fit_record import EnsembleMethod, EnsembleRecord, MemberRecord
from medswarm.progress import log_info, open_progress_bar


def create_validation(number: int, settings: dict[str, Any], part: int = 0) -> Validation:
    return Validation(f"trial-{number}", part, settings)


def build_ensemble(
    study: Study, fold: FoldName, method: EnsembleMethod, records: Sequence[MemberRecord]
) -> Ensemble | None:
    """Return the ensemble that a context fits for `records`, or None for a single trial."""
    if len(records) < 2:
        return None
    first_settings, rows = records[0]["settings"], study.get_split(fold).train
    members = []
    for record in records:
        config = study.config.with_overrides(record["settings"])
        settings = {k: v for k, v in record["settings"].items() if v != first_settings[k]}
        path = study.create_context(config, fold, rows, None).weights
        members.append(Member(f"trial-{record['trial']}", settings, record["weight"], path))
    return Ensemble(method, members)


def count_further_folds(study: Study, fold: FoldName) -> int:
    """Return the number of further inner folds for the leading trials, without a timeout."""
    part_count = 1 + len(study.get_further_splits(fold))
    case_counts = [
        len(study.samples.get_cases(get_part_rows(study, fold, part)).first_rows)
        for part in range(part_count)
    ]
    return rules.count_further_folds(study.config, case_counts)


def select_ensemble(
    study: Study, fold: FoldName, executor: Executor, trials: Sequence[Trial], selected: Trial
) -> EnsembleRecord:
    """Return the average of the search's `trials`. `selected` is its best single trial."""
    distinct_trials: list[Trial] = []
    for trial in sorted(trials, key=lambda t: (t is not selected, t.loss, t.number)):
        if trial.state == "complete" and all(trial.settings != t.settings for t in distinct_trials):
            distinct_trials.append(trial)
    leaders = distinct_trials[: rules.count_leading_trials(study.config)]
    # The number of times that the rest of search.minutes can train all leaders.
    round_count = _get_remaining_seconds(study, trials) / sum(t.seconds + 1e-9 for t in leaders)
    further_count = int(min(count_further_folds(study, fold), round_count)) if leaders[1:] else 0
    selection = _Selection(study, fold, executor, leaders)
    selection.load_candidates(further_count)
    return selection.select(may_average_weights=round_count >= further_count + 1)


def _get_remaining_seconds(study: Study, trials: Sequence[Trial]) -> float:
    """Return the rest of `search.minutes`, by the trials' records, so that a resume agrees."""
    search_count = len(study.run.info.get("search_lengths", [])) or 1
    timeout_seconds = 60 * (study.config.search.minutes or math.inf) * search_count
    return max(0.0, timeout_seconds - max(trial.elapsed_seconds for trial in trials))


class _Selection:
    """The candidates of one fold, with their outputs on the same inner validation cases."""

    def __init__(
        self, study: Study, fold: FoldName, executor: Executor, candidates: list[Trial]
    ) -> None:
        self.study, self.fold, self.executor = study, fold, executor
        self.settings = {trial.number: trial.settings for trial in candidates}
        self.configs = {n: study.config.with_overrides(s) for n, s in self.settings.items()}
        self.outputs: dict[int, np.ndarray] = {}  # by trial number, without the failed trials
        self.case_rows: list[np.ndarray] = []  # by part
        self.seconds = 0.0  # of the fits beyond the search's own

    def load_candidates(self, further_count: int) -> None:
        study, parts = self.study, range(1 + further_count)
        rows = [get_part_rows(study, self.fold, part) for part in parts]
        self.case_rows = [study.samples.get_cases(block).first_rows for block in rows]
        if further_count:
            prefix, trial_count = study.run.get_fold_files(self.fold).path.name, len(self.settings)
            log_info(f"  {prefix}: validating {trial_count} trials on {len(parts)} inner folds.")
        validations = {
            number: [create_validation(number, settings, part) for part in parts]
            for number, settings in self.settings.items()
        }
        blocks = self._load_outputs([entry for row in validations.values() for entry in row])
        for number, row in validations.items():
            if all(entry.key in blocks for entry in row):
                self.outputs[number] = np.concatenate([blocks[entry.key] for entry in row])

    def _load_outputs(self, validations: list[Validation]) -> dict[str, np.ndarray]:
        """Return the outputs by key, after fitting the missing ones. Failed fits are omitted."""
        read = partial(read_outputs, self.study, self.fold)
        states = {entry.key: read(entry) for entry in validations}
        if calls := [(self.fold, entry) for entry in validations if states[entry.key] is None]:
            with open_progress_bar("validating", len(calls)) as advance:
                for _ in self.executor.map(run_validation, calls):
                    advance(1)
            states |= {entry.key: read(entry) for _, entry in calls}
        self.seconds += sum(state["seconds"] for state in states.values() if state)
        return {
            key: state["outputs"].astype(float)
            for key, state in states.items()
            if state and state["outputs"] is not None
        }

    def select(self, may_average_weights: bool) -> EnsembleRecord:
        numbers, size = list(self.outputs), rules.get_ensemble_size(self.study.config)
        if len(self.case_rows) > 1:  # the further folds decide which trial leads
            numbers.sort(key=lambda number: self._compute_fitness({number: 1.0}))
        weights = {next(iter(self.settings)): 1.0}
        if numbers:
            weights = select_average(numbers, self._compute_fitness, size, self._can_average)
        method = rules.select_output_method([self.configs[number] for number in weights])
        fitness = self._compute_fitness(weights) if numbers else math.nan
        single_fitness = self._compute_fitness({numbers[0]: 1.0}) if numbers else math.nan
        fold_count = len(self.study.get_inner_splits(self.fold)) + len(self.case_rows) - 1
        tries_weights = numbers and may_average_weights and rules.has_cost_terms(self.study.config)
        if tries_weights and (result := self._validate_weight_average(numbers, size, weights)):
            method, fold_count = "weights", 1
            weights, fitness, single_fitness = result
        return {
            "method": method,
            "members": self._list_members(weights),
            "fitness": fitness,
            "single_fitness": single_fitness,
            "fold_count": fold_count,
            "seconds": self.seconds,
        }

    def _validate_weight_average(
        self, numbers: list[int], size: int, output_weights: Weights
    ) -> tuple[Weights, float, float] | None:
        """Average the weights of the trials that share the first one's start, on the first part.

        Return their weights, that network's fitness and the first trial's, unless the average of
        the outputs with `output_weights` is better there.
        """
        first = self.configs[numbers[0]]
        numbers = [n for n in numbers if rules.have_same_start([first, self.configs[n]])]
        if len(numbers) < 2:
            return None
        weights = select_average(numbers, self._compute_fitness, size, lambda _: True)
        ensemble = build_ensemble(self.study, self.fold, "weights", self._list_members(weights))
        if ensemble is None:
            return None
        name = f"weights-{hash_content(*weights.items())[:12]}"
        validation = Validation(name, 0, self.settings[numbers[0]], ensemble)
        if (outputs := self._load_outputs([validation]).get(validation.key)) is None:
            return None
        fitness, case_count = self._score_outputs(outputs, weights), len(outputs)
        if math.isinf(fitness) or fitness > self._compute_fitness(output_weights, case_count):
            return None
        return weights, fitness, self._compute_fitness({numbers[0]: 1.0}, case_count)

    def _list_members(self, weights: Weights) -> list[MemberRecord]:
        return [{"trial": n, "weight": w, "settings": self.settings[n]} for n, w in weights.items()]

    def _can_average(self, numbers: list[int]) -> bool:
        configs = [self.configs[number] for number in numbers]
        return rules.can_average_outputs(configs, self.study.architectures)

    def _compute_fitness(self, weights: Weights, case_count: int | None = None) -> float:
        """Score the average of the trials' outputs, on the first `case_count` cases or on all."""
        blocks = [self.outputs[number][:case_count] for number in weights]
        return self._score_outputs(np.average(blocks, 0, list(weights.values())), weights)

    def _score_outputs(self, outputs: np.ndarray, weights: Weights) -> float:
        """Return the objective plus the members' mean penalty, or infinity if it is undefined."""
        study, search = self.study, self.study.config.search
        y_true = study.samples.y_true[np.concatenate(self.case_rows)[: len(outputs)]]
        loss = study.config.task.compute_objective(
            search.objective, y_true, outputs, study.positive
        )
        for number, weight in weights.items():
            backbone = self.configs[number].model.backbone
            loss += weight * compute_penalty(search, backbone, study.architectures.get(backbone))
        return loss if math.isfinite(loss) else math.inf
