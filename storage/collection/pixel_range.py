"""One range of values for all of a collection's images that have more than 8 bits."""

import math

import pandas as pd

from storage.images import usual_white

STEPS = 8


def shared_range(inspections: pd.DataFrame) -> tuple[float, ...]:
    """Return the values that are to be black and white, or nothing if the file format's own range serves.

    They are rounded outward, so that a few more images seldom change them, and with them every trial.
    """
    deep = inspections[inspections["brightest"].notna()]
    low, high = float(deep["darkest"].min()), float(deep["brightest"].max())
    if deep.empty or low == high:
        return ()
    whites = {usual_white(*pair) for pair in zip(deep["brightest"], deep["has_16_bits"], strict=True)}
    if low >= 0 and len(whites) == 1 and min(whites) / 2 <= high - low <= min(whites):
        return ()
    step = 2.0 ** math.floor(math.log2((high - low) / STEPS))
    return step * math.floor(low / step), step * math.ceil(high / step)
