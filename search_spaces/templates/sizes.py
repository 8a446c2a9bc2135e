"""The paper's design, scaled to what a collection can fill."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.shapes.counts import class_counts
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.split import split_collection


class SplitSize(NamedTuple):
    """Held-out images for each class."""

    test: int
    val: int


PAPER_SPLIT = SplitSize(30, 10)
# From the largest down.
USUAL_SPLITS = [
    SplitSize(test, val)
    for test, val in [(100, 30), (50, 15), (30, 10), (20, 7), (15, 5), (10, 4), (6, 2), (3, 1), (1, 1)]
]


@dataclass(frozen=True, kw_only=True)
class SizeLimits:
    """The largest sizes that a study may ask for."""

    classes: int
    head_images: int
    tail_images: int
    whole_collection_images: int | None


PAPER_LIMITS = SizeLimits(classes=1000, head_images=10_000, tail_images=10, whole_collection_images=None)
CPU_LIMITS = SizeLimits(classes=100, head_images=100, tail_images=10, whole_collection_images=12_000)
CPU_FINETUNE_CLASSES = 20
CPU_FINETUNE_IMAGES = 600
FEWEST_CLASSES = 6
FEWEST_HEAD_IMAGES = 8
CPU_BASELINE_IMAGES = 3000
# A collection has a long tail of its own if its largest class is this many times its smallest.
LEAST_RATIO = 10
PAPER_IMAGE_SIZE = 299
IMAGE_SIZES = (96, 128, 160, 224)
ENLARGEMENT = 1.5


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How much of the paper's design a study has. `shrink` divides its images, and its root divides the classes."""

    for_cpu: bool
    shrink: int = 1
    max_epochs: int | None = None
    seeds: int = 3

    @property
    def has_whole_collection(self) -> bool:
        """Its cells score every class's test images, which no shrinking makes fewer."""
        return self.shrink < 32


def image_size_for(usual_side: float) -> int:
    """Choose Inception's input. A pretrained network gains from enlarging small images a little, but not sixfold."""
    return next((size for size in IMAGE_SIZES if size >= ENLARGEMENT * usual_side), PAPER_IMAGE_SIZE)


def scales_to_try(for_cpu: bool, has_gpu: bool) -> list[Scale]:
    """List ever cheaper studies. Fewer epochs come first. Without a GPU, the small network comes next."""
    of_paper = [Scale(for_cpu=False, max_epochs=epochs) for epochs in (None, 60, 30)]
    shrinks = [2**power for power in range(9)]
    if has_gpu and not for_cpu:
        return of_paper + [Scale(for_cpu=False, shrink=shrink, max_epochs=30, seeds=2) for shrink in shrinks]
    return ([] if for_cpu else of_paper) + [Scale(for_cpu=True, shrink=shrink) for shrink in shrinks]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of one family of experiments."""

    classes: int
    head: int  # classes in the head
    images: list[int]  # the head can have any of these for each class, and the tail has the first
    uniform: dict[int, list[int]]  # for each number of classes, the images per class that all can fill
    top_images: list[int]  # the heights of the power laws


@dataclass(frozen=True, kw_only=True)
class Design:
    """The sizes for methods on frozen features, those for fine-tunes, and the cap on the `shape: all` cell."""

    full: Sizes
    tuned: Sizes
    max_images: int | None


def _index_at(table: pd.DataFrame, split: Split, size: SplitSize) -> SplitIndex:
    split = replace(split, test=size.test, val=size.val)
    return SplitIndex(split_collection(table, split), split)


def _filled_classes(index: SplitIndex) -> int:
    return int((~index.classes["thin"]).sum())


def largest_splits(table: pd.DataFrame, split: Split) -> dict[SplitSize, int]:
    """Find the largest usual split that half the classes can fill, then the one that the most can.

    Return each with the number of classes that fill it.
    """
    labels, _ = pd.factorize(table["label"])
    images = np.bincount(labels)

    @cache
    def filled(size: SplitSize) -> int:
        parts = split_collection(table, replace(split, test=size.test, val=size.val))["split"]
        train, val, test = (np.bincount(labels, parts == name) for name in ("train", "val", "test"))
        return int(((train > 0) & (val >= size.val) & (test >= size.test)).sum())

    def largest_filled_by(classes: float) -> Iterator[SplitSize]:
        # Drawing a split takes a while, so a size that too few classes have the images for is skipped.
        possible = (size for size in USUAL_SPLITS if (images > sum(size)).sum() >= classes)
        return (size for size in possible if filled(size) >= classes)

    by_half = next(largest_filled_by(len(images) / 2), None)
    everywhere = next(largest_filled_by(len(images)), None)
    by_most = everywhere or max(largest_filled_by(filled(USUAL_SPLITS[-1])), key=filled)
    return {size: filled(size) for size in (by_half, by_most) if size and filled(size)}


def choose_split(table: pd.DataFrame, split: Split, size_is_fixed: bool) -> SplitIndex:
    """Take the paper's 30 and 10, or else the largest smaller split that enough classes can fill."""
    if size_is_fixed or split.folds or split.source == "given":
        sizes = [SplitSize(split.test, split.val)]
    else:
        sizes = USUAL_SPLITS[USUAL_SPLITS.index(PAPER_SPLIT) :]
    half_the_classes = math.ceil(table["label"].nunique() / 2)
    enough = max(2, min(100, half_the_classes))
    tried = []
    for size in sizes:
        tried.append(_index_at(table, split, size))
        if _filled_classes(tried[-1]) >= enough:
            break
    best = max(tried, key=_filled_classes)
    if _filled_classes(best) < 2:
        raise BadInput(
            "Fewer than two classes have training, validation and test images from different groups. Add images or "
            "groups, or --set split.max_share=1; --set collection.columns.group=none ignores the groups."
        )
    return best


