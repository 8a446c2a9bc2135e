"""A split collection, indexed by class and part, so that many datasets can be drawn from it quickly."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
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
    as_first_named,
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


def describe_classes(table: pd.DataFrame, split: Split) -> pd.DataFrame:
    """Count each class's images by part, mark the thin classes, and rank all: as was kept, or by training images."""
    numbers, labels = pd.factorize(table["label"])
    parts = table["split"].cat.codes.to_numpy()

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(numbers[rows], minlength=len(labels))

    is_tested = table["fold"].to_numpy() != NO_FOLD if split.folds else parts == TEST
    counts = {"train": count(parts == TRAIN), "val": count(parts == VAL), "test": count(is_tested)}
    classes = pd.DataFrame(counts, pd.Index(labels, name="label"))
    least_test = 1 if split.folds or split.source == "given" else split.test
    least_val = 0 if split.folds else min(1, split.val) if split.source == "given" else split.val
    classes["thin"] = (classes["test"] < least_test) | (classes["val"] < least_val) | (classes["train"] == 0)
    classes["images"] = np.bincount(numbers)
    if "rank" not in table:
        return classes.sort_values(["train", "label"], ascending=[False, True])
    kept = table[["thin", "rank"]].groupby(numbers).first()
    return classes.assign(thin=kept["thin"].to_numpy()).iloc[
        np.argsort(kept["rank"].to_numpy(), kind="stable")
    ]


class SplitIndex:
    """Indexes a table that has the columns `image`, `label`, `group`, `split` and `digest`.

    It may have `fold` too, and those of a kept split.
    """

    def __init__(self, table: pd.DataFrame, split: Split) -> None:
        self.table = table
        self.split = split
        parts = table["split"].cat.codes.to_numpy()
        self._rows = {
            label: {part: rows[parts[rows] == part] for part in (TRAIN, VAL, TEST)}
            for label, rows in rows_by_class(table)
        }
        self._image_hashes = image_hashes(table)
        self._draw_hashes = (
            image_hashes(as_first_named(table)) if "first_name" in table else self._image_hashes
        )
        self._digests = _as_fixed_width(table["digest"])
        self._shuffled_training_rows: dict[tuple[str, int], np.ndarray] = {}
        self._selection_hashes: dict[Selection, bytes] = {}
        self.is_tested = table["fold"].to_numpy() != NO_FOLD if split.folds else parts == TEST
        self.classes = describe_classes(table, split)
        self.id = self._hash_table(parts)

    def _hash_table(self, parts: np.ndarray) -> str:
        label_hashes = hash_repeated_texts(self.table["label"])
        group_hashes = hash_repeated_texts(self.table["group"])
        total = hashlib.sha256()
        for column in (self._image_hashes, self._digests, parts, label_hashes, group_hashes):
            total.update(column.tobytes())
        if self.split.folds:
            total.update(self.table["fold"].to_numpy(np.int8).tobytes())
        for name in self.table.columns.intersection(["first_name", "first_label", "arrival"]).sort_values():
            total.update(hash_repeated_texts(self.table[name].astype(str)).tobytes())
        if "rank" in self.table:
            total.update(self.classes["thin"].to_json().encode())
        return total.hexdigest()[:16]

    @cached_property
    def first_labels(self) -> dict[str, str]:
        """What each class was first called. A model's columns are in that order, so that renaming changes nothing."""
        names = self.table.drop_duplicates("label")
        return dict(zip(names["label"], as_first_named(names)["label"], strict=True))

    def labels_by_name(self) -> list[str]:
        """List the classes in the order of their first names, with those that came later at the end."""
        arrivals = self.table.groupby("label")["arrival"].min() if "arrival" in self.table else {}
        return sorted(self.first_labels, key=lambda label: (arrivals.get(label, 0), self.first_labels[label]))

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
            order = np.argsort(reseed(self._draw_hashes[rows], f"draw {seed}"))
            if "arrival" in self.table:
                order = order[np.argsort(self.table["arrival"].to_numpy()[rows[order]], kind="stable")]
            self._shuffled_training_rows[label, seed] = rows[order]
        return self._shuffled_training_rows[label, seed]

    def content_hash(self, selection: Selection) -> bytes:
        """Hash a selection's label, its part and the digests of its images."""
        if selection not in self._selection_hashes:
            name = f"{selection.label}\0{selection.part}\0".encode()
            digests = self._digests[self.rows(selection)].tobytes()
            self._selection_hashes[selection] = hashlib.sha256(name + digests).digest()
        return self._selection_hashes[selection]
