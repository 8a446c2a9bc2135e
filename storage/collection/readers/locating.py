"""Finding the files that a table names. A reading of its paths is right if it finds one file for each row."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pandas as pd

from storage.collection.readers.levels import part_named
from storage.collection.readers.listing import is_image_name, list_images
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.renderings import find_renderings
from storage.fs.paths import StorageError, StoragePath, is_url

SAMPLE_SIZE = 20


def sample_of(values: pd.Series) -> list[str]:
    """Take a few paths from all over a column."""
    spread = values.iloc[:: max(1, len(values) // SAMPLE_SIZE)].astype(str).str.strip()
    return [_plain(value) for value in spread if value]


def _plain(path: str) -> str:
    return path.replace("\\", "/").removeprefix("file://")


def _share_found(names: Sequence[str], root: StoragePath) -> float:
    return sum("\0" not in name and (root / name).is_file() for name in names) / len(names)


def _cannot_be_searched(sample: Sequence[str], root: StoragePath) -> bool:
    return root.on_the_web or not sample or is_url(sample[0])


class _Files:
    """The images under a folder, by their names with and without their endings."""

    def __init__(self, root: StoragePath) -> None:
        self.root = root
        self._by_name: dict[str, list[str]] = defaultdict(list)
        with suppress(StorageError, FileNotFoundError):
            for image in list_images(root):
                name = posixpath.basename(image)
                for key in {name, posixpath.splitext(name)[0]}:
                    self._by_name[key].append(image)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def named(self, path: str) -> list[str]:
        """List the files that end as a path does, or that it ends as, since it may start on another machine."""
        *folders, name = posixpath.normpath(_plain(path)).split("/")
        return [
            image
            for image in self._by_name.get(name, ())
            if all(own == other for own, other in zip(folders[::-1], image.split("/")[-2::-1], strict=False))
        ]

    def photographs_among(self, images: Iterable[str]) -> set[str]:
        distinct = sorted(set(images))
        return set(distinct) - find_renderings(distinct, self.root)


def holds_images(values: pd.Series, root: StoragePath) -> bool:
    """Say whether most of a column's values find image files, or are links that end as an image's name does."""
    sample = sample_of(values)
    if _cannot_be_searched(sample, root):
        return any(
            is_url(link) and is_image_name(posixpath.basename(link.partition("?")[0])) for link in sample
        )
    if _share_found(sample, root) > 0.5:
        return True
    files = _Files(root)
    return 2 * sum(bool(files.named(name)) for name in sample) > len(sample)


def locate_images(
    values: pd.Series, root: StoragePath, table_file: StoragePath, others: pd.DataFrame | None = None
) -> pd.Series:
    """Complete a table's paths. Its `others` columns may name a file's folders. What finds no file stays as it is."""
    sample = sample_of(values)
    if _cannot_be_searched(sample, root) or _share_found(sample, root) == 1 or not (files := _Files(root)):
        return values
    paths = values.tolist()
    found = [[path] if path in (named := files.named(path)) else named for path in paths]
    if _share_found(sample, root) > 0.5:
        # The paths are right as they stand. A file that is missing is not replaced by another of its name.
        uses = Counter(image for images in found for image in images)
        found = [images if len(images) == 1 and uses[images[0]] == 1 else [] for images in found]
    if any(len(images) > 1 for images in found):
        found = _narrow(found, files, table_file, others)
    located = [images[0] if images else path for path, images in zip(paths, found, strict=True)]
    return pd.Series(located, values.index, dtype=str)


def _narrow(
    found: list[list[str]], files: _Files, table_file: StoragePath, others: pd.DataFrame | None
) -> list[list[str]]:
    """Choose among files of one name: by the row's other cells, by the table's part, and by where all the rest are."""
    photographs = files.photographs_among(image for images in found if len(images) > 1 for image in images)
    name_words = re.split(r"[\W_]", table_file.name)
    parts = set(filter(None, map(part_named, name_words))) or set(
        filter(None, [part_named(table_file.parent.name)])
    )
    rows = others.to_numpy() if others is not None else [()] * len(found)
    for number, (images, cells) in enumerate(zip(found, rows, strict=True)):
        if len(images) > 1:
            words = {word.strip().casefold() for cell in cells for word in _plain(cell).split("/")}
            own_parts = set(filter(None, map(part_named, words))) or parts

            def fit(
                image: str, words: set[str] = words, parts: set[str] = own_parts
            ) -> tuple[bool, int, bool]:
                folders = image.casefold().split("/")[:-1]
                return (
                    image in photographs,
                    len(words.intersection(folders)),
                    not parts.isdisjoint(map(part_named, folders)),
                )

            best = max(map(fit, images))
            found[number] = [image for image in images if fit(image) == best]
    unclear = [sorted({posixpath.dirname(image) for image in images}) for images in found]
    unclear = [folders for folders in unclear if len(folders) > 1]
    if not unclear:
        return found
    rows_served = Counter(
        folder for images in found for folder in {posixpath.dirname(image) for image in images}
    )
    (fullest, most), (_, next_most) = rows_served.most_common(2)
    names = [images[0] for images in found if images]
    are_distinct = len(names) == len(set(names))
    if not (most == len(names) and are_distinct and 2 * next_most <= most):
        raise UnclearReading(
            f"The images of {table_file} could be those in {' or '.join(f'{name}/' for name in unclear[0][:4])}.",
            [Proposal({"images_root": (files.root / name).url}) for name in unclear[0][:4] if are_distinct],
            "If they lie in several, add a column of their folders.",
            key="collection.images_root",
        )
    return [[image for image in images if posixpath.dirname(image) == fullest] for images in found]
