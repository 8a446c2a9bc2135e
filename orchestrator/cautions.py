"""What a user should know about a split collection before trusting its numbers."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.reports.intervals import FEWEST_GROUPS
from search_spaces.errors import counted
from search_spaces.shapes.subsets import SplitIndex
from search_spaces.splits.split import group_keys, leaked_test_images
from storage.collection.loading import Collection


def collection_warnings(collection: Collection, pool: SplitIndex) -> Iterator[str]:
    """Say what was left out of a collection, and where its split does not protect."""
    table, classes = pool.table, pool.classes
    yield from collection.notes
    if len(collection.excluded):
        yield f"Excluded: {counted(len(collection.excluded), 'image')}. `longtail check` gives the reasons."
    if ungrouped := int((table["group"] == "").sum()):
        which = "The images have" if ungrouped == len(table) else f"{ungrouped:,} images have"
        yield f"{which} no group, so the split is unprotected: one photographer or site can be on both sides."
    if pool.split.source == "given" and (leak := describe_leak(table)):
        yield leak
    if pool.split.source != "given" and "split" in collection.table:
        yield "The collection has a split of its own, which is not used. Set split.source: given to use it."
    tested = group_keys(table[table["split"] == "test"]).nunique()
    if ungrouped < len(table) and tested < FEWEST_GROUPS:
        yield f"The test images come from only {counted(tested, 'group')}, too few to give intervals."
    if thin := int(classes["thin"].sum()):
        untested, untrained = int((classes["test"] == 0).sum()), int((classes["train"] == 0).sum())
        yield (
            f"{thin:,} of {len(classes):,} classes are thin: they cannot fill the split, so only shape: all takes "
            "them. "
            + (
                f"{untested:,} have no test image and cannot be measured"
                if untested
                else "Each has test images"
            )
            + (
                f", and {untrained:,} have no training image and are left out everywhere."
                if untrained
                else "."
            )
        )


def describe_leak(table: pd.DataFrame) -> str | None:
    """Say how many test images of a given split share their class and group with a training image."""
    if (table["group"] == "").all():
        return None
    leaked, tests = leaked_test_images(table), int((table["split"] == "test").sum())
    return (
        f"In the given split, {leaked:,} of {tests:,} test images ({leaked / tests:.0%}) share their class "
        "and group with a training image."
    )
