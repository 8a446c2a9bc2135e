"""Cutting an order into unbroken stretches, so that a model is tested as it would be on a later season."""

import numpy as np
import pandas as pd

from search_spaces.related.clumps import CLUMP_DISTANCE, scaled_to_classes
from search_spaces.related.groups import group_numbers
from search_spaces.related.looks import Looks

# With more, a held-out stretch lies too close to those that train, and its figure is too high.
STRETCHES = 5
MOST_GAPS_TRIED = 400


def cut_into_stretches(
    table: pd.DataFrame, classes: list[np.ndarray], names: pd.Series, positions: np.ndarray, looks: Looks
) -> pd.Series:
    """Name each image's stretch: of the whole collection if its classes share the order, or else of its class.

    A present group goes whole into the stretch in which it starts.
    """
    numbers = group_numbers(names)
    starts = pd.Series(positions).groupby(numbers).transform("min").to_numpy()
    order = np.lexsort((positions, numbers, starts))
    place = np.argsort(order)
    if _classes_are_interleaved(table, positions, order):
        passed_cuts = np.searchsorted(_weakest_gaps(order, looks), place, side="right")
        stretches = pd.Series(1 + passed_cuts).groupby(numbers).transform("min")
        can_be_tested = stretches.groupby(table["label"].to_numpy()).nunique() > 1
        if can_be_tested.mean() >= 0.5:
            return "stretch " + stretches.astype(str)
    vectors = scaled_to_classes(classes, looks)
    own = np.ones(len(order), int)
    for rows in classes:
        in_order = rows[np.argsort(place[rows])]
        own[in_order] += np.searchsorted(
            _gaps_between_scenes(vectors[in_order]), np.arange(len(rows)), side="right"
        )
    stretches = table["label"] + ", stretch " + pd.Series(own).astype(str)
    return stretches.groupby(numbers).transform("first")


def _classes_are_interleaved(table: pd.DataFrame, positions: np.ndarray, order: np.ndarray) -> bool:
    """It is not so where each class counts its images from 1, or has a range of numbers to itself."""
    labels, distinct = pd.factorize(table["label"])
    is_shared = pd.Series(labels).groupby(positions).transform("nunique") > 1
    return bool(is_shared.mean() < 0.5 and np.count_nonzero(np.diff(labels[order])) > 2 * len(distinct))


def _even_cuts(images: int) -> np.ndarray:
    return np.arange(1, STRETCHES) * images // STRETCHES


def _weakest_gaps(order: np.ndarray, looks: Looks) -> np.ndarray:
    """Move each even cut a little, to where the images on its two sides differ most."""
    reach = min(len(order) // STRETCHES // 3, MOST_GAPS_TRIED // 2)
    cuts = []
    for cut in _even_cuts(len(order)):
        steps = np.diff(looks.of(order[cut - reach - 1 : cut + reach + 1]), axis=0)
        cuts.append(cut - reach + np.linalg.norm(steps, axis=1).argmax())
    return np.array(cuts)


def _gaps_between_scenes(in_order: np.ndarray) -> np.ndarray:
    """Move each even cut of one class to the nearest place where the scene changes. There may be none."""
    gaps = 1 + np.flatnonzero(np.square(np.diff(in_order, axis=0)).sum(axis=1) / 2 > CLUMP_DISTANCE)
    if not len(gaps):
        return gaps
    return np.unique(gaps[np.abs(gaps - _even_cuts(len(in_order))[:, None]).argmin(axis=1)])
