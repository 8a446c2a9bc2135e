"""A manifest: a table with a row for each image. The exports of some programs are known by their headers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers import exports, macaulay
from storage.collection.readers.columns import (
    USUAL_HEADERS,
    accepted_headers,
    count_usual_headers,
    take_columns,
)
from storage.collection.readers.embedded import has_embedded_images, unpack_images
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath


class Export(NamedTuple):
    """A program's export: the headers that give it away, and its reader."""

    headers: set[str]
    read: Callable[[pd.DataFrame, StoragePath, Source], Annotations]


EXPORTS = [
    Export({"deploymentid", "location", "genus", "species"}, exports.read_wildlife_insights),
    Export({"imageurl", "scientificname", "userid"}, exports.read_inaturalist),
    Export({"imageurl", "scientificname", "userlogin"}, exports.read_inaturalist),
    Export({"imgfilename", "objectannotationcategory"}, exports.read_ecotaxa),
    Export({"file", "relativepath"}, exports.read_timelapse),
]


def read_manifest(path: StoragePath, source: Source) -> Annotations:
    """Take the columns that `collection.columns` names, or else those with the usual names."""

    def header_score(cells: Iterable[str]) -> int:
        has_catalog_number = macaulay.CATALOG_HEADER in map(header_key, cells)
        return count_usual_headers(cells, source.columns) + 2 * has_catalog_number

    if has_embedded_images(path):
        return take_columns(
            unpack_images(path), path, source, "Parquet with its images inside", {"image": "image"}
        )
    sheet = read_sheet(path, header_score)
    keys = {header_key(header) for header in sheet.columns}
    named_by_catalog = macaulay.CATALOG_HEADER in keys and not source.columns.image
    if source.form == "macaulay" or (named_by_catalog and not source.form):
        return macaulay.read_export(sheet, path, source)
    for export in EXPORTS:
        if export.headers <= keys and not source.form:
            return export.read(sheet, path, source)
    if _lacks_header(sheet) and not keys & set(USUAL_HEADERS["image"].split()):
        return _read_without_header(sheet, path, source)
    has_label_column = source.columns.label or keys & accepted_headers("label", source.columns)
    if not has_label_column and _one_hot_headers(sheet):
        return _read_one_hot(sheet, path, source)
    return take_columns(sheet, path, source, "a manifest", {})


def _lacks_header(sheet: pd.DataFrame) -> bool:
    return any(is_image_name(header) for header in sheet.columns)


def _read_without_header(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Number the columns from 1. Of two, one is the image and the other the label."""
    first_row = list(sheet.columns)
    numbers = [str(number) for number in range(1, len(first_row) + 1)]
    rows = pd.concat(
        [pd.DataFrame([first_row], columns=numbers), sheet.set_axis(numbers, axis=1)], ignore_index=True
    )
    image = next(number for number, cell in zip(numbers, first_row, strict=True) if is_image_name(cell))
    others = [number for number in numbers if number != image and (rows[number] != "").any()]
    if len(others) > 1 and not source.columns.label:
        raise BadInput(
            f"{path} has no header, and the label could be column {' or '.join(others)}. "
            "Add a header row, or set collection.columns.label and collection.columns.group to their numbers."
        )
    known = {"image": image, "label": others[0] if others else None}
    return take_columns(rows, path, source, "a manifest without a header", known)


def _one_hot_headers(sheet: pd.DataFrame) -> list[str]:
    """List the columns of 0 and 1, if all but one are such, as in Roboflow's `_classes.csv`."""
    if sheet.columns.has_duplicates:
        return []
    flags = [
        header
        for header in sheet.columns
        if sheet[header].str.strip().isin(["0", "1", "0.0", "1.0", ""]).all()
    ]
    return flags if len(flags) >= 2 and len(flags) == len(sheet.columns) - 1 else []


def _read_one_hot(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Give an image a row for each of its ones, or a row without a label."""
    classes = _one_hot_headers(sheet)
    (image,) = (header for header in sheet.columns if header not in classes)
    is_set = sheet[classes].apply(lambda column: column.str.strip().str.startswith("1")).to_numpy()
    rows, columns = is_set.nonzero()
    labelled = pd.DataFrame(
        {image: sheet[image].to_numpy()[rows], "0 and 1 columns": [classes[index] for index in columns]}
    )
    table = pd.concat([labelled, sheet.loc[~is_set.any(axis=1), [image]]], ignore_index=True).fillna("")
    return take_columns(table, path, source, "a manifest", {"image": image, "label": "0 and 1 columns"})
