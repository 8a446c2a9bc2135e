"""What a user should know about a study's collection and backbones before trusting its numbers."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from orchestrator.planning.collection import SplitCollection
from search_spaces.config.references import plain_texts
from search_spaces.related.grouping import Grouping
from search_spaces.splits.parts import FEWEST_TEST_GROUPS, group_keys, leaked_test_images
from search_spaces.wording import counted, name_some
from trainables.backbones.imagenet import seen_in_imagenet

if TYPE_CHECKING:  # `check` and `init` need no torch
    from orchestrator.planning.cells import Trial

WHO_TAKES_THEM = "`longtail fit` trains on them, and a study does so only where dataset.shape is all."
NO_GROUPS = (
    "No image has a group. If some share a photographer, a site or a subject, the split is unprotected against "
    "that. Name it with collection.columns.group or collection.group_pattern."
)


def collection_warnings(collection: SplitCollection) -> Iterator[str]:
    """Say what was left out of a collection, and where its split does not protect."""
    table = collection.table
    yield from collection.notes
    if len(collection.excluded):
        yield f"Excluded: {counted(len(collection.excluded), 'image')}. `longtail check` gives the reasons."
    if not collection.has_groups:
        yield NO_GROUPS
    elif collection.groupings:
        yield describe_groups(table, collection.groupings)
    if collection.split.source == "given":
        if collection.has_groups:
            yield describe_leak(table)
    elif collection.has_own_split:
        yield "The collection has a split of its own, which is not used. Set split.source: given to use it."
    test_groups = group_keys(table[collection.index.is_tested]).nunique()
    if collection.has_groups and 0 < test_groups < FEWEST_TEST_GROUPS:
        yield f"The test images come from only {counted(test_groups, 'group')}, so intervals are for those very groups."
    classes = collection.index.classes
    if classes["thin"].any():
        yield (
            _describe_untested_classes(classes) if collection.split.folds else _describe_thin_classes(classes)
        )


def describe_groups(table: pd.DataFrame, groupings: Sequence[Grouping]) -> str:
    """Say what keeps images together, and how many groups that leaves."""
    reasons = ", and by ".join(each.by for each in groupings)
    return f"Images are kept together by {reasons}. That leaves {describe_group_count(table)}."


def describe_group_count(table: pd.DataFrame) -> str:
    """Count the groups, and apart from them the images that are in none."""
    is_grouped = table["group"] != ""
    groups = counted(table["group"][is_grouped].nunique(), "group")
    return (
        groups
        if is_grouped.all()
        else f"{groups}, and {counted(int((~is_grouped).sum()), 'image')} without a group"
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
        f"{len(thin):,} of {len(classes):,} classes are thin, with too few images or groups to fill the split "
        f"within split.max_share: {name_some(thin)}. {WHO_TAKES_THEM} "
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


def backbone_warnings(trials: Sequence["Trial"]) -> Iterator[str]:
    """Say where the trials' backbones flatter the results."""
    pretrained = [trial for trial in trials if trial.spec.model.weights == "pretrained"]
    labels = sorted({label for trial in pretrained for label in trial.subset.labels})
    if seen := seen_in_imagenet(labels):
        yield (
            f"Most pretrained networks have learnt from ImageNet, and so have already seen {len(seen):,} of these "
            f"classes ({name_some(seen, 3)}). Those may do better than their number of images suggests, above all "
            "if your photographs come from the web."
        )


def unhashed_file_warnings(trials: Sequence["Trial"], study_folder: str) -> Iterator[str]:
    """Point out a plain path among the arguments of a class that writes files, since that path is not hashed."""
    paths = {
        text
        for trial in trials
        for own in trial.spec.training.own_classes.values()
        for text in set(plain_texts(own)) - {each.target for each in trial.spec.references}
        if os.path.isfile(os.path.join(study_folder, text))
    }
    for path in sorted(paths):
        yield (
            f"Your class writes files, so {path} is taken for its output. If your class reads it, write "
            f"{{file: {path}}}: it then reaches the workers, and a change to it trains the cell anew."
        )
