"""`longtail check`: how a collection reads, its shape, and what is wrong with it."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.planning.collection import read_collection, with_scope
from orchestrator.planning.loading import load_options
from orchestrator.planning.warnings import NO_GROUPS, describe_groups, describe_leak
from orchestrator.terminal import show, show_table
from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.splits.split import split_collection
from search_spaces.templates.sizes import largest_splits
from storage.collection.loading import Collection
from storage.collection.read_summary import ReadSummary
from storage.collection.readers.folders import EXCLUDED, IN_NO_CLASS
from storage.collection.samples import EMPTY_FRAME, MACHINE_LABEL, PERSON_OR_VEHICLE

log = logging.getLogger("longtail.check")

ROWS_SHOWN = 4
MOST_FILES = 10
MOST_BARS = 12
LONGEST_BAR = 40
LONGEST_LABEL = 40


def check_collection(path: str, overrides: Sequence[str], annotations_only: bool, as_json: bool) -> None:
    """Read a collection, and print what was found."""
    settings = load_options(path, overrides)
    collection = read_collection(settings, annotations_only)
    for note in collection.notes:
        log.warning("Note: %s", note)
    if as_json:
        show(json.dumps(_summary(collection)))
        return
    _show_reading(collection, annotations_only)
    _show_rows(collection.table)
    _show_class_sizes(collection.table)
    if "split" in collection.table:
        _show_own_split(collection.table, settings.split)
    classes = collection.table["label"].nunique()
    split = with_scope(replace(settings.split, source="drawn", folds=None), collection)
    for size, filled in largest_splits(collection.table, split).items():
        show(
            f"Largest split that {filled:,} of {classes:,} classes can fill: test {size.test}, val {size.val}."
        )
    _show_read_summary(collection.read_summary)
    _show_excluded(collection.excluded)


def _group_sizes(table: pd.DataFrame) -> pd.Series:
    return table["group"][table["group"] != ""].value_counts()


def _summary(collection: Collection) -> dict[str, Any]:
    return {
        "images": len(collection.table),
        "classes": int(collection.table["label"].nunique()),
        "groups": len(_group_sizes(collection.table)),
        "grouped_by": [grouping.by for grouping in collection.groupings],
        "excluded": collection.excluded.to_dict("records"),
        "books": asdict(collection.read_summary),
        "read_as": collection.read_as,
        "columns": collection.columns,
        "images_root": str(collection.root),
        "rows": _some_rows(collection.table).to_dict("records"),
    }


def _show_reading(collection: Collection, annotations_only: bool) -> None:
    table = collection.table
    groups = _group_sizes(table)
    columns = "".join(f"; {role}: {column}" for role, column in collection.columns.items())
    show(f"Read as {collection.read_as}{columns}. Images are under {collection.root}")
    unopened = " No image was opened." if annotations_only else ""
    show(
        f"{len(table):,} usable images, {table['label'].nunique():,} classes, {len(groups):,} groups.{unopened}"
    )
    if len(groups):
        show(describe_groups(table, collection.groupings))
        show(f"Images per group: median {groups.median():g}, most {groups.max():,}.")
    else:
        show(NO_GROUPS)
    if collection.metadata:
        show("`fit` and `run` also look for related images in a network's features.")


def _some_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Pick rows from all over the table."""
    positions = np.unique(np.linspace(0, len(table) - 1, ROWS_SHOWN).round().astype(int))
    return table.iloc[positions].filter(["image", "label", "group", "split", "burst"])


def _show_rows(table: pd.DataFrame) -> None:
    """Show a few rows as they were read, so that a wrong reading is seen at once."""
    rows = _some_rows(table)
    show()
    show_table(list(rows.columns), rows.to_numpy().tolist())


def _show_class_sizes(table: pd.DataFrame) -> None:
    """Draw a bar for each class, or for a few at ranks that are evenly spaced on a log scale."""
    sizes = table["label"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    ranks = list(range(1, len(sizes) + 1))
    if len(ranks) > MOST_BARS:
        ranks = sorted({round(rank) for rank in np.geomspace(1, len(sizes), MOST_BARS)})
    rows = []
    for rank in ranks:
        images = int(sizes.iloc[rank - 1])
        bar = "#" * max(1, round(LONGEST_BAR * images / sizes.iloc[0]))
        rows.append((rank, sizes.index[rank - 1][:LONGEST_LABEL], images, bar))
    show()
    show_table(["rank", "class", "images", ""], rows)
    show()


def _show_own_split(table: pd.DataFrame, split: Split) -> None:
    counts = table["split"].str.lower().value_counts()
    parts = ", ".join(f"{count:,} {part or 'blank'}" for part, count in counts.items())
    show(f"Its own split: {parts}.")
    if (table["group"] != "").any():
        with suppress(BadInput):  # it need not be a usable one
            show(describe_leak(split_collection(table, replace(split, source="given", val=0))))


def _show_read_summary(read_summary: ReadSummary) -> None:
    """Show that every row and file is accounted for."""
    show()
    for what, counts in (
        ("Rows or images read", read_summary.rows),
        ("Other images in the folder", read_summary.other_images),
    ):
        if counts:
            parts = " + ".join(f"{count:,} {fate}" for fate, count in counts.items())
            show(f"{what}: {sum(counts.values()):,} = {parts}.")
    for name, fate in list(read_summary.annotation_files.items())[:MOST_FILES]:
        show(f"{name}: {fate}")
    if len(read_summary.annotation_files) > MOST_FILES:
        show(
            f"And {len(read_summary.annotation_files) - MOST_FILES:,} more annotation files, which --json lists."
        )


def _show_excluded(excluded: pd.DataFrame) -> None:
    show(f"\n{len(excluded):,} excluded" + (":" if len(excluded) else "."))
    is_counted_in_a_note = excluded["reason"].isin(
        [EMPTY_FRAME, PERSON_OR_VEHICLE, MACHINE_LABEL, EXCLUDED, IN_NO_CLASS]
    )
    for reason, count in excluded["reason"][is_counted_in_a_note].value_counts().items():
        show(f"  {count:,} as {reason}")
    for image, reason in excluded[~is_counted_in_a_note].itertuples(index=False):
        show(f"  {image}: {reason}")
