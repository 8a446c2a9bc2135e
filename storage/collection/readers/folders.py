"""A folder per class, perhaps under `train/`, `val/` and `test/`."""

import os
import posixpath
import re
from collections.abc import Iterator

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.table import Annotations, check_row_limit
from storage.fs.paths import StoragePath

# Photographs that cannot be decoded, such as HEIC and camera raw, are here so that they get listed.
IMAGE_NAME = re.compile(
    r"(?i).*\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgbn]m|jp2|avif|hei[cf]|dng|cr[23]|nef|arw|raf|orf|rw2)"
    r"|(?!(readme|licen[cs]e|icon\r?)$)[^.]*[^.~#]"
)
CLUTTER = re.compile(r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information)/)")
TRAIN_NAMES = {"train", "training"}
PART_NAMES = TRAIN_NAMES | {"val", "valid", "validation", "test", "testing"}


def _walk(path: str, ancestors: frozenset[str]) -> Iterator[str]:
    """List files through linked folders too, which fsspec would pass over, but not round a loop of links."""
    real_path = os.path.realpath(path)
    if real_path in ancestors or not os.path.isdir(path):
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield f"{path}/{entry.name}"
        elif not CLUTTER.search(f"{entry.name}/"):
            yield from _walk(f"{path}/{entry.name}", ancestors | {real_path})


def list_images(folder: StoragePath) -> list[str]:
    """List the images at any depth, by relative path, without clutter or Longtail's own workspaces."""
    with folder.trying("list"):
        paths = _walk(folder.path, frozenset()) if folder.local else folder.fs.find(folder.path)
        names = [path[len(folder.path) :].lstrip("/") for path in paths]
    check_row_limit(len(names), folder)
    workspaces = tuple(
        name.removesuffix("workspace.json") for name in names if name.endswith("/workspace.json")
    )
    images = [name for name in names if IMAGE_NAME.fullmatch(posixpath.basename(name))]
    images = [name for name in images if not CLUTTER.search(name) and not name.startswith(workspaces)]
    return [name.encode(errors="replace").decode() for name in images]


def read_folders(folder: StoragePath, source: Source) -> Annotations:
    """Label each image by the first folder on its path, or by the second if the first names a part."""
    images = [name for name in list_images(folder) if "/" in name or "." in name]
    if not images:
        raise BadInput(f"{folder} holds no images.")
    paths = [name.split("/") for name in images]
    top_folders = sorted({path[0] for path in paths if len(path) > 1})
    not_parts = [name for name in top_folders if name.lower() not in PART_NAMES]
    has_train = any(name.lower() in TRAIN_NAMES for name in top_folders)
    is_split = has_train and not not_parts
    if not_parts and any(len(path) > 2 and path[0].lower() in TRAIN_NAMES for path in paths):
        raise BadInput(
            f"{folder} has a train folder beside others ({', '.join(not_parts[:5])}), so it could be a split or a "
            "class. Name the parts with collection.train, collection.val and collection.test, or rename the class."
        )
    class_level = 1 if is_split else 0
    labels = [path[class_level] if len(path) > class_level + 1 else "" for path in paths]
    table = pd.DataFrame({"image": images, "label": labels})
    if not is_split:
        return Annotations(table, folder, "a folder per class")
    table["split"] = [path[0] if len(path) > 1 else "unused" for path in paths]
    return Annotations(table, folder, f"a folder per class, under {', '.join(top_folders)}")
