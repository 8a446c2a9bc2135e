"""A Darwin Core archive from GBIF or iNaturalist, zipped or unpacked. Its images are URLs."""

import csv
import io
import zipfile

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.sheets import only_pictures
from storage.collection.readers.table import Annotations, check_row_limit, read_within_limit
from storage.fs.paths import StoragePath, decode_text


def read_darwin_core(path: StoragePath, source: Source) -> Annotations:
    """Join `multimedia.txt` to `occurrence.txt` on `gbifID`, and keep the still images."""
    media = _read_table(path, "multimedia.txt")
    occurrences = _read_table(path, "occurrence.txt")
    named = source.columns
    label = named.label or ("species" if "species" in occurrences else "scientificName")
    group = named.group or ("recordedBy" if "recordedBy" in occurrences else "none")
    occurrence_columns = {"label": label} if group == "none" else {"label": label, "group": group}
    image_column = named.image or "identifier"
    _require_columns(path, "occurrence.txt", occurrences, ["gbifID", *occurrence_columns.values()])
    _require_columns(path, "multimedia.txt", media, ["gbifID", image_column])
    notes: tuple[str, ...] = ()
    if "type" in media:
        pictures, notes = only_pictures(media["type"], {"stillimage", "image", ""})
        media = media[pictures]
    by_id = occurrences.drop_duplicates("gbifID").set_index("gbifID")
    joined = {role: media["gbifID"].map(by_id[header]) for role, header in occurrence_columns.items()}
    table = pd.DataFrame({"image": media[image_column], **joined}).fillna("")
    columns = {"image": image_column, **occurrence_columns}
    return Annotations(table, path.folder(), "a Darwin Core archive", columns, notes)


def _require_columns(path: StoragePath, name: str, table: pd.DataFrame, headers: list[str]) -> None:
    for header in headers:
        if header not in table:
            raise BadInput(
                f"{path}: {name} has no column {header}. "
                "It must be as GBIF writes it: tab-separated, unquoted, with the headers on its first line."
            )


def _read_table(path: StoragePath, name: str) -> pd.DataFrame:
    try:
        if path.name.lower().endswith(".zip"):
            with path.open() as file, zipfile.ZipFile(file) as archive:
                check_row_limit(sum(1 for _ in archive.open(name)) - 1, path)
                data = archive.read(name)
        else:
            data = read_within_limit(path.folder() / name)
        # GBIF quotes nothing, so a quotation mark in a remark is only text.
        text = io.StringIO(decode_text(data, path))
        return pd.read_csv(
            text, sep="\t", dtype=str, na_filter=False, quoting=csv.QUOTE_NONE, index_col=False
        )
    except (KeyError, FileNotFoundError):
        raise BadInput(
            f"{path} has no {name}, so it is no Darwin Core archive. Unpack any other zip."
        ) from None
    except (ValueError, zipfile.BadZipFile) as error:
        raise BadInput(f"{path}: {name} cannot be read: {error}") from None
