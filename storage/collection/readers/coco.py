"""JSON in the style of the iNaturalist competitions and COCO Camera Traps."""

import json
from collections import defaultdict

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.nabirds import distinct_names
from storage.collection.readers.reading import Reading, read_within_limit
from storage.collection.readers.sheets import as_text
from storage.fs.paths import StoragePath, decode_text


def read_coco(place: StoragePath, source: Source) -> Reading:
    """Join annotations to images on `image_id`. An image gets a row for each of its categories."""
    try:
        document = json.loads(decode_text(read_within_limit(place, b'"file_name"', header=0), place))
    except ValueError as error:
        raise BadInput(f"{place} is not JSON: {error}. JSON Lines needs the ending .jsonl.") from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise BadInput(f"{place} is not COCO-style JSON: it needs images, annotations and categories.")
    try:
        names = {
            as_text(one["id"]): as_text(one.get("name", one["id"]))
            for one in document.get("categories") or []
        }
        names = distinct_names(names)
        labels = defaultdict(set)
        for one in document.get("annotations") or []:
            category = as_text(one["category_id"])
            labels[as_text(one["image_id"])].add(names.get(category, category))
        group = _group_key(document["images"], source, place)
        rows = [
            (as_text(one["file_name"]), label, as_text(one.get(group)))
            for one in document["images"]
            for label in labels.get(as_text(one["id"])) or [""]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{place} is not COCO-style JSON: an entry lacks a field or is no object ({error})."
        ) from None
    columns = {"image": "file_name", "label": "category_id"} | ({"group": group} if group else {})
    return Reading(
        pd.DataFrame(rows, columns=["image", "label", "group"]), place.parent, "COCO-style JSON", columns
    )


def _group_key(images: list[dict[str, object]], source: Source, place: StoragePath) -> str | None:
    named = source.columns.group
    wanted = [named] if named else ["rights_holder", "location"]
    found = [key for key in wanted if any(key in image for image in images)]
    if len(found) > 1:
        raise BadInput(
            f"{place}: the group could be {' or '.join(found)}. Set collection.columns.group to one."
        )
    if not found and named not in (None, "none"):
        raise BadInput(f"{place}: no image has {named!r}, which collection.columns.group names.")
    return found[0] if found else None
