"""A predictor that chains a feature step, standardisation, optional selection and a head."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from medswarm.evaluation.report.references import cite
from medswarm.experiment.config.run_config import list_section_settings
from medswarm.experiment.pipeline.average import average_out_of_fold_outputs
from medswarm.experiment.pipeline.cost import Cost
from medswarm.experiment.pipeline.feature_pipeline import FeaturePipeline
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.head_timing import measure_fit_cost
from medswarm.experiment.pipeline.predictor import Classifier, LinearTableModel, NamedFeatures
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.pipeline.stage import FeatureStep
from medswarm.models.fitted import Fitted, Linear
from medswarm.models.fitted.mixtures import Mixture
from medswarm.models.heads import Head, HeadSettings, TrainingRows, create_head
from medswarm.models.heads.binary_relevance import MAX_OUT_OF_FOLD_ROWS, fit_binary_relevance
from medswarm.models.heads.head import MatrixSize
from medswarm.seeds import derive_seed

_MAX_SHARED_TABLE_SIZE = 2**22  # cells; folds that share generations are in memory together


@dataclass
class MatrixClassifier(Classifier):
    step: FeatureStep
    columns: FeaturePipeline = field(init=False, repr=False)
    head: Fitted = field(init=False, repr=False)
    out_of_fold_outputs: np.ndarray | None = field(default=None, init=False, repr=False)

    def _create_head(self) -> Head:
        return create_head(self.config.head, self.config.task)

    @property
    def uses_backbone(self) -> bool:  # type: ignore[override]
        return self.step.uses_backbone

    @property
    def trains_network(self) -> bool:
        return self.step.trains_network

    def can_share_generations(self, samples: Samples) -> bool:
        is_small = samples.is_table and samples.table.size <= _MAX_SHARED_TABLE_SIZE
        has_selection = bool(self.config.select.method)  # which takes longer than the head
        return is_small and not has_selection and self._create_head().can_share_generations

    def get_used_settings(self) -> set[str]:
        head = self._create_head()
        keys = self.step.get_used_settings() | {f"head.{name}" for name in head.get_used_settings()}
        if head.optimizer and self.step.reads_images:  # on images, it runs under a Trainer
            keys |= {"train.logger", "train.checkpoint_seconds"}
        return keys | (
            list_section_settings("select") if self.config.select.method else {"select.method"}
        )

    def get_unused_reasons(self) -> dict[str, str]:
        head = self.config.head
        reasons = {
            f"head.{name}": reason
            for name, reason in self._create_head().get_unused_settings().items()
        }
        reasons |= {"head": f"head.name is {head.name}", "select": "select.method is unset"}
        return self.step.get_unused_reasons() | reasons

    def describe(self) -> Iterator[str]:
        yield from self.step.describe()
        select, head = self.config.select, self._create_head()
        if select.method:
            from medswarm.optimizers.registry import get_method_references  # imports torch

            text = f"Binary {select.method.upper()} selected features from the training rows"
            references = get_method_references(select.method)
            yield cite(f"{text}, in {select.budget:,} evaluations.", *references)
        weights = ", with balanced class weights" * bool(self.config.head.balanced)
        noun = "classifier" if self.config.task.has_classes else "model"
        yield cite(f"The {noun} was {head.describe()}{weights}.", *head.get_references())

    def prepare(self, context: FitContext) -> None:
        self.step.prepare(context)

    def estimate_cost(self, context: FitContext) -> Cost:
        cost, step = self.step.estimate_extraction(context)
        return cost + measure_fit_cost(MatrixClassifier(self.config, step), context)

    def fit(self, context: FitContext) -> Self:
        cache = {} if context.cache is None else context.cache
        config_key = repr(replace(context.config, head=HeadSettings()))
        key = (context.seed, context.train.tobytes())
        if key not in cache or cache[key][0] != config_key:
            cache[key] = config_key, FeaturePipeline.fit(self.step, context)
        return self._fit_heads(context, cache[key][1])

    def _fit_heads(self, context: FitContext, columns: FeaturePipeline) -> Self:
        """Fit the head, or a mixture of the heads of `context.ensemble`, to the same `columns`."""
        if not (contexts := context.split_ensemble("heads")):
            return self._fit_head(context, columns)
        members = [MatrixClassifier(c.config, self.step)._fit_head(c, columns) for c in contexts]
        self.columns, self.step, weights = columns, columns.step, context.member_weights
        names = [member.config.head.name for member in members]
        self.head = Mixture(names, weights, [member.head for member in members])
        self.out_of_fold_outputs = average_out_of_fold_outputs(members, weights)
        return self

    def _fit_head(self, context: FitContext, columns: FeaturePipeline) -> Self:
        self.columns, self.step, samples = columns, columns.step, context.samples
        train, train_swarm = context.train, None
        if samples.is_table:
            matrix = columns.transform(samples, context.train), samples.labels[context.train]
        else:
            from medswarm.data.modules.feature_datamodule import FeatureDataModule

            train = samples.get_cases(train).sample_equally(np.random.default_rng(context.seed))
            inputs = samples.get_images(self.config), samples.labels, train
            extract = partial(columns.transform, samples)
            data = FeatureDataModule(*inputs, extract=extract, copies=self.step.copy_count)
            matrix, train_swarm = data.training_matrix, partial(self._train_swarm, context, data)
        groups = np.tile(context.groups[train], self.step.copy_count)
        head, task = self._create_head(), samples.task
        seed = derive_seed(context.seed, "head")
        size = MatrixSize(len(matrix[0]), matrix[0].shape[1], len(samples.classes) or 1)
        device = context.select_device(head.estimate_operations(size))
        rows = TrainingRows(*matrix, groups, seed, device, train_swarm, context.record)
        if not task.has_class_logits:
            rows.targets = np.tile(samples.get_targets(train), (self.step.copy_count, 1))
        if task.has_binary_outputs:
            self.head = fit_binary_relevance(head, rows, task, rows.targets)
        else:
            self.head = head.fit(rows)
        if self.provides_out_of_fold_outputs(context):
            self.out_of_fold_outputs = rows.out_of_fold_outputs
        return self

    def provides_out_of_fold_outputs(self, context: FitContext) -> bool:
        """A head's own folds count only if no earlier stage was fitted to the targets."""
        has_fixed_features = context.samples.is_table and not self.config.select.method
        task = self.config.task
        # The prior correction changes the outputs, and a multilabel row may lack a label.
        is_corrected = task.has_classes and self.config.head.balanced
        has_all_outputs = not task.has_binary_outputs or (
            task.is_single_label and len(context.train) <= MAX_OUT_OF_FOLD_ROWS
        )
        provides_outputs = self._create_head().provides_out_of_fold_outputs
        return has_fixed_features and provides_outputs and has_all_outputs and not is_corrected

    def get_out_of_fold_outputs(self) -> np.ndarray | None:
        return self.out_of_fold_outputs

    def _train_swarm(
        self, context: FitContext, data: Any, estimator: Any, targets: np.ndarray | None = None
    ) -> Any:
        """Train a swarm head in blocks with checkpoints, since an image cohort can be large.

        `targets` replace the class labels of `data`.
        """
        from medswarm.models.hardware import resolve_device
        from medswarm.models.swarm.swarm_module import SwarmModule
        from medswarm.models.trainer import fit_module, load_checkpoint

        if targets is None:
            module = self.step.create_swarm_module(data, estimator)
        else:
            module = SwarmModule(estimator, data.training_matrix[0], targets)
        checkpoint = context.get_checkpoint_path("swarm")
        if checkpoint and (state := load_checkpoint(checkpoint)) and not module.can_resume(state):
            checkpoint.unlink()
        fit_module(
            module,
            None,
            epochs=module.blocks,
            device=resolve_device(estimator.device),
            settings=replace(context.config.train, devices=1),
            checkpoint=checkpoint,
            logs=context.logs,
        )
        return module.get_fitted_estimator()

    def build_ablations(self, context: FitContext) -> dict[str, Classifier]:
        if self.columns.selected is None:
            return {}
        context = replace(context, checkpoints=None, record={})
        columns = replace(self.columns, selected=None)
        return {"all_features": replace(self)._fit_heads(context, columns)}

    def check_samples(self, samples: Samples, peers: list[Any]) -> None:
        self.step.check_samples(samples, [peer.step for peer in peers])

    def predict_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        return self.head.predict_proba(self.columns.transform(samples, rows))

    def compute_embeddings(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        return self.step.compute_embeddings(samples, rows)

    @property
    def candidate_feature_count(self) -> int:
        return len(self.step.names)

    @property
    def linear_table_model(self) -> LinearTableModel | None:
        if isinstance(self.head, Linear) and (encoder := self.step.table_encoder):
            return LinearTableModel(encoder, self.columns, self.head)
        return None

    def get_named_features(self, samples: Samples, rows: np.ndarray) -> NamedFeatures:
        return self.head.predict_proba, self.columns.transform(samples, rows), self.columns.names

    def to_state(self) -> dict[str, Any]:
        return {"columns": self.columns.to_state(), "head": self.head.to_state()}

    def load_state(self, state: dict[str, Any], logit_count: int) -> Self:
        self.columns = FeaturePipeline.from_state(state["columns"], self.step, logit_count)
        self.step = self.columns.step
        self.head = Fitted.from_state(state["head"])
        return self

    def get_layers(self) -> list[Any]:
        from medswarm.models.fitted.torch_adapter import TorchHead

        columns = self.columns
        head = TorchHead(self.head, columns.mean, columns.std, columns.selected)
        return [*self.step.get_layers(), head]

    def describe_input(self, channel_count: int | None) -> dict[str, Any]:
        return self.step.describe_input(channel_count)

    @property
    def stores_training_rows(self) -> bool:
        return any(model.holds_training_rows for model in self.head.iter_models())
