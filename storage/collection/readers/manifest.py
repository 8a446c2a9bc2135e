"""A manifest: a table with a row for each image. The exports of some programs are known by their headers."""

import json
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from search_spaces.config.study import Source
from search_spaces.hashing import digest
from storage.collection.readers import exports
from storage.collection.readers.columns import (
    USUAL_HEADERS,
    accepted_headers,
    count_usual_headers,
    take_columns,
)
from storage.collection.readers.listing import IMAGE_NAME, is_image_name
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath, user_cache

ROWS_PER_BATCH = 256


def _image_column(schema: pa.Schema) -> str | None:
    for field in schema:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return str(field.name)
    return None


def has_embedded_images(path: StoragePath) -> bool:
    """Say whether a file is Parquet with a column of pictures."""
    if path.ending not in ("parquet", "pq"):
        return False
    with suppress(pa.ArrowException), path.open() as file:
        return _image_column(pq.read_schema(file)) is not None
    return False


def unpack_images(path: StoragePath) -> pd.DataFrame:
    """Write the images into this user's cache, named by their bytes. Return the table, with their paths as `image`."""
    folder = user_cache() / "unpacked"
    folder.mkdir(parents=True, exist_ok=True)
    images = []
    with path.open() as file:
        parquet = pq.ParquetFile(file)
        column = _image_column(parquet.schema_arrow)
        for batch in parquet.iter_batches(ROWS_PER_BATCH, columns=[column]):
            images += [_unpack(entry or {}, folder, path) for entry in batch.column(0).to_pylist()]
        metadata = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    sheet = read_sheet(path, lambda cells: 0)
    for name, feature in metadata.get("info", {}).get("features", {}).items():
        if name in sheet and "names" in feature:  # class numbers, of which -1 means none
            names = {str(number): label for number, label in enumerate(feature["names"])}
            sheet[name] = sheet[name].map(names).fillna("")
    return pd.concat([pd.DataFrame({"image": images}), sheet.drop(columns="image", errors="ignore")], axis=1)


def _unpack(entry: dict[str, Any], folder: Path, parquet: StoragePath) -> str:
    name = entry.get("path") or ""
    if not entry.get("bytes"):
        return (parquet.parent / name).url if name else ""
    ending = posixpath.splitext(name)[1] if IMAGE_NAME.fullmatch(name) else ""
    file = StoragePath((folder / f"{digest(entry['bytes'])}{ending}").as_posix())
    if not file.exists():
        file.write(entry["bytes"])
    return file.url


class ExportFormat(NamedTuple):
    """A program's export: the headers that give it away, and its reader."""

    headers: set[str]
    read: Callable[[pd.DataFrame, StoragePath, Source], Annotations]


EXPORTS = [
    ExportFormat({"deploymentid", "location", "genus", "species"}, exports.read_wildlife_insights),
    ExportFormat({"imageurl", "scientificname", "userid"}, exports.read_inaturalist),
    ExportFormat({"imageurl", "scientificname", "userlogin"}, exports.read_inaturalist),
    ExportFormat({"imgfilename", "objectannotationcategory"}, exports.read_ecotaxa),
    ExportFormat({"file", "relativepath"}, exports.read_timelapse),
]


def read_manifest(path: StoragePath, source: Source) -> Annotations:
    """Take the columns that `collection.columns` names, or else those with the usual names."""

    def header_score(cells: Iterable[str]) -> int:
        has_catalog_number = exports.CATALOG_HEADER in map(header_key, cells)
        return count_usual_headers(cells, source.columns) + 2 * has_catalog_number

    if has_embedded_images(path):
        return take_columns(
            unpack_images(path), path, source, "Parquet with its images inside", {"image": "image"}
        )
    return read_rows(read_sheet(path, header_score), path, source)


def read_rows(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Read a table of text as a known program's export, or else by its columns."""
    words = sheet.columns[0].split() if len(sheet.columns) == 1 else []
    if len(words) > 1 and is_image_name(words[0]):  # columns that only spaces separate
        cells = sheet.iloc[:, 0].str.split(n=len(words) - 1, expand=True).reindex(columns=range(len(words)))
        sheet = cells.fillna("").astype(str).set_axis(words, axis=1)
    keys = {header_key(header) for header in sheet.columns}
    named_by_catalog = exports.CATALOG_HEADER in keys and not source.columns.image
    if source.form == "macaulay" or (named_by_catalog and not source.form):
        return exports.read_macaulay(sheet, path, source)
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
        raise UnclearReading(
            f"{path} has no header, and the label could be column {' or '.join(others)}.",
            [Proposal({"columns.label": number}) for number in others],
            "A header row would name its groups too.",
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
