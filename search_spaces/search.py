"""Search ranges, and the rule that prunes a poor candidate."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from search_spaces.config.keys import as_text, declared_keys
from search_spaces.config.settings import Settings
from search_spaces.config.study import Range, Search

WHOLE_NUMBER_KEYS = {key.name for key in declared_keys(Settings) if int in key.types}
CURVES_NEEDED_TO_PRUNE = 3
# The share of a range, at each end, that counts as its edge
EDGE = 0.15


def bounds(key: str, values: Range) -> tuple[Any, ...]:
    """Return a range's choices, or its two ends in the setting's own type."""
    if values.choices:
        return values.choices
    assert values.low is not None
    assert values.high is not None
    if key in WHOLE_NUMBER_KEYS:
        return round(values.low), round(values.high)
    return values.low, values.high


def extremes(search: Search) -> list[dict[str, Any]]:
    """List candidates that between them take every end and every choice, to be checked beforehand."""
    lowest = {key: bounds(key, values)[0] for key, values in search.space.items()}
    candidates = [lowest]
    for key, values in search.space.items():
        candidates += [lowest | {key: value} for value in bounds(key, values)[1:]]
    return candidates


def lies_in(values: Range, value: Any) -> bool:
    """Say whether a search could propose a value."""
    if values.choices:
        return as_text(value) in map(as_text, values.choices)
    return isinstance(value, int | float) and (values.low or 0) <= value <= (values.high or 0)


def position_in(values: Range, value: float) -> float:
    """Say how far along its range a value lies, from 0 to 1, on the scale that it is searched on."""
    low, high, at = (
        math.log(number) if values.log else number for number in (values.low or 0, values.high or 0, value)
    )
    return (at - low) / (high - low)


def value_at(key: str, values: Range, position: float) -> Any:
    """Undo `position_in`. Each choice has an equal stretch."""
    if values.choices:
        return values.choices[int(position * len(values.choices))]
    low, high = bounds(key, values)
    value = low * (high / low) ** position if values.log else low + position * (high - low)
    return round(value) if key in WHOLE_NUMBER_KEYS else value


def is_at_an_edge(value: Any, tried: Sequence[Any], values: Range) -> bool:
    """Say whether a better value might lie beyond the range."""
    if values.choices:
        return False
    position = position_in(values, value)
    return bool((position <= EDGE and value == min(tried)) or (position >= 1 - EDGE and value == max(tried)))


def should_prune(
    scores: Sequence[float], completed_curves: Sequence[Sequence[float]], max_epochs: int
) -> bool:
    """Say whether a candidate's best selection score so far is under the median of the completed ones.

    The first quarter of their usual length is safe, because low learning rates start slowly.
    """
    epoch = len(scores)
    if len(completed_curves) < CURVES_NEEDED_TO_PRUNE or epoch >= max_epochs:
        return False
    usual_length = statistics.median(len(curve) for curve in completed_curves)
    if epoch < max(2, usual_length / 4):
        return False
    best_by_this_epoch = [max(curve[:epoch]) for curve in completed_curves]
    return max(scores) < statistics.median(best_by_this_epoch)
