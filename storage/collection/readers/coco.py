"""JSON in the style of the iNaturalist competitions and COCO Camera Traps."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
from PIL import ExifTags, Image

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.columns import USUAL_HEADERS, images_root
from storage.collection.readers.group_columns import found_groups
from storage.collection.readers.locating import locate_images
from storage.collection.readers.manifest import read_rows
from storage.collection.readers.other_tools import refuse_other_json
from storage.collection.readers.sheets import cell_text, header_key
from storage.collection.readers.table import (
    RANKS,
    Annotations,
    distinct_names,
    read_within_limit,
    refuse_repeated_ids,
)
from storage.collection.samples import box_shares, box_text
from storage.fs.paths import StoragePath, decode_text

# For each orientation: whether the axes are swapped, and then whether x and y are mirrored.
TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


# The keys of an image that say nothing of its group, or are read for another purpose.
OWN_KEYS = {
    "id",
    "file_name",
    "width",
    "height",
    "license",
    "seq_id",
    "datetime",
    "frame_num",
    "seq_num_frames",
}


def upright_boxes(table: pd.DataFrame, sizes: Sequence[tuple[Any, Any]], root: StoragePath) -> list[str]:
    """Move the boxes that were drawn on the stored picture, as the annotations' width and height show.

    Where a turn changes neither, the other images tell. Without any, COCO's own rule holds, which ignores EXIF.
    """
    headers = {image: _read_header(root / image) for image in table["image"][table["box"] != ""].unique()}
    rows = list(zip(map(headers.get, table["image"]), table["box"], sizes, strict=True)) if headers else []
    telling = [
        size == header[1]
        for header, box, size in rows
        if box and header and TURNS[header[0]][0] and size[0] != size[1]
    ]
    if not any(headers.values()) or (telling and not any(telling)):
        return list(table["box"])
    return [
        _turned(box, header[0]) if box and header and size == header[1] else box for header, box, size in rows
    ]


def _read_header(file: StoragePath) -> tuple[int, tuple[int, int]] | None:
    """Return a turned JPEG's orientation and stored size. A link is not followed, since that would fetch the image."""
    if not file.on_the_web:
        # A file's fault will be named when it is decoded.
        with suppress(Exception), file.open() as stream, Image.open(stream, formats=["JPEG"]) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return (orientation, image.size) if orientation in TURNS else None
    return None


def _turned(box: str, orientation: int) -> str:
    x, y, width, height = box_shares(box)
    swaps, mirrors_x, mirrors_y = TURNS[orientation]
    if swaps:
        x, y, width, height = y, x, height, width
    return box_text([1 - x - width if mirrors_x else x, 1 - y - height if mirrors_y else y, width, height])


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
        return read_rows(_as_rows(document, path), path, source)
    for entries, key in (("images", "image_id"), ("categories", "category_id")):
        for entry in document.get(entries) or []:
            if isinstance(entry, dict) and "id" not in entry and key in entry:  # as the annotations call it
                entry["id"] = entry.pop(key)
    try:
        table = _join(document, path)
        numbers = table.pop("number")
        others = _other_keys(document["images"], source).iloc[numbers].set_axis(table.index)
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise BadInput(
            f"{path} is not COCO-style JSON: an entry lacks a field or is no object ({error})."
        ) from None
    root = images_root(path, source)
    table["image"] = locate_images(table["image"], root, path)
    if source.boxes:
        sizes = [(image.get("width"), image.get("height")) for image in document["images"]]
        table["box"] = upright_boxes(table, [sizes[number] for number in numbers], root)
    columns = {"image": "file_name", "label": "category_id"}
    groups = found_groups(others, path, source, table["label"], taken=())
    columns |= {"group": groups.header} if groups.header else {}
    return Annotations(table.assign(**groups.texts), path.parent, "COCO-style JSON", columns)


def _as_rows(document: Any, path: StoragePath) -> pd.DataFrame:
    """Take other JSON as a table: a list of objects, or an object with an entry for each image."""
    if isinstance(document, dict) and not any(isinstance(value, list) for value in document.values()):
        document = [
            {"key": key, **value} if isinstance(value, dict) else {"key": key, "label": value}
            for key, value in document.items()
        ]
    if not (isinstance(document, list) and document and all(isinstance(row, dict) for row in document)):
        raise BadInput(
            f"{path} is not COCO-style JSON, which has images, annotations and categories. Nor has it an entry for "
            "each image."
        )
    rows = [
        {key: cell_text(value) for key, value in row.items() if not isinstance(value, dict)}
        for row in document
    ]
    return pd.DataFrame(rows, dtype=str).fillna("")


def _join(document: dict[str, Any], path: StoragePath) -> pd.DataFrame:
    # An entry that is merely there twice is no conflict.
    files = {(cell_text(image["id"]), cell_text(image["file_name"])) for image in document["images"]}
    refuse_repeated_ids(pd.Series(sorted(image_id for image_id, _ in files)), "image ids", path)
    categories = _read_categories(document, path)
    annotations_of = defaultdict(list)
    for annotation in document.get("annotations") or []:
        annotations_of[cell_text(annotation["image_id"])].append(annotation)

    if annotations_of and annotations_of.keys().isdisjoint(image_id for image_id, _ in files):
        raise BadInput(
            f"{path}: no annotation's image_id, such as {next(iter(annotations_of))!r}, is the id of one of its images."
        )
    rows = []
    for number, image in enumerate(document["images"]):
        about = (cell_text(image["file_name"]), number)
        when = (cell_text(image.get("seq_id")), cell_text(image.get("datetime")))
        annotations = annotations_of.get(cell_text(image["id"]), [])
        seen = {(cell_text(annotation["category_id"]), _box(annotation, image)) for annotation in annotations}
        rows += [(*about, *when, *category_and_box) for category_and_box in sorted(seen) or [("", "")]]
    table = pd.DataFrame(rows, columns=["image", "number", "burst", "time", "category", "box"])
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
    keys = {header_key(key): key for category in categories for key in category}
    name = next(
        (keys[key] for key in ("name", "scientificname", *USUAL_HEADERS["label"].split()) if key in keys),
        "id",
    )
    pairs = {
        (cell_text(category["id"]), cell_text(category.get(name, category["id"]))) for category in categories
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


def _other_keys(images: list[dict[str, Any]], source: Source) -> pd.DataFrame:
    keys = sorted(set().union(*images) - OWN_KEYS.difference(source.columns.group_headers))
    columns = {key: [cell_text(image.get(key)) for image in images] for key in keys}
    return pd.DataFrame(columns, range(len(images)), dtype=str)
