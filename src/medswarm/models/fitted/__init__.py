"""Fitted models as NumPy arrays, so that stored models do not depend on library versions."""

from medswarm.models.fitted.base import Fitted
from medswarm.models.fitted.binary_relevance import BinaryRelevance
from medswarm.models.fitted.kernel_models import (
    GaussianProcess,
    KernelMachine,
    KNearestNeighbours,
    NeighborMean,
)
from medswarm.models.fitted.layers import ElmEnsemble, Linear, Perceptron, Projection
from medswarm.models.fitted.mixtures import GeometricMixture, Mixture, PriorCorrected
from medswarm.models.fitted.oblivious_trees import ObliviousTrees
from medswarm.models.fitted.outcome_models import LinearPredictor, PerceptronPredictor, Rescaled
from medswarm.models.fitted.splines import AdditiveSplines, PiecewiseLinear
from medswarm.models.fitted.trees import Trees

__all__ = [
    "AdditiveSplines",
    "BinaryRelevance",
    "ElmEnsemble",
    "Fitted",
    "GaussianProcess",
    "GeometricMixture",
    "KNearestNeighbours",
    "KernelMachine",
    "Linear",
    "LinearPredictor",
    "Mixture",
    "NeighborMean",
    "ObliviousTrees",
    "Perceptron",
    "PerceptronPredictor",
    "PiecewiseLinear",
    "PriorCorrected",
    "Projection",
    "Rescaled",
    "Trees",
]
