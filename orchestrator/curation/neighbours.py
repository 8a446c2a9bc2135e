"""Each image's nearest others, by the cosine of their features."""

import math
from typing import NamedTuple

import numpy as np

# Up to here, comparing every pair takes a few seconds.
MOST_FOR_EXACT_SEARCH = 20_000
CELLS_SEARCHED = 6
SIMILARITIES_PER_BLOCK = 1 << 24


class Neighbours(NamedTuple):
    """A row for each image, from its nearest neighbour down. Where there is none, the similarity is −∞."""

    rows: np.ndarray
    similarities: np.ndarray


def unit_rows(features: np.ndarray, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """Centre features, and scale each row to length 1."""
    centred = features - np.float32(centre)
    centred /= np.sqrt(np.einsum("ij,ij->i", centred, centred)).clip(min=1e-12)[:, None]
    return centred


def nearest_neighbours(unit: np.ndarray, count: int) -> Neighbours:
    """Find each row's nearest rows, other than itself."""
    with_itself = min(count + 1, len(unit))
    search = _search_all_pairs if len(unit) <= MOST_FOR_EXACT_SEARCH else _search_nearby_cells
    rows, similarities = search(unit, with_itself)
    is_no_neighbour = (rows == np.arange(len(unit))[:, None]) | (rows < 0)
    similarities = np.where(is_no_neighbour, -np.inf, similarities)
    order = np.argsort(-similarities, axis=1, kind="stable")[:, :count]
    return Neighbours(
        np.take_along_axis(rows, order, axis=1), np.take_along_axis(similarities, order, axis=1)
    )


def _search_all_pairs(unit: np.ndarray, count: int) -> Neighbours:
    rows = []
    similarities = []
    for block in np.array_split(unit, math.ceil(len(unit) ** 2 / SIMILARITIES_PER_BLOCK)):
        cosines = block @ unit.T
        rows.append(np.argpartition(cosines, -count, axis=1)[:, -count:].copy())
        similarities.append(np.take_along_axis(cosines, rows[-1], axis=1))
    return Neighbours(np.concatenate(rows), np.concatenate(similarities))


def _search_nearby_cells(unit: np.ndarray, count: int) -> Neighbours:
    """Let Faiss cut the space into cells, and search only the nearest few. Copies lie close enough for that."""
    import faiss

    width = unit.shape[1]
    cells = round(2 * math.sqrt(len(unit)))
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, cells, faiss.METRIC_INNER_PRODUCT)
    index.cp.niter = 5
    index.cp.max_points_per_centroid = 40
    index.train(unit)
    index.add(unit)
    index.nprobe = CELLS_SEARCHED
    similarities, rows = index.search(unit, count)
    return Neighbours(rows, similarities)
