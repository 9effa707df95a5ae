"""The state shared by a run's folds and trials. With a fold name, it determines the result."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from medswarm.data.splits.folds import Split
from medswarm.data.splits.sampling import make_inner_splits, sample_stratified_rows
from medswarm.experiment.config.candidates import list_further_backbones
from medswarm.experiment.config.run_config import Config
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fit_context import FitContext, OuterFolds
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.run import FINAL, Run
from medswarm.models.heads import create_head
from medswarm.models.training.extensions import TrainingExtensions
from medswarm.seeds import derive_seed

FoldName = int | str

# Each value of these settings needs a separate compilation.
_COMPILED_SETTINGS = ("model.backbone", "model.depth", "data.size", "train.batch_size")


@dataclass
class Study:
    run: Run
    config: Config
    samples: Samples
    groups: np.ndarray
    splits: list[Split]
    positive: int | None
    tuned: bool
    # Per backbone: latency per image in milliseconds, and parameter count in millions.
    architectures: dict[str, dict[str, float]] = field(default_factory=dict)
    concurrent_fold_count: int = 1  # in this process
    extensions: TrainingExtensions = field(default_factory=TrainingExtensions)
    _caches: dict[FoldName, dict[Any, Any]] = field(default_factory=dict, repr=False)

    @property
    def classifier(self) -> Classifier:
        """An unfitted classifier, for querying its capabilities."""
        return build_classifier(self.config, self.samples.is_table)

    @property
    def validates_decision(self) -> bool:
        config = self.config
        # A head that pools cases has out-of-fold outputs, even if it also trains a network.
        is_network = self.classifier.trains_network and not create_head(config.head).pools_cases
        return config.task.needs_validation(config.decision, is_network)

    @property
    def requested_folds(self) -> list[FoldName]:
        """The folds to run, then the final model. With a single split, its model is final."""
        only = self.config.folds.only
        folds: list[FoldName] = [*(range(len(self.splits)) if only is None else sorted(set(only)))]
        return [*folds, FINAL] if self.config.train.final and len(self.splits) > 1 else folds

    def get_split(self, fold: FoldName) -> Split:
        if isinstance(fold, int):
            return self.splits[fold]
        all_rows = np.arange(len(self.samples))
        return Split(train=all_rows, test=all_rows[:0], validation=None)

    def get_inner_splits(self, fold: FoldName) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the fold's (train, validation) row pairs; only the first if a network trains."""
        return self._make_inner_splits(fold)[: 1 if self.classifier.trains_network else None]

    def get_further_splits(self, fold: FoldName) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the inner splits that `get_inner_splits` omits."""
        return self._make_inner_splits(fold)[1:] if self.classifier.trains_network else []

    def _make_inner_splits(self, fold: FoldName) -> list[tuple[np.ndarray, np.ndarray]]:
        split = self.get_split(fold)
        if split.validation is not None:
            return [(split.train, split.validation)]
        cache = self.get_cache(fold)
        if "inner" not in cache:
            seed = derive_seed(self.config.seed, fold, "inner")
            labels, count = self.samples.labels, self.config.search.folds
            cache["inner"] = make_inner_splits(
                split.train,
                labels,
                self.groups,
                count,
                seed,
                allow_missing_classes=not self.config.task.has_classes,
            )
        return cache["inner"]

    def get_cache(self, fold: FoldName) -> dict[Any, Any]:
        """Return the cache of a fold's trials, and evict those of the least recently used folds."""
        cache = self._caches.get(fold, {})
        other_items = [item for item in self._caches.items() if item[0] != fold]
        self._caches = dict([*other_items, (fold, cache)][-self.concurrent_fold_count :])
        return cache

    @property
    def similar_fit_count(self) -> float:
        """The expected number of trainings for each architecture and batch shape."""
        search = self.config.search
        if not self.tuned:
            return len(self.requested_folds)
        variant_counts = (
            len(spec) if isinstance(spec, list) else search.trials
            for name, spec in search.space.items()
            if name in _COMPILED_SETTINGS
        )
        return max(1, len(self.requested_folds) * (1 + search.trials) / prod(variant_counts))

    def create_context(
        self, config: Config, fold: FoldName, train: np.ndarray, validation: np.ndarray | None
    ) -> FitContext:
        # All trials of a fold share one seed, so that they differ only in their settings.
        seed = derive_seed(config.seed, fold)
        current, *requested = (
            n if isinstance(n, int) else None for n in (fold, *self.requested_folds)
        )
        folds = OuterFolds(self.splits, current, requested, self.get_split(fold).train)
        context = FitContext(config, self.samples, self.groups, train, validation, seed, folds)
        classifier = build_classifier(config, self.samples.is_table)
        if config.model.pretrained and classifier.uses_backbone:
            context.weights = self.run.get_weights_path(config.model.backbone)
            names = list_further_backbones(config)
            context.candidate_weights = {name: self.run.get_weights_path(name) for name in names}
        if (provider := classifier.mask_provider) and provider.weights_name:
            context.provider_weights = self.run.get_weights_path(provider.weights_name)
        return replace(
            context, similar_fit_count=self.similar_fit_count, extensions=self.extensions
        )

    def create_trial_context(
        self, config: Config, fold: FoldName, train: np.ndarray, validation: np.ndarray
    ) -> FitContext:
        """Return a trial's context, with `train` subsampled to about `head.search_rows` rows."""
        max_row_count = config.head.search_rows or len(train)
        rows = train[sample_stratified_rows(self.samples.labels[train], max_row_count, config.seed)]
        return replace(
            self.create_context(config, fold, rows, validation), cache=self.get_cache(fold)
        )
