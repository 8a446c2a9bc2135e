"""The files under a folder: its images, and whatever may be annotations."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import pandas as pd

from storage.collection.readers.table import check_row_limit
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


_listings: ContextVar[dict[StoragePath, list[str]] | None] = ContextVar("listings", default=None)


@contextmanager
def listing_once() -> Iterator[None]:
    """Meanwhile list no folder twice, however many readings of it are tried."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def list_files(folder: StoragePath) -> list[str]:
    """List the files at any depth, by relative path, without clutter or what Longtail has written there."""
    known = _listings.get()
    if known and folder in known:
        return known[folder]
    with folder.trying("list"):
        paths = _walk(folder.path, frozenset()) if folder.local else folder.fs.find(folder.path)
        start = len(folder.path)
        names = [path[start:].lstrip("/") for path in paths]
    check_row_limit(len(names), folder)
    ours = _longtails_own_folders(names)
    names = [name for name in names if not CLUTTER.search(name) and not name.startswith(ours)]
    names = [name.encode(errors="surrogateescape").decode(errors="replace") for name in names]
    if known is not None:
        known[folder] = names
    return names


def list_images(folder: StoragePath) -> list[str]:
    """List those files that may be images."""
    return [name for name in list_files(folder) if IMAGE_NAME.fullmatch(posixpath.basename(name))]


def is_excluded(names: pd.Series, patterns: Sequence[str]) -> pd.Series:
    """Mark the paths that `collection.exclude` matches: as a whole, by their end, or by a folder on the way."""
    if not patterns:
        return pd.Series(False, names.index)
    plain = [
        pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").strip("/") for pattern in patterns
    ]
    forms = [
        f"{before}{pattern}{after}" for pattern in plain for before in ("", "*/") for after in ("", "/*")
    ]
    return names.map(re.compile("|".join(map(fnmatch.translate, forms))).match).notna()
