"""Base classes of the swarm-trained scikit-learn estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted, validate_data

from medswarm.models.fitted import Fitted
from medswarm.models.swarm import validation
from medswarm.models.swarm.input_map import fit_input_transform
from medswarm.models.swarm.shared_generations import run_training, run_trainings
from medswarm.models.swarm.swarm_training import Objective, RowBatch, SwarmTraining
from medswarm.optimizers import Optimizer, create, get_network_options
from medswarm.seeds import derive_seed


@dataclass(eq=False, repr=False, kw_only=True)
class _SharedParameters:
    """The keyword-only parameters whose defaults are the same in every swarm estimator."""

    population: int | None = None
    components: int | None = None
    balanced: bool = False
    batch_size: int = 2048
    device: str = "cpu"


class SwarmEstimator(_SharedParameters, BaseEstimator, ABC):
    """A model whose weights are trained in blocks of fitness evaluations.

    Both `fit` and `SwarmModule` call `start_training`, run every block, and call `finish_training`.
    """

    method: str
    budget: int
    random_state: int | None

    max_weight: float  # weights are initialised within ±1 and bounded by ±max_weight

    @property
    def swarm_budget(self) -> int:
        return self.budget

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        training = self.start_training(X, y)
        run_training(training)
        return self.finish_training(training)

    def fit_many(self, datasets: Iterable[tuple[ArrayLike, ArrayLike]]) -> list[Self]:
        """Return a fitted clone for each dataset, equal to the one that `fit` gives.

        Small networks share each generation's tensor operations, which is about twice as fast.

        Args:
            datasets: Pairs of (X, y), such as the training rows of each fold.

        Example:
            >>> X, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
            >>> models = medswarm.RMOClassifier().fit_many([(X[:30], y[:30]), (X[10:], y[10:])])
        """
        pairs = [(model := clone(self), model.start_training(X, y)) for X, y in datasets]
        run_trainings([training for _, training in pairs])
        return [model.finish_training(training) for model, training in pairs]

    def start_training(self, X: ArrayLike, y: ArrayLike) -> SwarmTraining:
        validation.check_minimums(self, budget=0, penalty=0, components=1, batch_size=1)
        features, labels = self._check_training_data(X, y)
        seed = validation.draw_seed(self.random_state)
        self.input_transform_ = fit_input_transform(
            features, self._count_components(features), seed
        )
        inputs = self.input_transform_.predict_proba(features, np.float32)
        targets, row_weights = self._encode_targets(inputs, labels)
        arrays = inputs, targets.astype(np.float32), row_weights.astype(np.float32)
        rows = RowBatch(*(torch.from_numpy(array).to(self.device) for array in arrays))
        member_count, dimension = self._initialize_model(rows, seed)
        seeds = [derive_seed(seed, "member", member) for member in range(member_count)]
        optimizers = [self._build_optimizer(dimension, s) for s in seeds if self.swarm_budget]
        initial_weights = torch.cat([self._sample_weights(1, dimension, s) for s in seeds])
        return SwarmTraining(
            rows, self._build_objective, optimizers, initial_weights, self.batch_size, seed
        )

    def finish_training(self, training: SwarmTraining) -> Self:
        history = training.state_dict()["history"]
        self.history_ = history.mean(1).cpu().numpy() if len(history) else np.empty(0)
        self.loss_curve_ = np.empty(0)
        self.fitted_ = replace(self.input_transform_, next_model=self._finalize_model(training))
        return self

    def _count_components(self, features: np.ndarray) -> int | None:
        return self.components

    def _sample_weights(self, vector_count: int, dimension: int, seed: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        weights = torch.empty(vector_count, dimension).uniform_(-1, 1, generator=generator)
        return weights.to(self.device)

    def _build_optimizer(self, dimension: int, seed: int) -> Optimizer:
        bound = torch.full((dimension,), self.max_weight, device=self.device)
        options = {"budget": self.budget, "population": self.population, "seed": seed}
        options |= get_network_options(self.method)
        population = create(self.method, -bound, bound, **options).population
        initial_weights = self._sample_weights(population, dimension, seed)
        return create(self.method, -bound, bound, start=initial_weights, **options)

    @abstractmethod
    def _check_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and the `y` that `_encode_targets` receives."""

    @abstractmethod
    def _encode_targets(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `targets` and `weights` of a `RowBatch`."""

    @abstractmethod
    def _initialize_model(self, rows: RowBatch, seed: int) -> tuple[int, int]:
        """Set the non-trainable attributes; return the member count and weights per member."""

    @abstractmethod
    def _build_objective(self, rows: RowBatch) -> Objective: ...

    @abstractmethod
    def _finalize_model(self, training: SwarmTraining) -> Fitted:
        """Set `weights_` and the other fitted attributes, and return the fitted model."""


class SwarmClassifier(ClassifierMixin, SwarmEstimator):
    """A swarm-trained model with one-hot targets."""

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "fitted_")
        features = validate_data(self, X, dtype=validation.FLOAT_DTYPES, reset=False)
        return self.fitted_.predict_proba(features)

    def predict(self, X: ArrayLike) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _check_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        features, self.classes_, labels = validation.check_training_data(self, X, y)
        return features, labels

    def _encode_targets(self, inputs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_weights = compute_sample_weight("balanced" if self.balanced else None, y)
        return np.eye(len(self.classes_), dtype=np.float32)[y], row_weights
