"""A Darwin Core archive, zipped or unpacked. Its images are URLs."""

import csv
import io
import zipfile
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.group_columns import given_groups
from storage.collection.readers.sheets import only_pictures
from storage.collection.readers.table import (
    RANKS,
    Annotations,
    check_row_limit,
    read_within_limit,
    refuse_repeated_ids,
)
from storage.fs.paths import StoragePath

IMAGE_TERMS = ("accessURI", "identifier")
MEDIA_ROW_TYPES = ("Multimedia", "Image")
# The column on which the tables of an archive are joined
KEY = "gbifID"


def read_darwin_core(path: StoragePath, source: Source) -> Annotations:
    """Join the media to the occurrences, and keep the still images."""
    occurrences, media = _read_tables(path)
    named = source.columns
    label = named.label or ("species" if "species" in occurrences else "scientificName")
    image_column = named.image or next((term for term in IMAGE_TERMS if term in media), "identifier")
    _require_columns(path, "occurrence.txt", occurrences, [KEY, label])
    _require_columns(path, "multimedia.txt", media, [KEY, image_column])
    others: dict[str, int] = {}
    if "type" in media:
        pictures, others = only_pictures(media["type"], {"stillimage", "image", ""})
        media = media[pictures]
    groups = given_groups(occurrences, path, source, "recordedBy" if "recordedBy" in occurrences else None)
    about = pd.DataFrame(
        {KEY: occurrences[KEY], "label": occurrences[label], **groups.texts}
    ).drop_duplicates()
    refuse_repeated_ids(about[KEY], "occurrence ids", path)
    about = about.join(occurrences.filter(RANKS)).set_index(KEY)
    table = pd.DataFrame({"image": media[image_column], KEY: media[KEY]}).join(about, on=KEY)
    table = table.drop(columns=KEY).fillna("")
    columns = {"image": image_column, "label": label} | ({"group": groups.header} if groups.header else {})
    return Annotations(table, path.folder(), "a Darwin Core archive", columns, rows_left_out=others)


def _require_columns(path: StoragePath, name: str, table: pd.DataFrame, headers: list[str]) -> None:
    for header in headers:
        if header not in table:
            raise BadInput(
                f"{path}: {name} has no column {header}. It must be as meta.xml describes it, or as GBIF writes "
                "it: tab-separated, unquoted, with the headers on its first line."
            )


def _read_tables(path: StoragePath) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the occurrences and the media: as `meta.xml` describes them, or else as GBIF names them."""
    try:
        meta = _read_file(path, "meta.xml")
        archive = ElementTree.fromstring(meta) if meta else ElementTree.Element("archive")
        core = archive.find("{*}core")
        if core is None:
            return _read_as_gbif_writes(path, "occurrence.txt"), _read_as_gbif_writes(path, "multimedia.txt")
        extensions = [
            part
            for part in archive.findall("{*}extension")
            if part.get("rowType", "").endswith(MEDIA_ROW_TYPES)
        ]
        if extensions:
            media = pd.concat(
                [_with_one_link(_read_as_described(path, part)) for part in extensions], ignore_index=True
            )
            return _read_as_described(path, core), media.fillna("")
        occurrences = _read_as_described(path, core)
        if "associatedMedia" in occurrences:  # where links stood before there were extensions for them
            links = occurrences["associatedMedia"].str.split(r"\s*[|;]\s*", regex=True)
            media = occurrences[[KEY]].assign(identifier=links).explode("identifier", ignore_index=True)
            return occurrences, media[media["identifier"] != ""].astype(str)
    except (ValueError, LookupError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise BadInput(f"{path} cannot be read as a Darwin Core archive: {error}") from None
    raise BadInput(f"{path} lists no images. Download the archive with its multimedia extension.")


def _with_one_link(media: pd.DataFrame) -> pd.DataFrame:
    """Audubon Core has the link in `accessURI`, and the simpler extensions in `identifier`."""
    return (
        media
        if "accessURI" in media or "identifier" not in media
        else media.assign(accessURI=media["identifier"])
    )


def _read_file(path: StoragePath, name: str) -> bytes | None:
    with suppress(KeyError, FileNotFoundError):
        if path.ending != "zip":
            return read_within_limit(path.folder() / name)
        with path.open() as file, zipfile.ZipFile(file) as archive:
            check_row_limit(sum(1 for _ in archive.open(name)) - 1, path)
            return archive.read(name)
    return None


def _parse(path: StoragePath, name: str, encoding: str = "utf-8", **dialect: Any) -> pd.DataFrame:
    data = _read_file(path, name)
    if data is None:
        raise BadInput(f"{path} has no {name}, so it is no Darwin Core archive. Unpack any other zip.")
    return pd.read_csv(
        io.BytesIO(data), encoding=encoding, dtype=str, na_filter=False, index_col=False, **dialect
    )


def _read_as_gbif_writes(path: StoragePath, name: str) -> pd.DataFrame:
    # GBIF quotes nothing, so a quotation mark in a remark is only text.
    return _parse(path, name, sep="\t", quoting=csv.QUOTE_NONE)


def _read_as_described(path: StoragePath, description: ElementTree.Element) -> pd.DataFrame:
    """Name a table's columns by the last part of their terms. The defaults are the standard's."""
    quote = description.get("fieldsEnclosedBy", '"')
    dialect: dict[str, Any] = {
        "encoding": description.get("encoding", "utf-8"),
        "sep": description.get("fieldsTerminatedBy", ",").replace("\\t", "\t"),
        "quotechar": quote or '"',
        "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        "skiprows": int(description.get("ignoreHeaderLines", "0")),
    }
    names = [(location.text or "").strip() for location in description.findall("{*}files/{*}location")]
    cells = pd.concat([_parse(path, name, header=None, **dialect) for name in names], ignore_index=True)
    columns = {}
    for element in description:
        tag = element.tag.rpartition("}")[2]
        term = KEY if tag in ("id", "coreid") else element.get("term", "").rpartition("/")[2]
        if term and term not in columns:
            index = element.get("index")
            default = element.get("default", "")
            columns[term] = default if index is None else cells[int(index)].replace("", default)
    return pd.DataFrame(columns, index=cells.index)
