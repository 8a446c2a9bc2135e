"""Search ranges, and the rule that ends a poor candidate."""

import statistics
from collections.abc import Sequence
from typing import Any

from search_spaces.config.keys import declared
from search_spaces.config.settings import Settings
from search_spaces.config.study import Range, Search

WHOLE_NUMBER_KEYS = {key for key, _, types in declared(Settings) if int in types}
RIVALS_NEEDED = 3


def bounds(key: str, one: Range) -> tuple[Any, ...]:
    """Return a range's choices, or its two ends in the setting's own type."""
    if one.choices:
        return one.choices
    assert one.low is not None and one.high is not None
    return (round(one.low), round(one.high)) if key in WHOLE_NUMBER_KEYS else (one.low, one.high)


def extremes(search: Search) -> list[dict[str, Any]]:
    """List candidates that between them take every end and every choice, to be checked beforehand."""
    first = {key: bounds(key, one)[0] for key, one in search.space.items()}
    return [first] + [
        first | {key: value} for key, one in search.space.items() for value in bounds(key, one)[1:]
    ]


def should_prune(
    accuracies: Sequence[float], completed_curves: Sequence[Sequence[float]], max_epochs: int
) -> bool:
    """Say whether a candidate's best validation accuracy so far is under its finished rivals' median.

    The first quarter of the rivals' usual length is safe, because low rates start slowly.
    """
    epoch = len(accuracies)
    if len(completed_curves) < RIVALS_NEEDED or epoch >= max_epochs:
        return False
    if epoch < max(2, statistics.median(map(len, completed_curves)) / 4):
        return False
    return max(accuracies) < statistics.median(max(rival[:epoch]) for rival in completed_curves)
