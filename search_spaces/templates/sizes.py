"""The paper's design, scaled to what a collection can fill."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pandas as pd

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.shapes.counts import class_counts
from search_spaces.shapes.subsets import SplitIndex
from search_spaces.splits.split import split_collection

SPLITS = [(100, 30), (50, 15), (30, 10), (20, 7), (15, 5), (10, 4), (6, 2), (3, 1), (1, 1)]
PAPER = {"classes": 1000, "images": 10_000, "tail": 10, "all": None}
CPU = {"classes": 100, "images": 100, "tail": 10, "all": 12_000}
CPU_TUNED_CLASSES, CPU_TUNED_IMAGES = 20, 600


@dataclass(frozen=True)
class Sizes:
    """One family of experiments: `classes` in all, of which `head` can have any of `images`, the rest the first."""

    classes: int
    head: int
    images: list[int]
    uniform: dict[int, list[int]]
    top_images: list[int]


@dataclass(frozen=True)
class Design:
    """The sizes for SVMs, those for fine-tunes, and the cap on the `shape: all` cell."""

    full: Sizes
    tuned: Sizes
    max_images: int | None


def _pools(
    table: pd.DataFrame, split: Split, sizes: list[tuple[int, int]]
) -> Iterator[tuple[SplitIndex, int]]:
    for test, val in sizes:
        trying = replace(split, test=test, val=val)
        pool = SplitIndex(split_collection(table, trying), trying)
        yield pool, int((~pool.classes["thin"]).sum())


def largest_splits(table: pd.DataFrame, split: Split) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield the largest usual split that half the classes can fill, then the one that the most can."""
    classes, best, half = table["label"].nunique(), None, None
    for pool, filled in _pools(table, split, SPLITS):
        found = (pool.split.test, pool.split.val), filled
        best = found if filled > (best[1] if best else 0) else best
        half = half or (found if 2 * filled >= classes else None)
        if filled == classes:
            break
    yield from (one for one in dict.fromkeys([half, best]) if one)


def choose_split(table: pd.DataFrame, split: Split, fixed: bool) -> tuple[Split, SplitIndex]:
    """Take the paper's 30 and 10, or else the largest smaller split that enough classes can fill."""
    sizes = (
        [(split.test, split.val)] if fixed or split.source == "given" else SPLITS[SPLITS.index((30, 10)) :]
    )
    enough, tried = max(2, min(100, math.ceil(table["label"].nunique() / 2))), []
    for pool, filled in _pools(table, split, sizes):
        tried.append((filled, pool))
        if filled >= enough:
            break
    filled, pool = max(tried, key=lambda one: one[0])
    if filled < 2:
        raise BadInput(
            "Fewer than two classes have training, validation and test images from different groups. Add images or "
            "groups, or --set split.max_share=1; --set collection.columns.group=none ignores the groups."
        )
    return pool.split, pool


def scale_design(pool: SplitIndex, cpu: bool) -> Design:
    """Fit the experiments to the classes that can fill the split."""
    limits = CPU if cpu else PAPER
    have = pool.classes["train"][~pool.classes["thin"]].tolist()
    full = _sizes(have[: limits["classes"]], limits["images"] or 0, limits["tail"] or 0)
    tuned = full
    if cpu:
        classes = min(full.classes, CPU_TUNED_CLASSES)
        tuned = _sizes(have[:classes], min(full.images[-1], CPU_TUNED_IMAGES // classes), full.images[0])
    total, cap = pool.classes["train"], limits["all"]
    most = (
        max((n for n in range(1, cap + 1) if total.clip(upper=n).sum() <= cap), default=1)
        if cap and total.sum() > cap
        else None
    )
    return Design(full, tuned, most)


def _sizes(have: list[int], most_images: int, most_tail: int) -> Sizes:
    head = min(10, max(2, len(have) // 4))
    top = min(have[head - 1], most_images)
    tail = max(1, min(most_tail, top // 10 if top >= 20 else top // 4))
    classes = sum(count >= tail for count in have)
    steps = max(3, round(math.log10(top / tail)))
    images = sorted({round(tail * (top / tail) ** (step / steps)) for step in range(steps + 1)})
    counts = sorted({head, classes, *([round(math.sqrt(head * classes))] if classes >= 9 * head else [])})
    uniform = {count: [size for size in images if size <= have[count - 1]] for count in counts}
    return Sizes(classes, head, images, uniform, _power_laws(have, head, tail, most_images))


def _power_laws(have: list[int], head: int, tail: int, most_images: int) -> list[int]:
    """Find the highest power law that fits and has a tail, and one half as high."""

    def fits(top: int) -> bool:
        counts = class_counts(Dataset(shape="power_law", head_classes=head, top_images=top, min_images=tail))
        return head + 2 <= len(counts) <= len(have) and all(
            a <= b for a, b in zip(counts, have, strict=False)
        )

    highest = next(filter(fits, range(min(have[0], most_images), tail, -1)), None)
    return [top for top in (highest // 2, highest) if fits(top)] if highest else []
