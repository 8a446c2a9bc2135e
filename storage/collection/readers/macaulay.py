"""An export from eBird's Macaulay Library, whose files are named by catalogue number."""

import posixpath
import re

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.group_columns import given_groups
from storage.collection.readers.listing import list_images
from storage.collection.readers.sheets import header_key, only_pictures
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath

CATALOG_HEADER = "mlcatalognumber"


def read_export(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Keep the photographs, and find each one's file under the images' root."""
    headers = {header_key(header): header for header in sheet.columns}

    def columns_for(role: str, *usual: str) -> list[str]:
        named = getattr(source.columns, role)
        if named and named != "none" and header_key(named) not in headers:
            raise BadInput(f"{path} has no column {named!r}, which collection.columns.{role} names.")
        wanted = (header_key(named),) if named else usual
        return [headers[name] for name in wanted if name in headers]

    numbers = columns_for("image", CATALOG_HEADER)
    labels = columns_for("label", "parentspecies", "commonname", "scientificname", "species")
    if not (numbers and labels):
        raise BadInput(f"{path} is not a Macaulay Library export: it needs ML Catalog Number and a species.")
    others: dict[str, int] = {}
    if "format" in headers:
        pictures, others = only_pictures(sheet[headers["format"]], {"photo"})
        sheet = sheet[pictures]
    label = sheet[labels[0]].str.strip()
    for fallback in labels[1:]:
        label = label.where(label != "", sheet[fallback].str.strip())
    root = StoragePath(source.images_root) if source.images_root else path.parent
    files = {_catalog_number(posixpath.basename(name)): name for name in reversed(list_images(root))}
    images = [files.get(number, f"{number}.jpg") for number in map(_catalog_number, sheet[numbers[0]])]
    groups = given_groups(sheet, path, source, headers.get("recordist"))
    table = pd.DataFrame({"image": images, "label": label, **groups.texts})
    columns = {"image": numbers[0], "label": ", else ".join(labels)}
    columns |= {"group": groups.header} if groups.header else {}
    return Annotations(table, root, "a Macaulay Library export", columns, rows_left_out=others)


def _catalog_number(name: str) -> str:
    """Take the number from `ML123.jpg` or `123`, but not from a spreadsheet's `1.23E+8`."""
    match = re.match(r"(?i)\s*(?:ML)?(\d+)(?!\w|[.,]\d+E)", name)
    return match[1] if match else name
