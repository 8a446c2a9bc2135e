"""Finding the files that a table names, when it leaves out their folder or their ending."""

import posixpath
import re
from contextlib import suppress

import pandas as pd

from search_spaces.errors import BadInput
from storage.collection.readers.folders import CLUTTER, is_image_name, list_images
from storage.collection.readers.levels import part_named
from storage.fs.paths import StorageError, StoragePath, is_url

ENDINGS = ("", ".jpg", ".jpeg", ".png", ".JPG", ".JPEG", ".PNG", ".tif", ".tiff", ".webp", ".bmp")
SAMPLE_SIZE = 5
MOST_FOLDERS = 100


def sample_of(values: pd.Series) -> list[str]:
    """Take a few paths from all over a column."""
    spread = values.iloc[:: max(1, len(values) // SAMPLE_SIZE)].astype(str).str.strip()
    return [value.replace("\\", "/").removeprefix("file://") for value in spread if value][: SAMPLE_SIZE + 1]


def _is_file(folder: StoragePath, name: str) -> bool:
    return not is_url(name) and "\0" not in name and (folder / name).is_file()


def _subfolders(root: StoragePath) -> list[str]:
    """List the folders one and two levels down, up to a limit."""

    def inside(prefix: str) -> list[str]:
        names = (root / prefix).names() if (root / prefix).is_folder() else []
        return [
            f"{prefix}{name}/"
            for name in names[:MOST_FOLDERS]
            if "." not in name and not CLUTTER.search(f"{name}/")
        ]

    with suppress(StorageError):
        first = [prefix for prefix in inside("") if (root / prefix).is_folder()]
        second = [inner for prefix in first for inner in inside(prefix)] if root.local else []
        return first + second[:MOST_FOLDERS]
    return []


def folders_that_hold(values: pd.Series, root: StoragePath) -> list[str]:
    """List the folders, from `root`, in which most of these names are files, if need be with an ending added."""
    sample = sample_of(values)
    if root.on_the_web or not sample or is_url(sample[0]):
        return []
    endings = ENDINGS if any("." not in posixpath.basename(name) for name in sample) else ("",)

    def share_found(prefix: str) -> float:
        found = [any(_is_file(root / prefix, name + ending) for ending in endings) for name in sample]
        return sum(found) / len(found)

    if share_found(""):
        return [""]
    return [prefix for prefix in _subfolders(root) if share_found(prefix) > 0.5]


def holds_images(values: pd.Series, root: StoragePath) -> bool:
    """Say whether a column's values find image files, or are links that end as an image's name does."""
    sample = sample_of(values)
    if sample and is_url(sample[0]):
        return any(is_image_name(_name_in_link(link)) for link in sample)
    return bool(folders_that_hold(values, root))


def _name_in_link(link: str) -> str:
    return posixpath.basename(link.partition("?")[0])


def locate_images(values: pd.Series, root: StoragePath, table_file: StoragePath) -> pd.Series:
    """Complete a table's image paths. Those that find no file anywhere stay as they are."""
    folders = folders_that_hold(values, root)
    if len(folders) > 1:  # as when train/ and test/ both count their images from 1
        parts = set(filter(None, map(part_named, re.split(r"[\W_]", table_file.name))))
        folders = [
            name for name in folders if parts.intersection(map(part_named, name.split("/")))
        ] or folders
    if len(folders) > 1:
        raise BadInput(
            f"The images of {table_file} could be those in {' or '.join(folders[:4])}. "
            "Set collection.images_root to one of them."
        )
    if not folders:
        return values
    (prefix,) = folders
    if any(_is_file(root / prefix, name) for name in sample_of(values)):
        return values.mask(values != "", prefix + values) if prefix else values
    by_stem = {posixpath.splitext(name)[0]: name for name in reversed(list_images(root / prefix))}
    files = values.str.replace("\\", "/", regex=False).map(by_stem).fillna(values).astype(str)
    return files.mask(values != "", prefix + files)
