"""A folder per class, perhaps under the parts of a split or under camera stations."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.levels import find_levels, folders_at, part_named
from storage.collection.readers.table import Annotations, check_row_limit
from storage.fs.paths import StoragePath
from storage.workspace.layout import OWN_FOLDERS, WORKSPACE_FILE

# Photographs that cannot be decoded, such as HEIC and camera raw, are here so that they get listed.
IMAGE_NAME = re.compile(
    r"(?is).*\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgbn]m|jp2|avif|hei[cf]|dng|cr[23]|nef|arw|raf|orf|rw2)"
    r"|(?!(readme|licen[cs]e|icon\r?)$)[^.]*[^.~#]"
)
CLUTTER = re.compile(r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information)/)")
# Stands for the images of a folder that cannot be listed, so that it is named among the excluded.
UNLISTED = "(all images)"


def is_image_name(text: str) -> bool:
    """Say whether a text ends as an image's name does."""
    return "." in text and IMAGE_NAME.fullmatch(text) is not None


def _walk(path: str, ancestors: frozenset[str]) -> Iterator[str]:
    """List files through linked folders too, which fsspec would pass over, but not round a loop of links."""
    real_path = os.path.realpath(path)
    if real_path in ancestors or not os.path.isdir(path):
        return
    try:
        names = sorted(os.listdir(path))
    except OSError:
        if not ancestors:
            raise
        names = [UNLISTED]
    for name in names:
        if not os.path.isdir(f"{path}/{name}"):
            yield f"{path}/{name}"
        elif not CLUTTER.search(f"{name}/"):
            yield from _walk(f"{path}/{name}", ancestors | {real_path})


def _longtails_own_folders(names: Sequence[str]) -> tuple[str, ...]:
    """Find the workspaces and exported models among a folder's files. The folder may be a workspace itself."""
    inner = [posixpath.dirname(name) for name in names if name.endswith((f"/{WORKSPACE_FILE}", "/MLmodel"))]
    own = [*OWN_FOLDERS, "mlflow-artifacts"] if WORKSPACE_FILE in names else []
    return tuple(f"{folder}/" for folder in (*inner, *own))


def list_images(folder: StoragePath) -> list[str]:
    """List the images at any depth, by relative path, without clutter or what Longtail has written there."""
    with folder.trying("list"):
        paths = _walk(folder.path, frozenset()) if folder.local else folder.fs.find(folder.path)
        names = [path[len(folder.path) :].lstrip("/") for path in paths]
    check_row_limit(len(names), folder)
    ours = _longtails_own_folders(names)
    images = [name for name in names if IMAGE_NAME.fullmatch(posixpath.basename(name))]
    images = [name for name in images if not CLUTTER.search(name) and not name.startswith(ours)]
    return [name.encode(errors="surrogateescape").decode(errors="replace") for name in images]


def read_folders(folder: StoragePath, source: Source) -> Annotations:
    """Label each image by the folder on its path that is at the level of the classes."""
    images = [name for name in list_images(folder) if "/" in name or "." in name]
    if not images:
        raise BadInput(f"{folder} holds no images.")
    paths = [name.split("/") for name in images]
    levels = find_levels(paths, source.level, folder)

    def folders(level: int) -> list[str]:
        return [path[level] if len(path) > level + 1 else "" for path in paths]

    table = pd.DataFrame({"image": images, "label": folders(levels.label)})
    read_as = "a folder per class"
    columns = {}
    if levels.part is not None:
        table["split"] = [part_named(name) or "unused" for name in folders(levels.part)]
        read_as += f", under {', '.join(sorted(folders_at(paths, levels.part)))}"
    if levels.station is not None:
        table["group"] = folders(levels.station)
        columns["group"] = "station folders"
    notes = (levels.note,) if levels.note else ()
    return Annotations(table, folder, read_as, columns, notes, is_listed=True)
