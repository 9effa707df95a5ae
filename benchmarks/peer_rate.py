"""Evaluations per second of a peer library whose budget is a generation count."""

from collections.abc import Callable
from unittest.mock import patch

from harness import measure_min_seconds


def count_calls(fit: Callable[[], object], target_class: type, method_name: str) -> int:
    """Count the calls of method `method_name` of `target_class` in one `fit`."""
    method = getattr(target_class, method_name)
    with patch.object(target_class, method_name, autospec=True, side_effect=method) as spy:
        fit()
    return spy.call_count


def measure_peer_rate(fit: Callable[[], object], target_class: type, method_name: str) -> float:
    return count_calls(fit, target_class, method_name) / measure_min_seconds(fit)
