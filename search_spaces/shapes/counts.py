"""Shapes: how many training images each class gets, by its rank."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from search_spaces.config.settings import Dataset
from search_spaces.errors import InsufficientData

MAX_CLASSES = 1_000_000


def uniform(available: Sequence[int], classes: int, images: int) -> list[int]:
    """Give every class the same count."""
    return head_tail(available, classes, 0, images, images)


def head_tail(
    available: Sequence[int], classes: int, head_classes: int, head_images: int, tail_images: int
) -> list[int]:
    """Give the head one count and the tail another."""
    if classes > MAX_CLASSES:
        raise InsufficientData(f"needs {classes:,} classes")
    return [head_images] * head_classes + [tail_images] * (classes - head_classes)


def power_law(
    available: Sequence[int],
    head_classes: int,
    top_images: int,
    min_images: int,
    head_exponent: float,
    tail_exponent: float,
) -> list[int]:
    """Follow Van Horn and Perona's broken power law, down to `min_images`."""
    tail_scale = top_images * head_classes ** (head_exponent - tail_exponent)
    counts: list[int] = []
    for rank in itertools.count(1):
        exact = top_images * rank**head_exponent if rank <= head_classes else tail_scale * rank**tail_exponent
        count = math.floor(exact + 1e-9)
        if count < min_images:
            break
        if rank > MAX_CLASSES:
            raise InsufficientData(f"needs over {MAX_CLASSES:,} classes")
        counts.append(count)
    return counts


def exponential(available: Sequence[int], top_images: int, ratio: float, classes: int | None) -> list[int]:
    """Fall by the same factor from each class to the next, as CIFAR-LT does (Cao et al. 2019)."""
    classes = classes or len(available)
    if classes > MAX_CLASSES:
        raise InsufficientData(f"needs {classes:,} classes")
    if top_images < ratio:
        raise InsufficientData(
            "leaves its last class no image: lower dataset.ratio, or raise dataset.top_images"
        )
    last_rank = max(classes - 1, 1)
    return [math.floor(top_images * ratio ** (-rank / last_rank) + 1e-9) for rank in range(classes)]


def everything(available: Sequence[int], max_images: int | None) -> list[int]:
    """Take what each class has."""
    return [min(count, max_images or count) for count in available]


@dataclasses.dataclass(frozen=True)
class Shape:
    """A function from the ranked classes' available images and some `dataset` keys to their counts."""

    counts: Callable[..., list[int]]
    required_keys: tuple[str, ...] = ()
    optional_keys: tuple[str, ...] = ()
    ranking_keys: tuple[str, ...] = ()  # these order the classes, and leave the counts alone
    keeps_thin_classes: bool = False

    @property
    def count_keys(self) -> tuple[str, ...]:
        return self.required_keys + self.optional_keys

    @property
    def keys(self) -> tuple[str, ...]:
        return self.count_keys + self.ranking_keys


SHAPES = {
    "uniform": Shape(uniform, required_keys=("classes", "images")),
    "head_tail": Shape(head_tail, required_keys=("classes", "head_classes", "head_images", "tail_images")),
    "power_law": Shape(
        power_law,
        required_keys=("head_classes", "top_images"),
        optional_keys=("min_images", "head_exponent", "tail_exponent"),
    ),
    "exponential": Shape(
        exponential,
        required_keys=("top_images", "ratio"),
        optional_keys=("classes",),
        ranking_keys=("rank_by",),
    ),
    "all": Shape(everything, optional_keys=("max_images",), keeps_thin_classes=True),
}


def class_counts(dataset: Dataset, available: Sequence[int] = ()) -> list[int]:
    """Return the training images that a dataset asks of each class, in rank order."""
    shape = SHAPES[dataset.shape]
    return shape.counts(available, **{key: getattr(dataset, key) for key in shape.count_keys})


def ranks_by_name(dataset: Dataset) -> bool:
    """Say whether a dataset takes its classes in the order of their names, whatever their sizes."""
    return "rank_by" in SHAPES[dataset.shape].keys and dataset.rank_by == "name"


def keys_of_other_shapes(name: str) -> set[str]:
    """Name the `dataset` keys that this shape ignores. Any shape can have `head_classes`."""
    all_keys = {key for shape in SHAPES.values() for key in shape.keys}
    return all_keys - {*SHAPES[name].keys, "head_classes"}
