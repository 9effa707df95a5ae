"""Forward selection of an average of trials (Caruana et al. 2004), without replacement."""

from collections.abc import Callable, Sequence

Weights = dict[int, float]  # by trial number, in the order of selection; they sum to 1

# Relative excess over the lowest loss at which a larger average is still preferred. The loss of a
# small one is the more optimistic, since its members were selected on the same cases.
_LOSS_TOLERANCE = 0.02


def select_average(
    candidates: Sequence[int],
    compute_loss: Callable[[Weights], float],
    max_size: int,
    is_allowed: Callable[[list[int]], bool],
) -> Weights:
    """Return an equally weighted average of up to `max_size` of `candidates`.

    It starts with the first, and each step adds the candidate that gives the lowest loss among
    those that `is_allowed` accepts. The result is the last step whose loss is near the minimum.
    """
    averages = [{candidates[0]: 1.0}]
    while len(averages) < max_size:
        options = [[*averages[-1], number] for number in candidates if number not in averages[-1]]
        allowed = [dict.fromkeys(option, 1 / len(option)) for option in filter(is_allowed, options)]
        if not allowed:
            break
        averages.append(min(allowed, key=compute_loss))
    losses = [compute_loss(weights) for weights in averages]
    max_loss = min(losses) + _LOSS_TOLERANCE * abs(min(losses))
    return averages[max(index for index, loss in enumerate(losses) if loss <= max_loss)]
