"""JSON files that Longtail knows and does not read as a collection, each with what to give in its place."""

from typing import Any

from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath


def refuse_other_json(document: Any, path: StoragePath) -> None:
    """Name the program that wrote a file, if it is one of these."""
    entries = document if isinstance(document, list) else []
    keys = set(document) if isinstance(document, dict) else set()
    entry_keys = set(entries[0]) if entries and isinstance(entries[0], dict) else set()
    if {"data", "annotations"} <= entry_keys or {"annotation_id", "annotator"} <= entry_keys:
        raise BadInput(
            f"{path} is a Label Studio export. Export as CSV instead, and set collection.columns.label to the "
            "column of your choices; or as COCO, for boxes."
        )
    if "detection_categories" in keys:
        raise BadInput(
            f"{path} is MegaDetector's output, which has boxes and no species. Give it as collection.detections, "
            "beside a collection that has the labels."
        )
    if "_via_img_metadata" in keys:
        raise BadInput(f"{path} is a VGG Image Annotator project. Export its annotations as COCO instead.")
    if {"shapes", "imagePath"} <= keys:
        raise BadInput(f"{path} is one image's LabelMe file. Convert the folder to COCO, and give that file.")
