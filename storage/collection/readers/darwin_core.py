"""A Darwin Core archive from GBIF or iNaturalist, zipped or unpacked. Its images are URLs."""

import csv
import io
import zipfile

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.reading import Reading, check_rows, read_within_limit
from storage.collection.readers.sheets import only_pictures
from storage.fs.paths import StoragePath, decode_text


def read_darwin_core(place: StoragePath, source: Source) -> Reading:
    """Join `multimedia.txt` to `occurrence.txt` on `gbifID`, and keep the still images."""
    media, occurrences = (_table(place, name) for name in ("multimedia.txt", "occurrence.txt"))
    named = source.columns
    label = named.label or ("species" if "species" in occurrences else "scientificName")
    group = named.group or ("recordedBy" if "recordedBy" in occurrences else "none")
    columns = {"image": named.image or "identifier", "label": label} | (
        {} if group == "none" else {"group": group}
    )
    for role, header in [("id", "gbifID"), ("image", "gbifID"), *columns.items()]:
        if header not in (media if role == "image" else occurrences):
            raise BadInput(
                f"{place}: {'multimedia' if role == 'image' else 'occurrence'}.txt has no column {header}. "
                "It must be as GBIF writes it: tab-separated, unquoted, with the headers on its first line."
            )
    notes: tuple[str, ...] = ()
    if "type" in media:
        pictures, notes = only_pictures(media["type"], {"stillimage", "image", ""})
        media = media[pictures]
    by_id = occurrences.drop_duplicates("gbifID").set_index("gbifID")
    joined = {role: media["gbifID"].map(by_id[header]) for role, header in columns.items() if role != "image"}
    table = pd.DataFrame({"image": media[columns["image"]], **joined}).fillna("")
    root = place if place.kind() == "directory" else place.parent
    return Reading(table, root, "a Darwin Core archive", columns, notes)


def _table(place: StoragePath, name: str) -> pd.DataFrame:
    try:
        if place.name.lower().endswith(".zip"):
            with place.open() as file, zipfile.ZipFile(file) as archive:
                check_rows(sum(1 for _ in archive.open(name)) - 1, place)
                data = archive.read(name)
        else:
            data = read_within_limit((place if place.kind() == "directory" else place.parent) / name)
        # GBIF quotes nothing, so a quotation mark in a remark is only text.
        text = io.StringIO(decode_text(data, place))
        return pd.read_csv(
            text, sep="\t", dtype=str, na_filter=False, quoting=csv.QUOTE_NONE, index_col=False
        )
    except (KeyError, FileNotFoundError):
        raise BadInput(
            f"{place} has no {name}, so it is no Darwin Core archive. Unpack any other zip."
        ) from None
    except (ValueError, zipfile.BadZipFile) as error:
        raise BadInput(f"{place}: {name} cannot be read: {error}") from None
