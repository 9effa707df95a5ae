"""The swarm-trained heads: the MLP of the RMO paper, and the ensemble of ELMs (EELM)."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

from medswarm.declaration import setting
from medswarm.models.fitted import Fitted
from medswarm.models.fitted.layers import get_layer_shapes
from medswarm.models.heads.head import MatrixHead, MatrixSize, TrainingRows
from medswarm.models.swarm import TYPICAL_POPULATION_SIZE
from medswarm.models.swarm.trainer_names import (
    TRAINER_STAGES,
    TrainerName,
    describe_trainer,
    get_trainer_references,
)

# Above either limit, a swarm without gradient steps is much worse than logistic regression.
_MAX_SWARM_CLASSES, _MAX_SWARM_WEIGHTS = 5, 400
_MAX_BATCH_ROWS = 2048  # the estimators' default batch_size


@dataclass
class SwarmHead(MatrixHead):
    takes_class_weights = True

    method: str = setting("rmo", "Optimiser of the weights.")
    budget: int = setting(10_000, "Fitness evaluations.", ge=0)
    population: int | None = setting(None, "Candidates in a generation.", ge=1)
    penalty: float = setting(0.1, "Strength of the weight penalty.", ge=0)
    components: int | None = setting(None, "Principal components to keep.", ge=1)

    def create_estimator(self, **parameters: Any) -> Any:
        raise NotImplementedError

    def train(self, rows: TrainingRows) -> Fitted:
        options = {name: value for name, value in vars(self).items() if name != "search_rows"}
        estimator = self.create_estimator(**options, random_state=rows.seed, device=rows.device)
        estimator = self.fit_estimator(estimator, rows)
        curves = {"fitness": estimator.history_, "training_error": estimator.loss_curve_}
        curves = {name: curve.tolist() for name, curve in curves.items() if len(curve)}
        rows.record.setdefault("curves", {}).update(curves)
        return estimator.fitted_

    def fit_estimator(self, estimator: Any, rows: TrainingRows) -> Any:
        if rows.train_swarm and self.optimizer:
            return rows.train_swarm(estimator)
        return estimator.fit(rows.values, rows.labels)

    def count_weights(self, size: MatrixSize) -> int:
        raise NotImplementedError

    def estimate_operations(self, size: MatrixSize) -> float:
        population = (self.population or TYPICAL_POPULATION_SIZE) if self.optimizer else 1
        return population * min(size.row_count, _MAX_BATCH_ROWS) * self.count_weights(size)

    @property
    def optimizer(self) -> str | None:
        return self.method if self.budget else None

    def get_references(self) -> tuple[str, ...]:
        from medswarm.optimizers.registry import get_method_references  # imports torch

        return (*self.references, *get_method_references(self.optimizer))

    def get_unused_settings(self) -> dict[str, str]:
        return {} if self.budget else dict.fromkeys(("method", "population"), "head.budget is 0")


@dataclass
class Mlp(SwarmHead):
    hidden: list[int] = setting([5], "Units in each hidden layer.")
    trainer: TrainerName = setting("swarm", "Swarm, gradient method, or both in sequence.")
    loss: Literal["mse", "log_loss"] = setting("mse", "The training loss.")
    steps: int | None = setting(None, "Steps of each gradient method.", ge=1)
    learning_rate: float = setting(0.05, "Step size.", gt=0)

    def create_estimator(self, **parameters: Any) -> Any:
        from medswarm.models.swarm.rmo_classifier import RMOClassifier

        return RMOClassifier(**parameters)

    @property
    def optimizer(self) -> str | None:
        return super().optimizer if "swarm" in TRAINER_STAGES[self.trainer] else None

    @property
    def can_share_generations(self) -> bool:
        return self.optimizer is not None

    def get_unused_settings(self) -> dict[str, str]:
        stages, reason = TRAINER_STAGES[self.trainer], f"head.trainer is {self.trainer}"
        keys = [] if "swarm" in stages else ["method", "budget", "population"]
        keys += ["steps"] * (stages == ("swarm",)) + ["learning_rate"] * ("adam" not in stages)
        return super().get_unused_settings() | dict.fromkeys(keys, reason)

    def suggest_settings(self, size: MatrixSize) -> dict[str, Any]:
        overrides: dict[str, Any] = {}
        if size.class_count > _MAX_SWARM_CLASSES and self.trainer in ("swarm", "adam"):
            hidden_sizes = [max(width, min(2 * size.class_count, 64)) for width in self.hidden]
            overrides = {"loss": "log_loss", "hidden": hidden_sizes}
        if self.trainer == "swarm" and (overrides or self.count_weights(size) > _MAX_SWARM_WEIGHTS):
            overrides["trainer"] = "swarm-adam"
        return overrides

    def count_weights(self, size: MatrixSize) -> int:
        widths = self._get_layer_widths(size.feature_count, size.class_count)
        return sum(map(prod, get_layer_shapes(widths, recurrent=False)))

    def _get_layer_widths(self, feature_count: int, class_count: int) -> tuple[int, ...]:
        return (min(feature_count, self.components or feature_count), *self.hidden, class_count)

    def check_size(self, feature_count: int, class_count: int) -> None:
        from medswarm.models.swarm.gradient_trainers import validate_lm_architecture
        from medswarm.models.swarm.mlp import Architecture

        if "lm" in TRAINER_STAGES[self.trainer]:
            widths = self._get_layer_widths(feature_count, class_count)
            validate_lm_architecture(Architecture(widths, softmax=self.loss == "log_loss"))

    def describe(self) -> str:
        layers = ", ".join(map(str, self.hidden)) or "no"
        trainer = describe_trainer(self.trainer, self.optimizer)
        return f"a neural network with {layers} hidden units, {trainer}"

    def get_references(self) -> tuple[str, ...]:
        return (*super().get_references(), *get_trainer_references(self.trainer))


@dataclass
class Eelm(SwarmHead):
    references = ("eelm",)

    method: str = setting("iwca-apso", "Optimiser of the weights.")
    budget: int = setting(2000, "Fitness evaluations.", ge=0)
    penalty: float = setting(1e-3, "Strength of the weight penalty.", ge=0)
    units: int = setting(20, "Hidden units of each member.", ge=1)
    members: int = setting(5, "Members of the ensemble.", ge=1)

    def create_estimator(self, **parameters: Any) -> Any:
        from medswarm.models.swarm.eelm_classifier import EELMClassifier

        return EELMClassifier(**parameters)

    def count_weights(self, size: MatrixSize) -> int:
        feature_count = min(size.feature_count, self.components or size.feature_count)
        return self.members * self.units * (feature_count + self.units)  # includes the solve

    def describe(self) -> str:
        training = f"trained by {self.method.upper()}" if self.budget else "with random weights"
        return (
            f"an ensemble of extreme learning machines ({self.members} of {self.units} units "
            f"each), {training}"
        )
