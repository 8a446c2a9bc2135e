"""A split collection, indexed by class and part, so that many datasets can be drawn from it quickly."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from search_spaces.config.study import Split
from search_spaces.hashing import reseed
from search_spaces.splits.folds import NO_FOLD
from search_spaces.splits.parts import (
    PARTS,
    TEST,
    TRAIN,
    VAL,
    hash_repeated_texts,
    image_hashes,
    rows_by_class,
)
from search_spaces.splits.split import parts_in_fold


class Selection(NamedTuple):
    """Some images of one class: a whole held-out part, or the first `size` training images at a seed."""

    label: str
    part: int
    size: int = 0
    seed: int = 0


def _as_fixed_width(digests: pd.Series) -> np.ndarray:
    """Do as `np.array(digests, "S32")`, without making millions of Python strings on the way."""
    texts = pa.chunked_array(pa.array(digests, pa.large_string()))
    padded = pc.ascii_rpad(texts, 32, "\0").cast(pa.binary(32)).combine_chunks()
    return np.frombuffer(padded.buffers()[1], "S32", count=len(digests))


class SplitIndex:
    """Indexes a table that has the columns `image`, `label`, `group`, `split` and `digest`, and perhaps `fold`."""

    def __init__(self, table: pd.DataFrame, split: Split) -> None:
        self.table = table
        self.split = split
        parts = table["split"].cat.codes.to_numpy()
        self._rows = {
            label: {part: rows[parts[rows] == part] for part in (TRAIN, VAL, TEST)}
            for label, rows in rows_by_class(table)
        }
        self._image_hashes = image_hashes(table)
        self._digests = _as_fixed_width(table["digest"])
        self._shuffled_training_rows: dict[tuple[str, int], np.ndarray] = {}
        self._selection_hashes: dict[Selection, bytes] = {}
        self.is_tested = table["fold"].to_numpy() != NO_FOLD if split.folds else parts == TEST
        self.classes = self._describe_classes()
        self.id = self._hash_table(parts)

    def _describe_classes(self) -> pd.DataFrame:
        """Count each class's images by part, mark the thin classes, and rank all by their training images."""
        sizes = {label: [len(rows) for rows in parts.values()] for label, parts in self._rows.items()}
        classes = pd.DataFrame.from_dict(sizes, orient="index", columns=["train", "val", "test"])
        least_test = self.split.test
        least_val = self.split.val
        if self.split.folds:
            classes["test"] = (
                self.table["label"][self.is_tested].value_counts().reindex(classes.index, fill_value=0)
            )
            least_test = 1
            least_val = 0
        elif self.split.source == "given":
            least_test = 1
            least_val = min(1, least_val)
        classes["thin"] = (
            (classes["test"] < least_test) | (classes["val"] < least_val) | (classes["train"] == 0)
        )
        classes["images"] = self.table["label"].value_counts()
        return classes.rename_axis("label").sort_values(["train", "label"], ascending=[False, True])

    def _hash_table(self, parts: np.ndarray) -> str:
        label_hashes = hash_repeated_texts(self.table["label"])
        group_hashes = hash_repeated_texts(self.table["group"])
        total = hashlib.sha256()
        for column in (self._image_hashes, self._digests, parts, label_hashes, group_hashes):
            total.update(column.tobytes())
        if self.split.folds:
            total.update(self.table["fold"].to_numpy(np.int8).tobytes())
        return total.hexdigest()[:16]

    @property
    def folds(self) -> list[int]:
        """The folds that test any image. With few groups there are fewer than `split.folds`."""
        return sorted(self.table["fold"][self.is_tested].unique().tolist()) if self.split.folds else []

    def in_fold(self, fold: int | None, with_validation: bool) -> "SplitIndex":
        """Index the same rows as one fold's model sees them, or, without a fold, as the final model does."""
        parts = parts_in_fold(self.table, self.split, fold, with_validation)
        table = self.table.assign(split=pd.Categorical.from_codes(parts, PARTS))
        return SplitIndex(table, replace(self.split, folds=None))

    def count(self, labels: Iterable[str], part: int) -> int:
        """Count these classes' images in one part."""
        return sum(len(self._rows[label][part]) for label in labels)

    def is_balanced(self, labels: Iterable[str], part: int) -> bool:
        """Say whether those of these classes that have images in a part all have as many."""
        return len({len(self._rows[label][part]) for label in labels} - {0}) <= 1

    def rows(self, selection: Selection) -> np.ndarray:
        """Return a selection's rows in the table, ordered by digest, so that their paths do not matter."""
        if selection.part == TRAIN:
            rows = self._shuffled(selection.label, selection.seed)[: selection.size]
        else:
            rows = self._rows[selection.label][selection.part]
        return rows[np.argsort(self._digests[rows], kind="stable")]

    def _shuffled(self, label: str, seed: int) -> np.ndarray:
        if (label, seed) not in self._shuffled_training_rows:
            rows = self._rows[label][TRAIN]
            order = np.argsort(reseed(self._image_hashes[rows], f"draw {seed}"))
            self._shuffled_training_rows[label, seed] = rows[order]
        return self._shuffled_training_rows[label, seed]

    def content_hash(self, selection: Selection) -> bytes:
        """Hash a selection's label, its part and the digests of its images."""
        if selection not in self._selection_hashes:
            name = f"{selection.label}\0{selection.part}\0".encode()
            digests = self._digests[self.rows(selection)].tobytes()
            self._selection_hashes[selection] = hashlib.sha256(name + digests).digest()
        return self._selection_hashes[selection]
