"""The EELM of the mammogram paper as a scikit-learn classifier."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import pdist

from medswarm.models.fitted import ElmEnsemble, Fitted
from medswarm.models.probabilities import fit_slope
from medswarm.models.swarm.eelm import RidgeObjective, solve_output_weights
from medswarm.models.swarm.swarm_classifier import SwarmClassifier, SwarmEstimator
from medswarm.models.swarm.swarm_training import (
    Objective,
    RowBatch,
    SwarmTraining,
    evaluate_in_chunks,
)
from medswarm.models.swarm.validation import check_minimums

_WIDTH_SAMPLE_SIZE = 500  # rows whose median pairwise distance is the kernel width
_MAX_CALIBRATION_SLOPE = 3.0
_MAX_UNPROJECTED_FEATURES = 256


@dataclass(eq=False, repr=False)
class EelmEstimator(SwarmEstimator):
    """The parameters and hidden layer of `EELMClassifier`. A subclass fits the output layer."""

    max_weight = 1.0
    objective_type = RidgeObjective

    units: int = 20
    members: int = 5
    method: str = "iwca-apso"
    budget: int = 2000
    random_state: int | None = 0
    _: KW_ONLY
    penalty: float = 1e-3

    def _count_components(self, features: np.ndarray) -> int | None:
        """Project a wide matrix onto the span of its rows, which keeps their inner products.

        A hidden weight's component outside that span does not affect the fitness.
        """
        row_count, feature_count = features.shape
        is_wide = feature_count > max(row_count, _MAX_UNPROJECTED_FEATURES)
        return self.components or (row_count if is_wide else None)

    def _initialize_model(self, rows: RowBatch, seed: int) -> tuple[int, int]:
        check_minimums(self, units=1, members=1)
        inputs = rows.inputs.cpu().numpy()
        row_count, feature_count = inputs.shape
        rng = np.random.default_rng(seed)
        self.centres_ = inputs[np.resize(rng.permutation(row_count), (self.members, self.units))]
        distances = pdist(inputs[rng.permutation(row_count)[:_WIDTH_SAMPLE_SIZE]])
        self.width_ = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        return self.members, self.units * feature_count

    def _build_objective(self, rows: RowBatch) -> Objective:
        centres = torch.from_numpy(self.centres_).to(rows.inputs.device, non_blocking=True)
        objective = self.objective_type(centres, self.width_, rows, self.penalty)
        return partial(evaluate_in_chunks, objective, candidate_numel=objective.gate.numel())


class EELMClassifier(SwarmClassifier, EelmEstimator):
    """An averaged ensemble of extreme learning machines with optimiser-trained hidden weights.

    Args:
        units: Hidden units per member.
        members: Ensemble size. Each member has separate centres and a separate optimiser.
        method: Optimiser name, such as "wca", "wca-pso" or "wca-apso".
        budget: Fitness evaluations per member; 0 leaves the hidden weights random.
        random_state: Random seed; None gives a different result on each `fit`.
        population: Population size; None uses the optimiser's default.
        penalty: L2 penalty on the output weights.
        components: Principal components of the standardised inputs. None disables PCA, but a matrix
            with more than 256 columns and fewer rows is projected onto the span of its rows.
        balanced: Weight samples inversely to their class frequency.
        batch_size: Rows sampled per generation, if the data has more rows than this.
        device: Torch device for training. Prediction runs on the CPU.

    Attributes:
        weights_: Hidden weights, [members, units · inputs].
        output_weights_: [members, units + 1, classes], scaled so that softmax gives probabilities.
        history_: Mean over members of the best fitness after each generation.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> EELMClassifier(units=10, budget=200).fit(X, y).predict_proba(X).shape
        (150, 3)
    """

    def _finalize_model(self, training: SwarmTraining) -> Fitted:
        weights = training.best_weights
        centres = torch.from_numpy(self.centres_).to(weights.device)
        output = solve_output_weights(weights, centres, self.width_, training.rows, self.penalty)
        self.weights_, outputs = weights.cpu().numpy(), output.cpu().numpy()
        build_model = partial(ElmEnsemble.from_members, self.weights_, self.centres_, self.width_)
        inputs, targets, row_weights = (tensor.cpu().numpy() for tensor in training.get_batch(0))
        base_model = build_model(outputs)
        activations = base_model.compute_activations(inputs, np)
        logits = activations @ base_model.output.weights + base_model.output.biases
        slope = fit_slope(logits, targets.argmax(1), row_weights, _MAX_CALIBRATION_SLOPE)
        self.output_weights_ = slope * outputs
        return build_model(self.output_weights_)
