"""The paper's Tables 1 to 4. The arithmetic takes plain accuracies, so it can be checked on the paper's own."""

import numpy as np
import pandas as pd

from orchestrator.reports import published
from orchestrator.reports.blocks import per_recipe
from orchestrator.reports.findings import Family

SIZES = ["Head classes", "Tail classes", "Images per head class", "Images per tail class"]
ACCURACIES = {
    "Overall": "accuracy",
    "Head": "head_accuracy",
    "Tail": "tail_accuracy",
    "Tail isolated": "tail_isolated_accuracy",
    "Head isolated": "head_isolated_accuracy",
}
LONG_TAIL = ["Overall", "Head", "Head isolated", "Head model", "Tail", "Tail isolated", "Tail model"]
DELTA, PUBLISHED = "Δ error (%)", "published on eBird"
HEAD_TAIL = "cells with dataset.shape: head_tail"


def relative_change(accuracy: pd.Series, reference: pd.Series) -> pd.Series:
    """Return the change in error, in percent of the reference's error. A perfect reference has none."""
    return 100 * (reference - accuracy) / (100 - reference).where(reference < 100)


def tail_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Make Table 2: Δ is the change in tail-isolated error from the row where head and tail have equal counts."""
    equal = rows[SIZES[2]] == rows[SIZES[3]]
    same_tail = [rows[name] for name in (SIZES[0], SIZES[1], SIZES[3])]
    baseline = rows["Tail isolated"].where(equal).groupby(same_tail).transform("first")
    change = relative_change(rows["Tail isolated"], baseline).where(~equal)
    return rows[[*SIZES, "Overall", "Head", "Tail", "Tail isolated"]].assign(**{DELTA: change})


def head_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Make Table 4: Δ is the change in error from the head's own model to the joint one, tail ruled out."""
    ratio = rows[SIZES[0]] * rows[SIZES[2]] / (rows[SIZES[1]] * rows[SIZES[3]])
    table = (
        rows[SIZES]
        .assign(**{"Head / tail images": ratio.map("{:.2f}".format)})
        .join(rows[["Head isolated", "Head model"]])
    )
    return table.assign(**{DELTA: relative_change(rows["Head isolated"], rows["Head model"])})


def published_rows() -> pd.DataFrame:
    """Return the paper's twelve head-and-tail rows."""
    rows = [
        (head, published.CLASSES - head, images, tail, *accuracies, published.UNIFORM[head, images])
        for (head, images, tail), accuracies in published.HEAD_TAIL.items()
    ]
    return pd.DataFrame(rows, columns=[*SIZES, *ACCURACIES, "Head model"])


def _rows(family: Family) -> pd.DataFrame | None:
    rows = []
    for row in family.two_level():
        head_model = family.part_models(row.pooled.draw, row.head)[0]
        sizes = row.head, row.classes - row.head, row.head_images, row.tail_images
        rows.append(
            (*sizes, *map(row.mean, ACCURACIES.values()), head_model.mean() if head_model else np.nan)
        )
    return pd.DataFrame(rows, columns=[*SIZES, *ACCURACIES, "Head model"]) if rows else None


def _beside(ours: pd.DataFrame, theirs: pd.DataFrame, keys: list[str], family: Family) -> pd.DataFrame:
    """Add the published figures to the fine-tunes that have the paper's sizes."""
    if family.method != "finetune" or ours.merge(theirs, on=keys).empty:
        return ours
    return ours.merge(
        theirs.drop(columns="Head / tail images", errors="ignore"),
        "left",
        on=keys,
        suffixes=("", f", {PUBLISHED}"),
    )


@per_recipe("table-1", "Table 1. From uniform to long-tailed", HEAD_TAIL)
def table_1(family: Family) -> tuple[str, object] | None:
    if (rows := _rows(family)) is None:
        return None
    columns = [*SIZES, "Overall", "Head", "Tail"]
    table = _beside(rows[columns], published_rows()[columns], SIZES, family)
    return "Test accuracy in percent, mean over seeds. Rows with equal counts are uniform datasets.", table


@per_recipe("table-2", "Table 2. The tail's accuracy", HEAD_TAIL)
def table_2(family: Family) -> tuple[str, object] | None:
    if (rows := _rows(family)) is None:
        return None
    caption = (
        "Tail isolated scores tail images with head classes ruled out. Δ is the relative change in that error "
        "from the row with equal counts, and needs that row."
    )
    return caption, _beside(tail_table(rows), tail_table(published_rows()), SIZES, family)


@per_recipe(
    "table-3", "Table 3. Long-tailed datasets", "power_law cells, with dataset.train_on: all, head and tail"
)
def table_3(family: Family) -> tuple[str, object] | None:
    keys, rows = ["Head classes", "Top images", "Tail classes"], []
    for whole in family.long_tails:
        head, counts = whole.draw.head or 0, whole.draw.counts
        models = zip(("Head model", "Tail model"), family.part_models(whole.draw), strict=True)
        row = {name: whole.mean(metric) for name, metric in ACCURACIES.items()}
        row |= {name: one.mean() if one else np.nan for name, one in models}
        rows.append((head, counts[0], len(counts) - head, *(row[name] for name in LONG_TAIL)))
    if not rows:
        return None
    theirs = pd.DataFrame(
        [(*key, *row) for key, row in published.POWER_LAW.items()], columns=keys + LONG_TAIL
    )
    table = _beside(pd.DataFrame(rows, columns=keys + LONG_TAIL), theirs, keys, family)
    return "Test accuracy in percent. The head model and the tail model trained on that part alone.", table


@per_recipe(
    "table-4",
    "Table 4. The head's accuracy",
    "head_tail cells, and their head-only models (dataset.train_on: head)",
)
def table_4(family: Family) -> tuple[str, object] | None:
    if (rows := _rows(family)) is None or rows["Head model"].isna().all():
        return None
    caption = (
        "Δ is the relative change in error from the head model to head isolated. Below zero, the tail "
        "helped the head."
    )
    return caption, _beside(head_table(rows), head_table(published_rows()), SIZES, family)
