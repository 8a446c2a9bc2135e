"""What a user should know about a split collection before trusting its numbers."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.planning.collection import SplitCollection
from search_spaces.splits.parts import FEWEST_TEST_GROUPS, group_keys, leaked_test_images
from search_spaces.wording import counted, name_some

WHO_TAKES_THEM = "`longtail fit` trains on them, and a study does so only where dataset.shape is all."


def collection_warnings(collection: SplitCollection) -> Iterator[str]:
    """Say what was left out of a collection, and where its split does not protect."""
    table = collection.table
    yield from collection.notes
    if len(collection.excluded):
        yield f"Excluded: {counted(len(collection.excluded), 'image')}. `longtail check` gives the reasons."
    ungrouped = int((table["group"] == "").sum())
    if ungrouped == len(table):
        yield "The images have no group, so the split is unprotected: one photographer or site can be on both sides."
    elif ungrouped:
        yield (
            f"Without a group: {counted(ungrouped, 'image')}. Each can be on the other side of the split from "
            "its photographer's or its site's other images."
        )
    if collection.split.source == "given":
        if collection.has_groups:
            yield describe_leak(table)
    elif collection.has_own_split:
        yield "The collection has a split of its own, which is not used. Set split.source: given to use it."
    if (
        collection.groups_are_sites
        and collection.split.source != "given"
        and collection.split.scope == "class"
    ):
        yield (
            "The groups look like camera sites, and one site can train on one class and test another. "
            "Set split.scope: collection to keep each site on one side."
        )
    test_groups = group_keys(table[collection.index.is_tested]).nunique()
    if collection.has_groups and 0 < test_groups < FEWEST_TEST_GROUPS:
        yield f"The test images come from only {counted(test_groups, 'group')}, too few to give intervals."
    classes = collection.index.classes
    if classes["thin"].any():
        yield (
            _describe_untested_classes(classes) if collection.split.folds else _describe_thin_classes(classes)
        )


def _describe_untested_classes(classes: pd.DataFrame) -> str:
    untested = classes.index[classes["thin"]]
    return (
        f"{len(untested):,} of {len(classes):,} classes cannot be measured, since all the images of each lie in one "
        f"fold, as one image or one group must: {name_some(untested)}. {WHO_TAKES_THEM}"
    )


def _describe_thin_classes(classes: pd.DataFrame) -> str:
    thin = classes.index[classes["thin"]]
    untested = int((classes["test"] == 0).sum())
    untrained = int((classes["train"] == 0).sum())
    text = (
        f"{len(thin):,} of {len(classes):,} classes are thin, with too few images or groups to fill the split: "
        f"{name_some(thin)}. {WHO_TAKES_THEM} "
    )
    text += f"{untested:,} have no test image and cannot be measured" if untested else "Each has test images"
    if untrained:
        text += f", and {untrained:,} have no training image and are left out everywhere"
    return f"{text}."


def describe_leak(table: pd.DataFrame) -> str:
    """Say how many test images of a given split share their class and group with a training image."""
    leaked = leaked_test_images(table)
    tests = int((table["split"] == "test").sum())
    return (
        f"In the given split, {leaked:,} of {tests:,} test images ({leaked / tests:.0%}) share their class "
        "and group with a training image."
    )
