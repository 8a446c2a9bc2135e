"""An export from eBird's Macaulay Library, whose files are named by catalogue number."""

import posixpath
import re

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.folders import list_images
from storage.collection.readers.reading import Reading
from storage.collection.readers.sheets import only_pictures, plain
from storage.fs.paths import StoragePath

CATALOG = "mlcatalognumber"


def read_export(sheet: pd.DataFrame, place: StoragePath, source: Source) -> Reading:
    """Keep the photographs, and find each one's file under the images' root."""
    headers = {plain(header): header for header in sheet.columns}

    def first(role: str, *usual: str) -> list[str]:
        named = getattr(source.columns, role)
        if named and named != "none" and plain(named) not in headers:
            raise BadInput(f"{place} has no column {named!r}, which collection.columns.{role} names.")
        return [headers[name] for name in ([plain(named)] if named else usual) if name in headers]

    numbers = first("image", CATALOG)
    labels = first("label", "parentspecies", "commonname", "scientificname", "species")
    groups = first("group", "recordist")
    if not (numbers and labels):
        raise BadInput(f"{place} is not a Macaulay Library export: it needs ML Catalog Number and a species.")
    notes: tuple[str, ...] = ()
    if "format" in headers:
        pictures, notes = only_pictures(sheet[headers["format"]], {"photo"})
        sheet = sheet[pictures]
    label = sheet[labels[0]].str.strip()
    for fallback in labels[1:]:
        label = label.where(label != "", sheet[fallback].str.strip())
    root = StoragePath(source.images_root) if source.images_root else place.parent
    files = {_number(posixpath.basename(name)): name for name in reversed(list_images(root))}
    images = [files.get(number, f"{number}.jpg") for number in map(_number, sheet[numbers[0]])]
    table = pd.DataFrame({"image": images, "label": label, "group": sheet[groups[0]] if groups else ""})
    columns = {"image": numbers[0], "label": ", else ".join(labels)} | (
        {"group": groups[0]} if groups else {}
    )
    return Reading(table, root, "a Macaulay Library export", columns, notes)


def _number(name: str) -> str:
    match = re.match(r"(?i)\s*(?:ML)?(\d+)(?!\w|[.,]\d+E)", name)
    return match[1] if match else name
