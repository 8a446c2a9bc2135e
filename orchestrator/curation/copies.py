"""Near-copies in a collection. Features find the candidates, and pixels confirm them."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from orchestrator.curation.pixel_match import KEPT_SIDE, Match, match_pixels, small_grey
from search_spaces.related.counting import group_numbers
from search_spaces.related.groups import LARGEST_CHAIN, links_that_can_hold
from search_spaces.related.neighbours import nearest_neighbours
from storage.cache.images import Original, originals_of
from storage.collection.duplicates import DUPLICATE_COLUMNS
from storage.collection.loading import Collection
from storage.fs.paths import StoragePath
from storage.fs.tables import read_parquet, write_parquet
from storage.progress import ProgressCallback, ignore_progress
from storage.runtime import OWN_RANGE, UnusableImage, decode

NEIGHBOURS = 5
# Pairs are checked from the most alike down, until so many in a row are no copies.
MISSES_PER_IMAGE = 0.15
MISSES_RANGE = (30, 2000)
LARGEST_CHAIN_OF_COPIES = 0.5
# Parts from one mould all match. So a copy may differ by only this share of what a look-alike at this rank does.
SHARE_OF_USUAL_DIFFERENCE = 0.1
LOOK_ALIKE_RANK = 20
MOST_RANKED = 5000
NO_MATCH = Match(0.0, np.inf)


class PixelComparer:
    """Compares labelled or unlabelled images. One that cannot be read any more matches nothing.

    What it has found is kept in a workspace's cache, by the pairs' digests.
    """

    def __init__(self, root: StoragePath, cache: StoragePath) -> None:
        self._file = cache / "pixel-matches-2.parquet"
        self._matches: dict[str, Match] = {}
        with suppress(OSError):
            self._matches = {
                pair: Match(*match) for pair, *match in read_parquet(self._file).to_numpy().tolist()
            }
        self._root = root
        self._load = lru_cache(maxsize=4096)(self._read)

    def _read(self, original: Original) -> Image.Image:
        return small_grey(decode(original.read(self._root), at_least=KEPT_SIDE, pixel_range=OWN_RANGE))

    def compare(self, first: Original, second: Original) -> Match:
        pair = first.digest + second.digest
        if pair not in self._matches:
            with suppress(OSError, UnusableImage):
                self._matches[pair] = match_pixels(self._load(first), self._load(second))
        return self._matches.get(pair, NO_MATCH)

    def save(self) -> None:
        rows = [(pair, *match) for pair, match in self._matches.items()]
        write_parquet(self._file, pd.DataFrame(rows, columns=["pair", *Match._fields]))


def candidate_pairs(unit: np.ndarray) -> np.ndarray:
    """List pairs of rows that are neighbours, each once, from the likeliest copies down."""
    neighbours = nearest_neighbours(unit, NEIGHBOURS)
    own_rows = np.arange(len(unit)).repeat(neighbours.rows.shape[1])
    # A crop may be less like its original than two images of a plain class are. But it stands out from the others.
    is_found = np.isfinite(neighbours.similarities)
    usual = np.where(is_found, neighbours.similarities, 1).min(axis=1)
    merits = (neighbours.similarities - (usual[:, None] + usual[neighbours.rows]) / 2).ravel()
    order = np.argsort(-merits, kind="stable")[: is_found.sum()]
    pairs = np.sort(np.column_stack([own_rows, neighbours.rows.ravel()])[order], axis=1)
    return pd.DataFrame(pairs).drop_duplicates().to_numpy()


def find_copies(
    collection: Collection,
    unit: np.ndarray,
    cache: StoragePath,
    thorough: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> pd.DataFrame:
    """Make `duplicates.csv`. A search that is not thorough skips the pairs that could no longer cross a drawn split."""
    table = collection.table
    pairs = candidate_pairs(unit)
    most_misses = int(np.clip(MISSES_PER_IMAGE * len(table), *MISSES_RANGE))
    originals = originals_of(table)
    labels = table["label"].to_numpy()
    groups = group_numbers(table["group"]).tolist()
    joined = DisjointSet(groups)
    comparer = PixelComparer(collection.root, cache)
    similarities: dict[int, float] = {}
    misses = 0
    step = len(unit) // MOST_RANKED + 1
    ranked = np.ascontiguousarray(unit[::step])

    def stands_out(match: Match, row: int) -> bool:
        look_alike = step * np.argsort(-(ranked @ unit[row]))[min(LOOK_ALIKE_RANK, len(ranked) - 1)]
        usual = comparer.compare(originals[row], originals[look_alike])
        is_alike = usual.similarity >= 0.5 and len(ranked) > LOOK_ALIKE_RANK
        return not is_alike or 1 - match.similarity <= SHARE_OF_USUAL_DIFFERENCE * (1 - usual.similarity)

    for number, (row, other_row) in enumerate(pairs):
        if misses > most_misses:
            break
        if (
            not thorough
            and labels[row] == labels[other_row]
            and joined.connected(groups[row], groups[other_row])
        ):
            continue
        match = comparer.compare(originals[row], originals[other_row])
        misses += 1
        if match.is_copy and stands_out(match, row) and stands_out(match, other_row):
            similarities[number] = round(min(match.similarity, 1.0), 4)
            joined.merge(groups[row], groups[other_row])
            misses = 0
        progress(number + 1, min(len(pairs), number + 2 + most_misses - misses))
    comparer.save()
    confirmed = pairs[list(similarities)]
    near = _describe(table.iloc[confirmed[:, 0]], table.iloc[confirmed[:, 1]], list(similarities.values()))
    copies = pd.concat([_identical_pairs(collection.identical), near], ignore_index=True)
    return copies.sort_values("similarity", ascending=False, kind="stable", ignore_index=True)


def copies_that_can_stay_together(collection: Collection, copies: pd.DataFrame) -> pd.DataFrame:
    """Leave out the weakest pairs of any chain that would join most of the groups."""
    table = collection.table
    rows = pd.Index(table["image"]).get_indexer(copies[["image", "other"]].to_numpy().ravel()).reshape(-1, 2)
    is_used = (rows >= 0).all(axis=1)
    # A still scene recurs from stretch to stretch, as it will in later frames.
    has_order = any(grouping.is_order for grouping in collection.groupings)
    holds = np.ones(len(copies), bool)
    largest = LARGEST_CHAIN if has_order else LARGEST_CHAIN_OF_COPIES
    holds[is_used] = links_that_can_hold(table["group"], table["label"], rows[is_used], largest)
    return copies[holds]


def _identical_pairs(identical: pd.DataFrame) -> pd.DataFrame:
    """Pair each file with the first that has its bytes."""
    is_repeat = identical["digest"].duplicated()
    repeats = identical[is_repeat]
    firsts = identical[~is_repeat].set_index("digest").loc[repeats["digest"]]
    return _describe(firsts, repeats, [1.0] * len(repeats))


def _share_group(first: pd.DataFrame, second: pd.DataFrame) -> pd.Series:
    return (first["group"] == second["group"]) & (first["group"] != "")


def _describe(first: pd.DataFrame, second: pd.DataFrame, similarities: list[float]) -> pd.DataFrame:
    first = first.reset_index(drop=True)
    second = second.reset_index(drop=True)
    columns = [
        first["image"],
        second["image"],
        pd.Series(similarities, dtype=float),
        first["label"] == second["label"],
        _share_group(first, second),
    ]
    table = pd.DataFrame(dict(zip(DUPLICATE_COLUMNS, columns, strict=True)))
    if "split" in first:
        table["same_split"] = first["split"].str.lower() == second["split"].str.lower()
    return table
