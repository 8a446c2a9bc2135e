"""`longtail check`: how a collection reads, its shape, and what is wrong with it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from orchestrator.cautions import describe_leak
from orchestrator.console import say, show, show_table
from orchestrator.loading import load_options, open_collection
from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.splits.split import split_collection
from search_spaces.templates.sizes import largest_splits
from storage.collection.loading import Collection

PLOT_ROWS, PLOT_WIDTH = 12, 40


def check_collection(path: str, overrides: Sequence[str], annotations_only: bool, as_json: bool) -> None:
    """Print the findings."""
    header = load_options(path, overrides)
    collection, table = open_collection(header, annotations_only)
    groups = table["group"][table["group"] != ""].value_counts()
    counts = {"images": len(table), "classes": int(table["label"].nunique()), "groups": len(groups)}
    for note in collection.notes:
        say(f"Note: {note}")
    if as_json:
        how = {
            "read_as": collection.read_as,
            "columns": collection.columns,
            "images_root": str(collection.root),
        }
        return show(json.dumps(counts | {"excluded": collection.excluded.to_dict("records")} | how))
    taken = "".join(f"; {role}: {column}" for role, column in collection.columns.items())
    show(f"Read as {collection.read_as}{taken}. Images are under {collection.root}")
    show(
        "{images:,} usable images, {classes:,} classes, {groups:,} groups.".format(**counts)
        + " No image was opened." * annotations_only
    )
    if len(groups):
        show(
            f"Images per group: median {groups.median():g}, most {groups.max():,}; "
            f"{len(table) - groups.sum():,} images have none."
        )
    else:
        show("Without groups, a split cannot keep one photographer or site to one side.")
    _plot(collection)
    if "split" in collection.table:
        _given(collection, header.split)
    for (test, val), classes in largest_splits(collection.table, replace(header.split, source="drawn")):
        show(
            f"Largest split that {classes:,} of {counts['classes']:,} classes can fill: test {test}, val {val}."
        )
    show(f"\n{len(collection.excluded):,} excluded" + (":" if len(collection.excluded) else "."))
    for image, reason in collection.excluded.itertuples(index=False):
        show(f"  {image}: {reason}")
    return None


def _plot(collection: Collection) -> None:
    sizes = collection.table["label"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    ranks = (
        range(len(sizes))
        if len(sizes) <= PLOT_ROWS
        else np.unique(np.geomspace(1, len(sizes), PLOT_ROWS).round()) - 1
    )
    bars = [
        (
            int(rank) + 1,
            sizes.index[int(rank)][:40],
            int(size := sizes.iloc[int(rank)]),
            "#" * max(1, round(PLOT_WIDTH * size / sizes.iloc[0])),
        )
        for rank in ranks
    ]
    show()
    show_table(["rank", "class", "images", ""], bars)
    show()


def _given(collection: Collection, split: Split) -> None:
    parts = collection.table["split"].str.lower().value_counts()
    show("Its own split: " + ", ".join(f"{count:,} {part or 'blank'}" for part, count in parts.items()) + ".")
    with suppress(BadInput):  # it need not be a usable one
        if leak := describe_leak(split_collection(collection.table, replace(split, source="given", val=0))):
            show(leak)
