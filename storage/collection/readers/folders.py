"""A folder per class, perhaps under `train/`, `val/` and `test/`."""

import os
import posixpath
import re
from collections.abc import Iterator

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.reading import Reading, check_rows
from storage.fs.paths import StoragePath

# Photographs that cannot be decoded, such as HEIC and camera raw, are here so that they get listed.
IMAGE_NAME = re.compile(
    r"(?i).*\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgbn]m|jp2|avif|hei[cf]|dng|cr[23]|nef|arw|raf|orf|rw2)"
    r"|(?!(readme|licen[cs]e|icon\r?)$)[^.]*[^.~#]"
)
CLUTTER = re.compile(r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information)/)")
PART_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def _walk(path: str, above: frozenset[str]) -> Iterator[str]:
    """List files through linked folders too, which fsspec would pass over, but not round a loop of links."""
    if (real := os.path.realpath(path)) not in above and os.path.isdir(path):
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if not entry.is_dir():
                yield f"{path}/{entry.name}"
            elif not CLUTTER.search(f"{entry.name}/"):
                yield from _walk(f"{path}/{entry.name}", above | {real})


def list_images(folder: StoragePath) -> list[str]:
    """List the images at any depth, by relative path, without clutter or Longtail's own workspaces."""
    with folder.trying("list"):
        paths = _walk(folder.path, frozenset()) if folder.local else folder.fs.find(folder.path)
        names = [path[len(folder.path) :].lstrip("/") for path in paths]
    check_rows(len(names), folder)
    workspaces = tuple(
        name.removesuffix("workspace.json") for name in names if name.endswith("/workspace.json")
    )
    return [
        name.encode(errors="replace").decode()
        for name in names
        if IMAGE_NAME.fullmatch(posixpath.basename(name))
        and not (CLUTTER.search(name) or name.startswith(workspaces))
    ]


def read_folders(folder: StoragePath, source: Source) -> Reading:
    """Label each image by the first folder on its path."""
    images = [name for name in list_images(folder) if "/" in name or "." in name]
    if not images:
        raise BadInput(f"{folder} holds no images.")
    tops = {name.partition("/")[0] for name in images if "/" in name}
    parted = {top.lower() for top in tops} <= PART_NAMES and any(
        top.lower().startswith("train") for top in tops
    )
    paths = [name.split("/") for name in images]
    table = pd.DataFrame({"image": images})
    if not parted and any(len(path) > 2 and path[0].lower() in ("train", "training") for path in paths):
        others = ", ".join(sorted(top for top in tops if top.lower() not in PART_NAMES)[:5])
        raise BadInput(
            f"{folder} has a train folder beside others ({others}), so it could be a split or a class. "
            "Name the parts with collection.train, collection.val and collection.test, or rename the class."
        )
    depth = int(parted)
    table["label"] = [path[depth] if len(path) > depth + 1 else "" for path in paths]
    if parted:
        table["split"] = [path[0] if len(path) > 1 else "unused" for path in paths]
    return Reading(
        table, folder, "a folder per class" + (f", under {', '.join(sorted(tops))}" if parted else "")
    )
