"""Search ranges, and the median rule that prunes a poor candidate. `halving` has the usual rule."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from search_spaces.config.keys import as_text, declared_keys
from search_spaces.config.settings import Settings
from search_spaces.config.study import PointSearch, Range

WHOLE_NUMBER_KEYS = {key.name for key in declared_keys(Settings) if int in key.types}
CURVES_NEEDED_TO_PRUNE = 3
# The share of a range, at each end, that counts as its edge
EDGE = 0.15


def takes_whole_numbers(key: str, values: Range) -> bool:
    """Go by the setting's type. A user's argument has none, so there its bounds tell."""
    return key in WHOLE_NUMBER_KEYS or (".args." in key and type(values.low) is type(values.high) is int)


def bounds(key: str, values: Range) -> tuple[Any, ...]:
    """Return a range's choices, or its two ends in the setting's own type."""
    if values.choices:
        return values.choices
    ends = (values.low or 0, values.high or 0)
    return tuple(map(round, ends)) if takes_whole_numbers(key, values) else tuple(map(float, ends))


def with_float_bounds(search: PointSearch) -> PointSearch:
    """Write every range's ends as floats."""

    def floats(space: dict[str, Range]) -> dict[str, Range]:
        ends = {
            key: {end: float(at) for end in ("low", "high") if (at := getattr(values, end)) is not None}
            for key, values in space.items()
        }
        return {key: replace(values, **ends[key]) for key, values in space.items()}  # type: ignore[arg-type]

    by_variant = {name: floats(space) for name, space in search.by_variant.items()}
    return replace(search, space=floats(search.space), by_variant=by_variant)


def extremes(search: PointSearch) -> list[dict[str, Any]]:
    """List candidates that between them take every end and every choice, to be checked beforehand."""
    candidates = []
    for space in search.spaces().values():
        lowest = {key: bounds(key, values)[0] for key, values in space.items()}
        candidates.append(lowest)
        for key, values in space.items():
            candidates += [lowest | {key: value} for value in bounds(key, values)[1:]]
    return candidates


def lies_in(key: str, values: Range, value: Any) -> bool:
    """Say whether a search could propose a value."""
    if values.choices:
        return _as_plain(value) in map(_as_plain, values.choices)
    kinds = int if takes_whole_numbers(key, values) else int | float
    return isinstance(value, kinds) and (values.low or 0) <= value <= (values.high or 0)


def _as_plain(value: Any) -> Any:
    return json.loads(json.dumps(value))


def position_in(values: Range, value: Any) -> float:
    """Say how far along its range a value lies, from 0 to 1, on the scale that it is searched on."""
    if values.choices:
        return ([*map(_as_plain, values.choices)].index(_as_plain(value)) + 0.5) / len(values.choices)
    low, high, at = (
        math.log(number) if values.log else number for number in (values.low or 0, values.high or 0, value)
    )
    return min(1.0, max(0.0, float((at - low) / (high - low))))


def value_at(key: str, values: Range, position: float) -> Any:
    """Undo `position_in`, to four digits, so that the value can be typed into a study file."""
    if values.choices:
        return values.choices[int(position * len(values.choices))]
    low, high = bounds(key, values)
    value = low * (high / low) ** position if values.log else low + position * (high - low)
    return round(value) if takes_whole_numbers(key, values) else min(max(float(f"{value:.4g}"), low), high)


def describe_space(search: PointSearch) -> str:
    """Say which values each key may take."""
    ranges = [(key, values) for key, values in search.space.items()]
    ranges += [
        (f"{key} of {name}", values) for name, own in search.by_variant.items() for key, values in own.items()
    ]
    return "; ".join(
        f"{key} among {as_text(values.choices)}"
        if values.choices
        else f"{key} from {values.low:g} to {values.high:g}{' on a log scale' * values.log}"
        for key, values in ranges
    )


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
