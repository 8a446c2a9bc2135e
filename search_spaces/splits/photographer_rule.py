"""The photographer rule: whole groups are held out, so that no group is on two sides of a class's split."""

import numpy as np

from search_spaces.config.study import Split
from search_spaces.splits.parts import TEST, TRAIN, VAL, places_in_runs


def most_held_out_groups(groups: np.ndarray | int, max_share: float) -> np.ndarray:
    """Limit the held-out groups to `split.max_share`, and always leave one to train on."""
    return np.minimum(groups - 1, np.floor(groups * max_share + 1e-9)).astype(int)


def hold_out_groups(
    labels: np.ndarray, sizes: np.ndarray, tie_breaks: np.ndarray, images_wanted: dict[int, int], split: Split
) -> np.ndarray:
    """Give a side to each group of each class. `images_wanted` maps each held-out part to its number of images."""
    # Ideally, every held-out image comes from a group of its own.
    counts = np.minimum(
        sum(images_wanted.values()), most_held_out_groups(np.bincount(labels), split.max_share)
    )
    ranks = sizes if split.holdout == "smallest" else np.zeros_like(sizes)
    smallest_first = _sort_by(labels * (ranks.max() + 1) + ranks, then_by=tie_breaks)
    held_out = smallest_first[places_in_runs(labels[smallest_first]) < counts[labels[smallest_first]]]
    largest_first = held_out[np.lexsort((tie_breaks[held_out], -sizes[held_out], labels[held_out]))]

    sides = np.full(len(sizes), TRAIN, dtype=np.int8)
    sides[largest_first] = _turns(images_wanted, counts.max())[places_in_runs(labels[largest_first])]
    return sides


def _sort_by(keys: np.ndarray, then_by: np.ndarray) -> np.ndarray:
    """Do as `np.lexsort`, in half the time, where `then_by` has no ties."""
    order = np.argsort(then_by)
    return order[np.argsort(keys[order], kind="stable")]


def _turns(images_wanted: dict[int, int], groups: int) -> np.ndarray:
    """Say which part takes a class's first held-out group, its second, and so on: the one with the greater need."""
    groups_given = {part: 0 for part in (TEST, VAL) if images_wanted.get(part)}
    turns = []
    for _ in range(groups):
        turns.append(min(groups_given, key=lambda part: groups_given[part] / images_wanted[part]))
        groups_given[turns[-1]] += 1
    return np.array(turns, np.int8)


def round_robin_places(labels: np.ndarray, groups: np.ndarray, image_hashes: np.ndarray) -> np.ndarray:
    """Number each class's images from 0, so that every group gives one before any gives a second."""
    by_group = np.lexsort((image_hashes, groups, labels))
    place_in_group = places_in_runs(labels[by_group], groups[by_group])
    order = by_group[np.lexsort((place_in_group, labels[by_group]))]
    places = np.empty(len(order), int)
    places[order] = places_in_runs(labels[order])
    return places
