"""Where unlabelled images were taken. A correction that adds one of them brings its site, burst and time along."""

import time
from collections.abc import Collection, Sequence
from functools import partial

import pandas as pd

from search_spaces.hashing import digest
from storage.collection.readers.table import OTHER_GROUP
from storage.fs.links import moved_along
from storage.fs.paths import StoragePath
from storage.fs.tables import parquet_bytes, read_parquet

ORIGIN_COLUMNS = ("group", "burst", "time", "camera")
MOST_FOLDER_LEVELS = 3


def origin_columns(table: pd.DataFrame) -> list[str]:
    """Name those of a table's columns that say where its images come from."""
    return [name for name in table if name in ORIGIN_COLUMNS or name.startswith(OTHER_GROUP)]


def remember_origins(origins: pd.DataFrame, folder: StoragePath) -> None:
    """Keep a table whose `image` is each file's whole path. No earlier one is replaced."""
    known = origins[(origins.drop(columns="image") != "").any(axis=1)]
    if known.empty:
        return
    data = parquet_bytes(known.assign(noted_in=folder.url))
    ending = f"-{digest(data)[:16]}.parquet"
    if not any(name.endswith(ending) for name in folder.names()):
        (folder / f"{time.time_ns()}{ending}").write(data)


def recall_origins(images: Collection[str], folders: Sequence[StoragePath]) -> pd.DataFrame:
    """Return the latest that these folders know of some files, indexed by their whole paths."""
    files = {
        name: folder / name for folder in folders for name in folder.names() if name.endswith(".parquet")
    }
    tables = [pd.DataFrame({"image": pd.Series(dtype=str)})]
    for _, file in sorted(files.items()):
        table = read_parquet(file)
        noted_in = table.pop("noted_in").iloc[0] if "noted_in" in table else file.parent.url
        tables.append(table[table["image"].isin(images)])
        if noted_in != file.parent.url:  # the images may have moved along with the workspace
            moved = table["image"].map(partial(moved_along, then=StoragePath(noted_in), now=file.parent))
            tables.append(table.assign(image=moved)[moved.isin(images)])
    return pd.concat(tables).drop_duplicates("image", keep="last").fillna("").astype(str).set_index("image")


def groups_by_folder(images: pd.Series, groups: pd.Series) -> pd.Series:
    """Give images their groups by their folders, if the folders at some level bear the names of known groups."""
    known = set(groups.str.casefold()) - {""}
    for level in range(1, 1 + MOST_FOLDER_LEVELS):
        folders = images.str.extract(f"([^/]*)(?:/[^/]*){{{level}}}$", expand=False).fillna("")
        if folders.str.casefold().isin(known).any():
            return folders
    return pd.Series("", images.index, dtype=str)
