"""JSON in the style of the iNaturalist competitions and COCO Camera Traps."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.sheets import cell_text
from storage.collection.readers.table import Annotations, distinct_names, read_within_limit
from storage.fs.paths import StoragePath, decode_text

USUAL_GROUP_KEYS = ("rights_holder", "location")


def read_coco(path: StoragePath, source: Source) -> Annotations:
    """Join annotations to images on `image_id`. An image gets a row for each of its categories."""
    try:
        document = json.loads(decode_text(read_within_limit(path, b'"file_name"', header=0), path))
    except ValueError as error:
        raise BadInput(f"{path} is not JSON: {error}. JSON Lines needs the ending .jsonl.") from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise BadInput(f"{path} is not COCO-style JSON: it needs images, annotations and categories.")
    try:
        labels_of = _labels_by_image_id(document)
        group_key = _choose_group_key(document["images"], source, path)
        rows = [
            (cell_text(image["file_name"]), label, cell_text(image.get(group_key)))
            for image in document["images"]
            for label in labels_of.get(cell_text(image["id"])) or [""]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{path} is not COCO-style JSON: an entry lacks a field or is no object ({error})."
        ) from None
    columns = {"image": "file_name", "label": "category_id"}
    if group_key:
        columns["group"] = group_key
    table = pd.DataFrame(rows, columns=["image", "label", "group"])
    return Annotations(table, path.parent, "COCO-style JSON", columns)


def _labels_by_image_id(document: dict[str, Any]) -> dict[str, set[str]]:
    categories = document.get("categories") or []
    names = distinct_names(
        {
            cell_text(category["id"]): cell_text(category.get("name", category["id"]))
            for category in categories
        }
    )
    labels_of = defaultdict(set)
    for annotation in document.get("annotations") or []:
        category_id = cell_text(annotation["category_id"])
        labels_of[cell_text(annotation["image_id"])].add(names.get(category_id, category_id))
    return labels_of


def _choose_group_key(images: list[dict[str, object]], source: Source, path: StoragePath) -> str | None:
    named = source.columns.group
    wanted = [named] if named else USUAL_GROUP_KEYS
    found = [key for key in wanted if any(key in image for image in images)]
    if len(found) > 1:
        raise BadInput(
            f"{path}: the group could be {' or '.join(found)}. Set collection.columns.group to one."
        )
    if not found and named not in (None, "none"):
        raise BadInput(f"{path}: no image has {named!r}, which collection.columns.group names.")
    return found[0] if found else None
