"""JSON in the style of the iNaturalist competitions and COCO Camera Traps."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.columns import images_root
from storage.collection.readers.locating import locate_images
from storage.collection.readers.other_tools import refuse_other_json
from storage.collection.readers.sheets import cell_text
from storage.collection.readers.table import (
    RANKS,
    Annotations,
    distinct_names,
    read_within_limit,
    refuse_repeated_ids,
)
from storage.collection.samples import box_text
from storage.fs.paths import StoragePath, decode_text

USUAL_GROUP_KEYS = ("rights_holder", "location")


def read_json(path: StoragePath) -> Any:
    """Read a JSON file that a user brought."""
    try:
        return json.loads(decode_text(read_within_limit(path, b'"file_name"', header=0), path))
    except ValueError as error:
        raise BadInput(f"{path} is not JSON: {error}. JSON Lines needs the ending .jsonl.") from None


def read_coco(path: StoragePath, source: Source) -> Annotations:
    """Join annotations to images on `image_id`. An image gets a row for each of its categories and boxes."""
    document = read_json(path)
    refuse_other_json(document, path)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise BadInput(f"{path} is not COCO-style JSON: it needs images, annotations and categories.")
    try:
        group_key = _choose_group_key(document["images"], source, path)
        table = _join(document, group_key, path)
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise BadInput(
            f"{path} is not COCO-style JSON: an entry lacks a field or is no object ({error})."
        ) from None
    table["image"] = locate_images(table["image"], images_root(path, source), path)
    columns = {"image": "file_name", "label": "category_id"}
    if group_key:
        columns["group"] = group_key
    return Annotations(table, path.parent, "COCO-style JSON", columns)


def _join(document: dict[str, Any], group_key: str | None, path: StoragePath) -> pd.DataFrame:
    # An entry that is merely there twice is no conflict.
    files = {(cell_text(image["id"]), cell_text(image["file_name"])) for image in document["images"]}
    refuse_repeated_ids(pd.Series(sorted(image_id for image_id, _ in files)), "image ids", path)
    categories = _read_categories(document, path)
    annotations_of = defaultdict(list)
    for annotation in document.get("annotations") or []:
        annotations_of[cell_text(annotation["image_id"])].append(annotation)

    rows = []
    for image in document["images"]:
        about = (cell_text(image["file_name"]), cell_text(image.get(group_key)))
        when = (cell_text(image.get("seq_id")), cell_text(image.get("datetime")))
        annotations = annotations_of.get(cell_text(image["id"]), [])
        seen = {(cell_text(annotation["category_id"]), _box(annotation, image)) for annotation in annotations}
        rows += [(*about, *when, *category_and_box) for category_and_box in sorted(seen) or [("", "")]]
    table = pd.DataFrame(rows, columns=["image", "group", "burst", "time", "category", "box"])
    if categories.empty:
        return table.rename(columns={"category": "label"})
    if unlisted := sorted(set(table["category"]) - set(categories.index) - {""}):
        raise BadInput(
            f"{path}: annotations use the category ids {name_some(unlisted)}, which categories does not list."
        )
    return table.join(categories, on="category").drop(columns="category").fillna("")


def _read_categories(document: dict[str, Any], path: StoragePath) -> pd.DataFrame:
    """Return each category's label and higher ranks, by its id."""
    categories = document.get("categories") or []
    pairs = {
        (cell_text(category["id"]), cell_text(category.get("name", category["id"])))
        for category in categories
    }
    refuse_repeated_ids(pd.Series(sorted(category_id for category_id, _ in pairs)), "category ids", path)
    ranks = {
        cell_text(category["id"]): {rank: cell_text(category[rank]) for rank in RANKS if rank in category}
        for category in categories
    }
    rows = {key: {"label": name, **ranks[key]} for key, name in distinct_names(dict(pairs)).items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def _box(annotation: dict[str, Any], image: dict[str, Any]) -> str:
    """Turn a box in pixels into shares of the frame. Without the frame's size, the whole frame stands."""
    if annotation.get("bbox_relative"):
        return box_text(map(float, annotation["bbox_relative"]))
    if not (annotation.get("bbox") and image.get("width") and image.get("height")):
        return ""
    sides = [float(image["width"]), float(image["height"])] * 2
    return box_text(float(value) / side for value, side in zip(annotation["bbox"], sides, strict=True))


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
