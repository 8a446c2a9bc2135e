"""The paper's Tables 1 to 4. The arithmetic takes plain accuracies, so it can be checked on the paper's own."""

import math

import pandas as pd

from orchestrator.analysis.paper import published
from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.recipes import RecipeGroup

HEAD_CLASSES = "Head classes"
TAIL_CLASSES = "Tail classes"
HEAD_IMAGES = "Images per head class"
TAIL_IMAGES = "Images per tail class"
SIZE_COLUMNS = [HEAD_CLASSES, TAIL_CLASSES, HEAD_IMAGES, TAIL_IMAGES]
ACCURACY_COLUMNS = {
    "Overall": "accuracy",
    "Head": "head_accuracy",
    "Tail": "tail_accuracy",
    "Tail isolated": "tail_isolated_accuracy",
    "Head isolated": "head_isolated_accuracy",
}
HEAD_TAIL_COLUMNS = [*SIZE_COLUMNS, *ACCURACY_COLUMNS, "Head model"]
LONG_TAIL_SIZES = [HEAD_CLASSES, "Top images", TAIL_CLASSES]
LONG_TAIL_COLUMNS = [
    *LONG_TAIL_SIZES,
    "Overall",
    "Head",
    "Head isolated",
    "Head model",
    "Tail",
    "Tail isolated",
    "Tail model",
]
IMAGE_RATIO = "Head / tail images"
DELTA = "Δ error (%)"


def head_tail_rows(recipe: RecipeGroup) -> pd.DataFrame:
    """Return a row of sizes and mean accuracies for each head-and-tail dataset."""
    rows = []
    for point in recipe.head_tail_points:
        head_model = recipe.part_models(point.aggregate.subset, point.head_classes).head
        sizes = [point.head_classes, point.tail_classes, point.head_images, point.tail_images]
        accuracies = [point.mean(metric) for metric in ACCURACY_COLUMNS.values()]
        rows.append([*sizes, *accuracies, _mean_accuracy(head_model)])
    return pd.DataFrame(rows, columns=HEAD_TAIL_COLUMNS)


def published_head_tail_rows() -> pd.DataFrame:
    """Return the paper's twelve rows."""
    rows = []
    for (head_classes, head_images, tail_images), accuracies in published.HEAD_TAIL.items():
        sizes = [head_classes, published.CLASSES - head_classes, head_images, tail_images]
        rows.append([*sizes, *accuracies, published.UNIFORM[head_classes, head_images]])
    return pd.DataFrame(rows, columns=HEAD_TAIL_COLUMNS)


def long_tail_rows(recipe: RecipeGroup) -> pd.DataFrame:
    """Make Table 3: each long tail, whole and in its parts."""
    rows = []
    for point in recipe.long_tails:
        head_classes = point.subset.head_classes or 0
        sizes = [head_classes, point.subset.counts[0], point.subset.classes - head_classes]
        parts = recipe.part_models(point.subset)
        row: dict[str, float] = dict(zip(LONG_TAIL_SIZES, sizes, strict=True))
        row |= {column: point.mean(metric) for column, metric in ACCURACY_COLUMNS.items()}
        row |= {"Head model": _mean_accuracy(parts.head), "Tail model": _mean_accuracy(parts.tail)}
        rows.append(row)
    return pd.DataFrame(rows, columns=LONG_TAIL_COLUMNS)


def published_long_tail_rows() -> pd.DataFrame:
    """Return the paper's Table 3."""
    rows = [(*sizes, *accuracies) for sizes, accuracies in published.POWER_LAW.items()]
    return pd.DataFrame(rows, columns=LONG_TAIL_COLUMNS)


def head_tail_marks(recipe: RecipeGroup) -> list[str]:
    """Give the marks of the cells behind each of `head_tail_rows`."""
    points = recipe.head_tail_points
    return [
        _marks(point.aggregate, recipe.part_models(point.aggregate.subset, point.head_classes).head)
        for point in points
    ]


def long_tail_marks(recipe: RecipeGroup) -> list[str]:
    """Give the marks of the cells behind each of `long_tail_rows`."""
    return [_marks(point, *recipe.part_models(point.subset)) for point in recipe.long_tails]


def _marks(*points: SeedAggregate | None) -> str:
    return ", ".join(sorted({word for point in points if point for word in point.marks}))


def _mean_accuracy(point: SeedAggregate | None) -> float:
    return point.mean() if point else math.nan


def relative_error_change(accuracy: pd.Series, reference: pd.Series) -> pd.Series:
    """Return the change in error, in percent of the reference's error. A perfect reference has none."""
    reference_error = (100 - reference).where(reference < 100)
    return 100 * (reference - accuracy) / reference_error


def overview_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Make Table 1."""
    return rows[[*SIZE_COLUMNS, "Overall", "Head", "Tail"]]


def tail_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Make Table 2: Δ is the change in tail-isolated error from the row where head and tail have equal counts."""
    is_uniform = rows[HEAD_IMAGES] == rows[TAIL_IMAGES]
    same_tail = [rows[HEAD_CLASSES], rows[TAIL_CLASSES], rows[TAIL_IMAGES]]
    baseline = rows["Tail isolated"].where(is_uniform).groupby(same_tail).transform("first")
    table = rows[[*SIZE_COLUMNS, "Overall", "Head", "Tail", "Tail isolated"]].copy()
    table[DELTA] = relative_error_change(rows["Tail isolated"], baseline).where(~is_uniform)
    return table


def head_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Make Table 4: Δ is the change in error from the head's own model to the joint one, tail ruled out."""
    table = rows[SIZE_COLUMNS].copy()
    table[IMAGE_RATIO] = rows[HEAD_CLASSES] * rows[HEAD_IMAGES] / (rows[TAIL_CLASSES] * rows[TAIL_IMAGES])
    table[["Head isolated", "Head model"]] = rows[["Head isolated", "Head model"]]
    table[DELTA] = relative_error_change(rows["Head isolated"], rows["Head model"])
    return table


def beside_published(ours: pd.DataFrame, theirs: pd.DataFrame, sizes: list[str]) -> pd.DataFrame:
    """Add the published figures to the rows that have the paper's sizes, if any has."""
    if ours.merge(theirs, on=sizes).empty:
        return ours
    theirs = theirs.drop(columns=IMAGE_RATIO, errors="ignore")
    return ours.merge(theirs, how="left", on=sizes, suffixes=("", ", published on eBird"))
