"""Tables that name a collection's images from outside it, such as corrections and copies."""

import filecmp
import os
import posixpath
import unicodedata
from collections.abc import Iterable, Sequence

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.samples import split_sample_name
from storage.fs.links import relative_if_near
from storage.fs.paths import StoragePath, is_url, resolve_path
from storage.fs.tables import unescape_formulas


def read_columns(
    file: StoragePath, needed: Sequence[str], optional: Sequence[str] = (), prefix: str = ""
) -> pd.DataFrame:
    """Read some columns as text, and any that start with `prefix`. An optional one that the table lacks is empty."""
    if not file.is_file():
        raise BadInput(f"There is no file {file}.")
    sheet = read_sheet(file, lambda cells: sum(header_key(cell) in needed for cell in cells))
    optional = [*optional, *(header for header in sheet.columns if prefix and header.startswith(prefix))]
    name_of = {header_key(name): name for name in (*needed, *optional)}
    keys = [name_of.get(header_key(header)) for header in sheet.columns]
    for name in (*needed, *optional):
        if keys.count(name) > 1 or (name in needed and name not in keys):
            raise BadInput(
                f"{file} needs one column named {name}. It has {name_some(sheet.columns, 10) or 'none'}."
            )

    def column(name: str) -> pd.Series:
        if name not in keys:
            return pd.Series("", sheet.index, dtype=str)
        texts = sheet.iloc[:, keys.index(name)].astype(str)
        # A file's name may really start with a space.
        return unescape_formulas(
            texts.mask(texts.str.strip() == "", "") if name == "image" else texts.str.strip()
        )

    table = pd.DataFrame({name: column(name) for name in (*needed, *optional)})
    return table[(table != "").any(axis=1)].reset_index(drop=True)


class ImageFinder:
    """Finds images by paths that are absolute, or that start where the collection's own do."""

    def __init__(self, images: Iterable[str], root: StoragePath) -> None:
        self._images = set(images)
        self._root = root
        self._image_by_spelling = {_plain(image): image for image in self._images if image != _plain(image)}

    def name_of(self, path: str) -> str:
        """Spell a path as the collection does, whether or not it has that image."""
        if path in self._images:
            return path
        if not (self._root.local and os.path.isfile((self._root / split_sample_name(path)[0]).url)):
            path = path.strip().replace("\\", "/").removeprefix("file://")
        if not is_url(path):
            path = posixpath.normpath(path)
        if self._root.local and os.path.isabs(path) and not path.startswith(f"{self._root.url}/"):
            # The same folder may be reached by way of a link.
            real = f"{os.path.realpath(posixpath.dirname(path))}/{posixpath.basename(path)}"
            real_root = f"{os.path.realpath(self._root.url)}/"
            path = real.removeprefix(real_root) if real.startswith(real_root) else path
        path = path.removeprefix(f"{self._root.url.rstrip('/')}/")
        if path in self._images:
            return path
        plain = _plain(path)
        if plain in self._images or plain in self._image_by_spelling:
            return plain if plain in self._images else self._image_by_spelling[plain]
        # A name decides an image's part, so it must not change when the whole project moves.
        return relative_if_near(resolve_path(path, self._root.url), self._root) if _is_outside(path) else path


def _is_outside(path: str) -> bool:
    return path.startswith(("/", "../"))


def in_moved_project(path: str, table: StoragePath, root: StoragePath) -> str:
    """Follow a path that a table gave before the folder which holds the collection was moved or copied."""
    if not (table.local and root.local and path.startswith("/")):
        return path
    if path.startswith(f"{root.url}/"):
        return path
    name, box = split_sample_name(path)
    parts = name.split("/")
    for project in (os.path.commonpath([table.parent.url, root.url]), root.parent.url):
        if path.startswith(f"{project.rstrip('/')}/"):
            continue
        for start in range(2, len(parts) - 1):  # a file's name alone is too common
            moved = "/".join([project.rstrip("/"), *parts[start:]])
            if os.path.isfile(moved) and (
                not os.path.isfile(name) or filecmp.cmp(name, moved, shallow=False)
            ):
                return moved + path.removeprefix(name) if box else moved
    return path


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).strip()
