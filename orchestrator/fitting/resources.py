"""Whether a collection's features and scores fit this machine, which is asked before any is computed."""

import shutil

import pandas as pd
import psutil

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.cache.features import FeatureStore
from storage.machine import memory_limit
from storage.workspace.layout import Workspace
from trainables.backbones.libraries import open_backbone

BYTES_PER_NUMBER = 4
# A probe holds this many copies of the features at once, and of a classifier's weights.
FEATURE_COPIES = 5
WEIGHT_COPIES = 8
# The probe, its five folds and the export each store a classifier.
STORED_CLASSIFIERS = 7
# No backbone is wider. What would fit even so needs no closer look.
WIDEST = 8192


def free_memory() -> float:
    """Return the bytes that this process can still take."""
    return float(min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss))


def check_memory_and_disk(table: pd.DataFrame, backbone: BackboneSpec, workspace: Workspace) -> None:
    """Refuse a collection that is sure to run out of memory or disk."""
    images = len(table)
    classes = table["label"].nunique()
    disk = shutil.disk_usage(workspace.path.url).free if workspace.path.local else float("inf")
    memory_per_column = BYTES_PER_NUMBER * (FEATURE_COPIES * images + WEIGHT_COPIES * classes)
    if memory_per_column * WIDEST < min(free_memory(), disk):
        return
    opened = open_backbone(backbone)
    width = sum(backbone.layer_widths) or opened.feature_width(opened.encoder_outline())
    lacking = len(FeatureStore.of_backbone(workspace.cache, backbone).lacking(table[["image", "digest"]]))
    stored_numbers = (lacking + STORED_CLASSIFIERS * classes) * width + images * min(classes, width)
    for needed, free, what, advice in (
        (memory_per_column * width, free_memory(), "memory", "a machine with more"),
        (BYTES_PER_NUMBER * stored_numbers, disk, f"disk in {workspace.path}", "another --workspace"),
    ):
        if needed > free:
            narrower = "--set model.features=last" if backbone.layer_widths else "a narrower --model"
            raise BadInput(
                f"{images:,} images of {classes:,} classes, with {width:,} features each, need about "
                f"{needed / 1e6:,.0f} MB of {what}, and {free / 1e6:,.0f} MB are free. Use {advice}, or {narrower}."
            )
