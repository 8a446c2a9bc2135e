"""Parquet files that hold their images' bytes, as Hugging Face writes them."""

import json
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from search_spaces.hashing import digest
from storage.collection.readers.listing import IMAGE_NAME
from storage.collection.readers.sheets import read_sheet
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
