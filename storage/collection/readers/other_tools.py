"""Files that Longtail knows and does not read as a collection, each with what to give in its place."""

import json
import re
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


def describe_unread(file: StoragePath, is_one_of_many: bool) -> str:
    """Say what an annotation file is that no reader takes, and what to give in its place."""
    with file.open() as stream:
        start = stream.read(1 << 16)
    if file.ending == "xml" and b"<annotations" in start:
        return f"{file} is CVAT's XML. Export from CVAT as ImageNet, for tags, or as COCO, for boxes."
    if file.ending == "xml" and b"<annotation" in start:
        return f"{file} is Pascal VOC's XML. Convert the folder to COCO, and give that file."
    if file.ending == "txt" and is_one_of_many and re.match(rb"\d+( [-\d.e]+){4,}\s", start + b"\n"):
        return (
            f"{file} is one image's YOLO boxes. Export or convert the collection to COCO, and give that file."
        )
    if file.ending == "json":
        try:
            refuse_other_json(json.loads(file.read()), file)
        except BadInput as refusal:
            return str(refusal)
        except ValueError:
            pass
    return f"{file} is in a form that is not read. If it has the labels, save them as a table of image and label."
