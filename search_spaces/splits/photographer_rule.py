"""The photographer rule: whole groups are held out, so that no group is on two sides of a class's split."""

import math

import numpy as np

from search_spaces.config.study import Split
from search_spaces.splits.parts import TEST, TRAIN, VAL


def most_held_out_groups(groups: int, max_share: float) -> int:
    """Limit the held-out groups to `split.max_share`, and always leave one to train on."""
    return min(groups - 1, math.floor(groups * max_share + 1e-9))


def hold_out_groups(
    group_sizes: np.ndarray, tie_breaks: np.ndarray, images_wanted: dict[int, int], split: Split
) -> np.ndarray:
    """Give each group of one class its side. `images_wanted` maps each held-out part to its number of images."""
    smallest_first = np.lexsort((tie_breaks, group_sizes))
    order = smallest_first if split.holdout == "smallest" else np.argsort(tie_breaks)
    # Ideally, every held-out image comes from a group of its own.
    count = min(sum(images_wanted.values()), most_held_out_groups(len(group_sizes), split.max_share))
    held_out = order[:count]
    largest_first = held_out[np.lexsort((tie_breaks[held_out], -group_sizes[held_out]))]

    sides = np.full(len(group_sizes), TRAIN, dtype=np.int8)
    groups_given = {part: 0 for part in (TEST, VAL) if images_wanted.get(part)}
    for group in largest_first:
        neediest = min(groups_given, key=lambda part: groups_given[part] / images_wanted[part])
        sides[group] = neediest
        groups_given[neediest] += 1
    return sides


def round_robin_order(groups: np.ndarray, image_hashes: np.ndarray) -> np.ndarray:
    """Order a part's images so that every group gives one before any gives a second."""
    by_group = np.lexsort((image_hashes, groups))
    group_starts = np.searchsorted(groups[by_group], groups[by_group])
    position_in_group = np.arange(len(by_group)) - group_starts
    return by_group[np.argsort(position_in_group, kind="stable")]