def scale_design(index: SplitIndex, scale: Scale) -> Design:
    """Fit the experiments to the classes that can fill the split."""
    limits = CPU_LIMITS if scale.for_cpu else PAPER_LIMITS
    available = _training_images_available(index)[: limits.classes]
    root = math.sqrt(scale.shrink)
    available = available[: max(FEWEST_CLASSES, int(len(available) / root))]
    head_images = max(FEWEST_HEAD_IMAGES, int(min(available[0], limits.head_images) / root))
    full = _fit_sizes(available, head_images, limits.tail_images)
    tuned = full
    if scale.for_cpu:
        classes = min(full.classes, max(FEWEST_CLASSES, int(CPU_FINETUNE_CLASSES / root)))
        most_images = min(full.images[-1], CPU_FINETUNE_IMAGES // classes)
        tuned = _fit_sizes(available[:classes], most_images, most_tail_images=full.images[0])
    everything = index.classes["train"]
    most_in_all = min(limits.whole_collection_images or math.inf, everything.sum())
    return Design(
        full=full, tuned=tuned, max_images=_cap_per_class(everything, int(most_in_all / scale.shrink))
    )


def long_tailed_dataset(index: SplitIndex, for_cpu: bool) -> dict[str, str | int]:
    """Give the `dataset` keys of the collection's own long tail. If it has none, draw one from it."""
    available = index.classes["train"]
    if available.max() >= LEAST_RATIO * available.min():
        cap = _cap_per_class(available, CPU_BASELINE_IMAGES if for_cpu else None)
        cap = cap and max(cap, LEAST_RATIO * int(available.min()))
        return {"shape": "all", "max_images": cap} if cap else {"shape": "all"}
    filled = _training_images_available(index)[: CPU_LIMITS.classes if for_cpu else None]
    top = min(filled[0], CPU_LIMITS.head_images) if for_cpu else filled[0]
    while True:
        dataset = Dataset(
            shape="exponential", classes=len(filled), top_images=top, ratio=min(100, max(1, top // 2))
        )
        if all(needed <= present for needed, present in zip(class_counts(dataset), filled, strict=True)):
            return {
                "shape": "exponential",
                "classes": len(filled),
                "top_images": top,
                "ratio": int(dataset.ratio or 1),
            }
        top -= 1


def _training_images_available(index: SplitIndex) -> list[int]:
    """Count what the classes that can fill the split have to train on, in rank order. Under folds, in every fold."""
    counts = index.classes["train"][~index.classes["thin"]]
    for fold in index.folds:
        in_fold = index.in_fold(fold, with_validation=True).classes["train"]
        counts = counts.clip(upper=in_fold[counts.index])
    return counts.cummin().tolist()


def _cap_per_class(available: pd.Series, most_in_all: int | None) -> int | None:
    """Find the highest cap on a class's images that keeps the total within a limit, if one is needed."""
    if most_in_all is None or available.sum() <= most_in_all:
        return None
    caps = range(1, int(available.max()) + 1)
    return max(1, bisect.bisect_right(caps, most_in_all, key=lambda cap: available.clip(upper=cap).sum()))


def _fit_sizes(available: list[int], most_images: int, most_tail_images: int) -> Sizes:
    head_classes = min(10, max(2, len(available) // 4))
    head_images = min(available[head_classes - 1], most_images)
    imbalance = 10 if head_images >= 20 else 4
    tail_images = max(1, min(most_tail_images, head_images // imbalance))
    classes = sum(count >= tail_images for count in available)

    ratio = head_images / tail_images
    steps = max(3, round(math.log10(ratio)))
    images = sorted({round(tail_images * ratio ** (step / steps)) for step in range(steps + 1)})

    numbers_of_classes = {head_classes, classes}
    if classes >= 9 * head_classes:
        numbers_of_classes.add(round(math.sqrt(head_classes * classes)))
    uniform = {
        number: [size for size in images if size <= available[number - 1]]
        for number in sorted(numbers_of_classes)
    }
    top_images = _fit_power_laws(available, head_classes, tail_images, most_images)
    return Sizes(classes=classes, head=head_classes, images=images, uniform=uniform, top_images=top_images)


def _fit_power_laws(available: list[int], head_classes: int, min_images: int, most_images: int) -> list[int]:
    """Find the highest power law that fits and has a tail, and one half as high."""

    def fits(top_images: int) -> bool:
        dataset = Dataset(
            shape="power_law", head_classes=head_classes, top_images=top_images, min_images=min_images
        )
        counts = class_counts(dataset)
        if not head_classes + 2 <= len(counts) <= len(available):
            return False
        return all(needed <= present for needed, present in zip(counts, available, strict=False))

    heights = range(min(available[0], most_images), min_images, -1)
    highest = next(filter(fits, heights), None)
    if highest is None:
        return []
    return [height for height in (highest // 2, highest) if fits(height)]
