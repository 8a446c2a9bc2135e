"""Nearest neighbours by cosine: exact among few images, and approximate among many."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from search_spaces.related.embeddings import SIMILARITIES_PER_BLOCK, unit_rows

# Up to here, comparing every pair takes a few seconds.
MOST_FOR_EXACT_SEARCH = 20_000
CELLS_SEARCHED = 6
IMAGES_TO_PLACE_A_CELL = 40


class Neighbours(NamedTuple):
    """A row for each image, from its nearest neighbour down. Where there is none, the similarity is −∞."""

    rows: np.ndarray
    similarities: np.ndarray


def nearest_neighbours(
    unit: np.ndarray, count: int, most_for_exact_search: int = MOST_FOR_EXACT_SEARCH
) -> Neighbours:
    """Find each row's nearest rows, other than itself."""
    with_itself = min(count + 1, len(unit))
    search = _search_all_pairs if len(unit) <= most_for_exact_search else _search_nearby_cells
    rows, similarities = search(unit, with_itself)
    is_no_neighbour = (rows == np.arange(len(unit))[:, None]) | (rows < 0)
    similarities = np.where(is_no_neighbour, -np.inf, similarities)
    order = np.argsort(-similarities, axis=1, kind="stable")[:, :count]
    return Neighbours(
        np.take_along_axis(rows, order, axis=1), np.take_along_axis(similarities, order, axis=1)
    )


def _most_similar(queries: np.ndarray, others: np.ndarray, count: int) -> Neighbours:
    """Find the `count` rows of `others` that are nearest to each query, in no order."""
    rows = []
    similarities = []
    for block in np.array_split(queries, math.ceil(len(queries) * len(others) / SIMILARITIES_PER_BLOCK)):
        cosines = block @ others.T
        rows.append(np.argpartition(cosines, -count, axis=1)[:, -count:].copy())
        similarities.append(np.take_along_axis(cosines, rows[-1], axis=1))
    return Neighbours(np.concatenate(rows), np.concatenate(similarities))


def _search_all_pairs(unit: np.ndarray, count: int) -> Neighbours:
    return _most_similar(unit, unit, count)


def _search_nearby_cells(unit: np.ndarray, count: int) -> Neighbours:
    """Cut the space into cells, and search only each image's nearest few. Copies lie close enough for that.

    Faiss does the same, but on macOS it cannot share a process with torch.
    """
    from sklearn.cluster import KMeans

    cells = round(2 * math.sqrt(len(unit)))
    sample = unit[:: max(1, len(unit) // (IMAGES_TO_PLACE_A_CELL * cells))]
    centres = KMeans(cells, init="random", n_init=1, max_iter=5, random_state=0).fit(sample).cluster_centers_
    searched = _most_similar(unit, unit_rows(centres), CELLS_SEARCHED)
    own_cells = searched.rows[np.arange(len(unit)), searched.similarities.argmax(axis=1)]
    places_by_cell = pd.Series(searched.rows.ravel()).groupby(searched.rows.ravel()).indices
    # Each image has `count` places for each cell that it searches.
    rows = np.full((searched.rows.size, count), -1)
    similarities = np.full((searched.rows.size, count), -np.inf, np.float32)
    for cell, members in pd.Series(own_cells).groupby(own_cells).indices.items():
        places = places_by_cell[cell]
        found = _most_similar(unit[places // CELLS_SEARCHED], unit[members], min(count, len(members)))
        rows[places, : len(members)] = members[found.rows]
        similarities[places, : len(members)] = found.similarities
    return Neighbours(rows.reshape(len(unit), -1), similarities.reshape(len(unit), -1))
