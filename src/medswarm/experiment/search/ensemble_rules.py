"""How many trials a tuned model may average, by which method, and within which limits."""

import math
from collections.abc import Mapping, Sequence

from medswarm.experiment.config.run_config import Config
from medswarm.experiment.search.architectures import Architecture
from medswarm.models.fit_record import EnsembleMethod
from medswarm.models.heads import create_head

_MAX_AUTO_SIZE = 5
_TRIALS_PER_MEMBER = 3  # of an automatic size, so that its cost is proportional to the search's
# The leading trials are validated on further inner folds until they have this many cases.
_MIN_VALIDATION_CASE_COUNT = 200
# Networks that differ only in these settings have the same layers and initial weights.
_TRAINING_SETTINGS = ("train.", "augment.", "model.dropout")
_PREDICTION_SETTINGS = ("train.members", "train.flips")


def may_average_trials(config: Config) -> bool:
    """Return whether a search of `config` averages trials, given enough of them.

    By default, the optimisers as published do not. Neither do linear models, whose coefficients
    the report lists, nor heads that are blends already.
    """
    if (size := config.search.ensemble_size) != "auto":
        return size > 1
    head = create_head(config.head, config.task)
    is_excluded = head.is_linear or head.pools_cases or head.provides_out_of_fold_outputs
    return config.search.guide == "gp" and not is_excluded


def get_ensemble_size(config: Config) -> int:
    """Return the maximum number of trials that the tuned model averages."""
    search = config.search
    if search.ensemble_size != "auto":
        return min(search.ensemble_size, search.trials)
    size = min(_MAX_AUTO_SIZE, search.trials // _TRIALS_PER_MEMBER)
    return max(size, 1) if may_average_trials(config) else 1


def count_leading_trials(config: Config) -> int:
    """Return the number of candidates for the average. More would overfit the validation cases."""
    return min(get_ensemble_size(config) + 1, config.search.trials)


def count_further_folds(config: Config, case_counts: Sequence[int]) -> int:
    """Return how many inner folds after the first validate the leading trials of a network.

    `case_counts` has the validation cases of each inner fold. The further trainings number at
    most `search.trials`.
    """
    missing_count = _MIN_VALIDATION_CASE_COUNT - case_counts[0]
    required_count = max(0, math.ceil(missing_count / case_counts[0]))
    affordable_count = config.search.trials // count_leading_trials(config)
    return min(required_count, affordable_count, len(case_counts) - 1)


def _list_varied_settings(configs: Sequence[Config]) -> set[str]:
    return {name for config in configs[1:] for name in configs[0].find_differences(config)}


def select_output_method(configs: Sequence[Config]) -> EnsembleMethod:
    """Return `heads` if all `configs` fit a head to the same features, and else `models`."""
    heads = [create_head(config.head) for config in configs]
    reads_matrix = not any(head.is_backbone or head.pools_cases for head in heads)
    varies_head = all(name.startswith("head.") for name in _list_varied_settings(configs))
    return "heads" if reads_matrix and varies_head else "models"


def have_same_start(configs: Sequence[Config]) -> bool:
    """Return whether `configs` fine-tune the same pretrained network, so that weights average."""
    if not (configs[0].model.pretrained and create_head(configs[0].head).is_backbone):
        return False
    return all(
        name.startswith(_TRAINING_SETTINGS) and name not in _PREDICTION_SETTINGS
        for name in _list_varied_settings(configs)
    )


def has_cost_terms(config: Config) -> bool:
    """Return whether the search limits or penalises latency or size."""
    search = config.search
    terms = search.max_latency, search.max_parameters, search.latency_weight
    return any((*terms, search.parameter_weight))


def can_average_outputs(
    configs: Sequence[Config], architectures: Mapping[str, Architecture]
) -> bool:
    """A model reads new images with one channel count, so its members must agree on that."""
    has_equal_channels = all(c.data.channels == configs[0].data.channels for c in configs)
    return has_equal_channels and meets_limits(configs, architectures)


def meets_limits(configs: Sequence[Config], architectures: Mapping[str, Architecture]) -> bool:
    """Return whether an average of the outputs of `configs` is within the search's limits."""
    if not architectures or select_output_method(configs) == "heads":
        return True
    search, latency, parameters = configs[0].search, 0.0, 0.0
    for config in configs:
        costs, is_network = (
            architectures[config.model.backbone],
            create_head(config.head).is_backbone,
        )
        network_count = config.train.members if is_network else 1
        latency += costs["latency"] * network_count * (1 + (is_network and config.train.flips))
        parameters += costs["parameters"] * network_count
    max_latency, max_parameters = search.max_latency, search.max_parameters
    return latency <= (max_latency or math.inf) and parameters <= (max_parameters or math.inf)
