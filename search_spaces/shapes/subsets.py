"""Datasets: the classes and images that a shape draws from a split collection."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.errors import InsufficientData
from search_spaces.hashing import hash_texts, reseed
from search_spaces.shapes.counts import SHAPES, class_counts
from search_spaces.splits.holdout import TEST, TRAIN, VAL
from search_spaces.splits.split import rows_by_class


@dataclass(frozen=True)
class Subset:
    """A dataset's classes in rank order, and their training images. The first `head` are its head."""

    labels: tuple[str, ...]
    counts: tuple[int, ...]
    head: int | None = None
    head_validates: bool = False

    @property
    def validated(self) -> tuple[str, ...]:
        """The classes whose validation images decide stopping and selection."""
        return self.labels[: self.head] if self.head_validates else self.labels


class SplitIndex:
    """A split collection, arranged for drawing many datasets. `table` has `split` and `digest` columns."""

    def __init__(self, table: pd.DataFrame, split: Split) -> None:
        self.table = table
        self.split = split
        parts = table["split"].cat.codes.to_numpy()
        self._rows = {
            label: {part: rows[parts[rows] == part] for part in (TRAIN, VAL, TEST)}
            for label, rows in rows_by_class(table)
        }
        self._image_hashes = hash_texts(table["image"].tolist())
        self._digests = np.array(table["digest"].tolist(), dtype="S32")
        self._drawn: dict[tuple[str, int], np.ndarray] = {}
        self._hashes: dict[tuple[str, int, int, int], bytes] = {}
        self.classes = self._describe_classes()
        columns = [hash_texts(table[name].tolist()) for name in ("label", "group")]
        whole = (self._image_hashes, self._digests, parts, *columns)
        self.id = hashlib.sha256(b"".join(array.tobytes() for array in whole)).hexdigest()[:16]

    def _describe_classes(self) -> pd.DataFrame:
        """Rank the classes by their training images, and mark the thin ones."""
        sizes = {label: [len(rows) for rows in parts.values()] for label, parts in self._rows.items()}
        classes = pd.DataFrame.from_dict(sizes, orient="index", columns=["train", "val", "test"])
        test, val = (
            (1, min(1, self.split.val)) if self.split.source == "given" else (self.split.test, self.split.val)
        )
        classes["thin"] = (classes["test"] < test) | (classes["val"] < val) | (classes["train"] == 0)
        classes["images"] = self.table["label"].value_counts()
        return classes.rename_axis("label").sort_values(["train", "label"], ascending=[False, True])

    def draw(self, dataset: Dataset) -> Subset:
        """Take the first classes and their counts, or raise `Short` saying what is lacking."""
        eligible = self.classes["train"] > 0 if SHAPES[dataset.shape].keeps_thin else ~self.classes["thin"]
        ranked = self.classes["train"][eligible]
        counts, head = class_counts(dataset, ranked.tolist()), dataset.head_classes
        ranks = {"all": slice(None), "head": slice(head), "tail": slice(head, None)}[dataset.train_on]
        if len(counts[ranks]) < 2:
            raise InsufficientData(f"comes to {len(counts[ranks])} classes, and a model needs two")
        needed = len(counts[: ranks.stop])
        if needed > len(ranked):
            thin = int(self.classes["thin"].sum())
            why = f" ({thin:,} more cannot fill split.test and split.val)" if thin else ""
            raise InsufficientData(f"needs {needed:,} classes, and the collection has {len(ranked):,}{why}")
        have, wanted = ranked.iloc[:needed].iloc[ranks], np.array(counts[ranks])
        if len(lacking := np.flatnonzero(have.to_numpy() < wanted)):
            first = lacking[0]
            raise InsufficientData(
                f"{len(lacking):,} of its {len(wanted):,} classes have too few training images: "
                f"{have.index[first]} has {have.iloc[first]:,} and needs {wanted[first]:,}"
            )
        head = min(head, len(counts)) if head and dataset.train_on == "all" else None
        head_validates = dataset.validate_on == "head" and head is not None and head < len(counts)
        draw = Subset(tuple(have.index), tuple(counts[ranks]), head, head_validates)
        self._check_measurable(draw)
        return draw

    def _check_measurable(self, draw: Subset) -> None:
        fix = "lower split.test and split.val, or raise split.max_share"
        if not any(len(self._rows[label][TEST]) for label in draw.labels):
            raise InsufficientData(f"has no test image: {fix}")
        if self.split.val and not any(len(self._rows[label][VAL]) for label in draw.validated):
            raise InsufficientData(f"has no validation image: {fix}")
        if len(draw.validated) < 2:
            raise InsufficientData("validates on one class, which is always right: the head needs two")

    def _select(self, label: str, part: int, count: int, seed: int) -> np.ndarray:
        """Return the rows of one part of one class, in an order that does not depend on their paths."""
        rows = self._rows[label][part]
        if part == TRAIN:
            if (label, seed) not in self._drawn:
                self._drawn[label, seed] = rows[np.argsort(reseed(self._image_hashes[rows], f"draw {seed}"))]
            rows = self._drawn[label, seed][:count]
        return rows[np.argsort(self._digests[rows], kind="stable")]

    def _selections(self, draw: Subset, seed: int) -> list[tuple[str, int, int, int]]:
        classes = sorted(zip(draw.labels, draw.counts, strict=True))
        return (
            [(label, TRAIN, count, seed) for label, count in classes]
            + [(label, VAL, 0, 0) for label in sorted(draw.validated)]
            + [(label, TEST, 0, 0) for label, _ in classes]
        )

    def images(self, draw: Subset, seed: int) -> pd.DataFrame:
        """List a dataset's images: by part, then label, then digest."""
        rows = np.concatenate([self._select(*selection) for selection in self._selections(draw, seed)])
        images = self.table.iloc[rows][["image", "label", "group", "split", "digest"]]
        return images.astype({"split": str}).reset_index(drop=True)

    def images_hash(self, draw: Subset, seed: int) -> str:
        """Hash the digests, labels and parts of a dataset's images."""
        total = hashlib.sha256()
        for selection in self._selections(draw, seed):
            if selection not in self._hashes:
                name = f"{selection[0]}\0{selection[1]}\0".encode()
                content = self._digests[self._select(*selection)].tobytes()
                self._hashes[selection] = hashlib.sha256(name + content).digest()
            total.update(self._hashes[selection])
        return total.hexdigest()

    def test_rows(self, draw: Subset) -> np.ndarray:
        """Return the table's rows for a dataset's test images, in the order of a trial's scores."""
        return np.concatenate([self._select(label, TEST, 0, 0) for label in sorted(draw.labels)])

    def held_out(self, draw: Subset) -> tuple[int, int]:
        """Count a dataset's validation and test images."""
        val = sum(len(self._rows[label][VAL]) for label in draw.validated)
        return val, sum(len(self._rows[label][TEST]) for label in draw.labels)
