"""Numbering and counting the groups of related images."""

import numpy as np
import pandas as pd


def group_numbers(names: pd.Series) -> np.ndarray:
    """Number the groups from 0. An image without a name is a group of its own."""
    numbers, distinct = pd.factorize(names.where(names != ""))
    is_alone = numbers < 0
    numbers[is_alone] = len(distinct) + np.arange(is_alone.sum())
    return numbers


def count_groups(names: pd.Series) -> int:
    """Count the groups, and the images that stand alone."""
    return int(group_numbers(names).max()) + 1


def effective_groups(names: pd.Series) -> float:
    """Say how many groups of equal size would spread the images as widely."""
    shares = np.bincount(group_numbers(names)) / len(names)
    return float(1 / (shares @ shares))
