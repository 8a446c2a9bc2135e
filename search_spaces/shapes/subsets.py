"""Subsets: the classes and images that a dataset's shape draws from a split collection."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from search_spaces.config.settings import Dataset
from search_spaces.errors import InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.shapes.counts import SHAPES, class_counts, ranks_by_name
from search_spaces.splits.index import Selection, SplitIndex
from search_spaces.splits.parts import TEST, TRAIN, VAL

IMAGE_COLUMNS = ["image", "label", "group", "split", "digest"]
HOLD_OUT_MORE = "lower split.test and split.val, or raise split.max_share"


@dataclass(frozen=True)
class Subset:
    """A dataset's classes in rank order, with the number of training images in each."""

    labels: tuple[str, ...]
    counts: tuple[int, ...]
    head_classes: int | None = None
    validates_on_head: bool = False
    first_labels: tuple[str, ...] = ()  # what they were first called

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The classes in the order of a model's scores: by name, and a renamed one where it was."""
        return tuple(
            label for _, label in sorted(zip(self.first_labels or self.labels, self.labels, strict=True))
        )

    @property
    def classes(self) -> int:
        return len(self.labels)

    @property
    def train_images(self) -> int:
        return sum(self.counts)

    @property
    def ratio(self) -> float:
        """How many times the smallest class's training images the largest has."""
        return max(self.counts) / min(self.counts)

    @property
    def is_uniform(self) -> bool:
        return len(set(self.counts)) == 1

    @property
    def validated_labels(self) -> tuple[str, ...]:
        """The classes whose validation images decide stopping and selection."""
        return self.labels[: self.head_classes] if self.validates_on_head else self.labels


def draw_subset(index: SplitIndex, dataset: Dataset) -> Subset:
    """Take the first classes and their counts, or raise `InsufficientData` saying what is lacking."""
    classes = index.classes
    is_eligible = classes["train"] > 0 if SHAPES[dataset.shape].keeps_thin_classes else ~classes["thin"]
    available = classes["train"][is_eligible]
    if ranks_by_name(dataset):
        available = available[[label for label in index.labels_by_name() if label in available.index]]
    elif SHAPES[dataset.shape].keeps_thin_classes and not dataset.head_classes:
        available = available.sort_values(
            ascending=False, kind="stable"
        )  # a kept ranking would decide nothing
    all_counts = class_counts(dataset, available.tolist())
    head_classes = dataset.head_classes
    ranks = {"all": slice(None), "head": slice(head_classes), "tail": slice(head_classes, None)}[
        dataset.train_on
    ]
    counts = all_counts[ranks]
    if len(counts) < 2:
        raise InsufficientData(f"comes to {len(counts)} classes, and a model needs two")

    classes_needed = len(all_counts[: ranks.stop])
    if classes_needed > len(available):
        thin = int(classes["thin"].sum())
        why = f" ({thin:,} more cannot fill split.test and split.val)" if thin else ""
        raise InsufficientData(
            f"needs {classes_needed:,} classes, and the collection has {len(available):,}{why}"
        )
    available = available.iloc[:classes_needed].iloc[ranks]
    _check_training_images(available, counts)

    labels = tuple(available.index)
    subset = Subset(labels, tuple(counts), first_labels=tuple(map(index.first_labels.__getitem__, labels)))
    if head_classes and dataset.train_on == "all":
        has_tail = head_classes < len(counts)
        subset = replace(
            subset,
            head_classes=min(head_classes, len(counts)),
            validates_on_head=has_tail and dataset.validate_on == "head",
        )
    if not index.split.folds:
        _check_has_test_images(index, subset)
        check_validation(index, subset, needs_images=index.split.val > 0)
    return subset


def subset_in_fold(fold_index: SplitIndex, subset: Subset, dataset: Dataset) -> Subset:
    """Fit a dataset that was drawn from the whole collection to what one fold leaves for training.

    A sized shape must fill its counts in every fold. `shape: all` takes what there is.
    """
    available = fold_index.classes["train"][list(subset.labels)]
    if not SHAPES[dataset.shape].keeps_thin_classes:
        _check_training_images(available, list(subset.counts))
    counts = np.minimum(available, subset.counts)
    head_classes = subset.head_classes and int((counts.iloc[: subset.head_classes] > 0).sum())
    counts = counts[counts > 0]
    return replace(
        subset,
        labels=tuple(counts.index),
        counts=tuple(counts.tolist()),
        head_classes=head_classes,
        first_labels=tuple(map(fold_index.first_labels.__getitem__, counts.index)),
    )


def _check_training_images(available: pd.Series, counts: list[int]) -> None:
    lacking = np.flatnonzero(available.to_numpy() < counts)
    if len(lacking):
        first = lacking[0]
        raise InsufficientData(
            f"{len(lacking):,} of its {len(counts):,} classes have too few training images: "
            f"{available.index[first]} has {available.iloc[first]:,} and needs {counts[first]:,}"
        )


def _check_has_test_images(index: SplitIndex, subset: Subset) -> None:
    if not index.count(subset.labels, TEST):
        raise InsufficientData(f"has no test image: {HOLD_OUT_MORE}")


def check_validation(index: SplitIndex, subset: Subset, needs_images: bool) -> None:
    """Raise `InsufficientData` if validation could decide nothing."""
    if needs_images and not index.count(subset.validated_labels, VAL):
        raise InsufficientData(f"has no validation image: {HOLD_OUT_MORE}")
    if len(subset.validated_labels) < 2:
        raise InsufficientData("validates on one class, which is always right: the head needs two")


def _selections(subset: Subset, seed: int) -> list[Selection]:
    counts, validated = dict(zip(subset.labels, subset.counts, strict=True)), set(subset.validated_labels)
    train = [Selection(label, TRAIN, counts[label], seed) for label in subset.columns]
    val = [Selection(label, VAL) for label in subset.columns if label in validated]
    test = [Selection(label, TEST) for label in subset.columns]
    return train + val + test


def list_subset_images(index: SplitIndex, subset: Subset, seed: int) -> pd.DataFrame:
    """List a subset's images: by part, then class, then digest."""
    rows = np.concatenate([index.rows(selection) for selection in _selections(subset, seed)])
    images = index.table.iloc[rows][IMAGE_COLUMNS]
    return images.astype({"split": str}).reset_index(drop=True)


def hash_subset_images(index: SplitIndex, subset: Subset, seed: int) -> str:
    """Hash the digests, labels and parts of a subset's images."""
    total = hashlib.sha256()
    for selection in _selections(subset, seed):
        total.update(index.content_hash(selection))
    return total.hexdigest()


def hash_training_groups(index: SplitIndex, subset: Subset, seed: int) -> str:
    """Hash the group of each of a subset's training images."""
    images = list_subset_images(index, subset, seed)
    return fingerprint(images["group"][images["split"] == "train"].str.lower().tolist())


def rows_and_targets_tested(index: SplitIndex, subset: Subset) -> tuple[np.ndarray, np.ndarray]:
    """Return the test images' rows in the table and their class indices, in the order of a trial's scores."""
    rows = [index.rows(Selection(label, TEST)) for label in subset.columns]
    targets = np.repeat(np.arange(len(rows)), [len(class_rows) for class_rows in rows])
    return np.concatenate(rows), targets
