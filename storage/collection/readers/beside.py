"""The annotation files in a folder of images, and what each says of them."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.related.named import names_a_unit
from storage.collection.readers.listing import is_excluded, list_files
from storage.collection.readers.other_tools import describe_unread
from storage.collection.readers.proposals import Proposal
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath

READ_ENDINGS = ("csv", "tsv", "parquet", "pq", "jsonl", "ndjson", "xlsx", "json", "txt", "zip")
UNREAD_ENDINGS = ("xml", "mat", "xls", "ods")
NOT_LABELS = re.compile(r"(?i)readme|licen|.*submission|checksums")
# Headers of columns that may divide the images in any way, without being their labels.
NO_LABEL = re.compile(
    r"(?i).*(?:split|fold|subset|train|test|valid|date|time|year|month|sex|gender|age|width|height|size|source|url|"
    r"licen[cs]e|note|comment|caption|quality|view|format|country|lat|lon|count|[xy]m(?:in|ax)|box).*|[xywh]\d?|set"
)
MOST_FILES_TRIED = 400
MOST_FOLDERS_DOWN = 3
SHORTEST_STEM = 10
Reader = Callable[[StoragePath, Source], Annotations]


@dataclass(frozen=True, kw_only=True)
class FileBeside:
    """One annotation file, with its `reading` or else its `problem`. Its rows' paths start from the folder.

    If no header says which column has the labels, its reading has none, and `could_be_labels` has the likely ones.
    """

    name: str
    reading: Annotations | None = None
    rows: pd.DataFrame
    could_be_labels: pd.DataFrame
    problem: str = ""
    proposals: tuple[Proposal, ...] = ()  # what would settle its `problem`
    names_images: bool = False

    def settings(self, folder: StoragePath, key: str = "path") -> dict[str, str]:
        """Give the settings that read it by itself."""
        file = folder / self.name
        starts_above = self.reading and self.reading.root == folder != file.parent
        return {key: file.url} | ({"images_root": folder.url} if starts_above else {})

    def ways_to_read(self, folder: StoragePath) -> list[Proposal]:
        own = self.proposals or [Proposal({})] * self.has_labels
        return [each._replace(settings=self.settings(folder) | dict(each.settings)) for each in own]

    @property
    def has_labels(self) -> bool:
        return self.rows["label"][self.rows["label"] != ""].nunique() > 1


def files_beside(
    folder: StoragePath, images: list[str], source: Source, read: Reader
) -> Iterator[FileBeside]:
    """Try each annotation file. Of those that are one to an image, only the first of each ending is looked at."""
    names = pd.Series([name for name in list_files(folder) if _may_be_annotations(name)], dtype=str)
    names = names[~is_excluded(names, source.listed("exclude"))].tolist()
    stems = {_stem(image) for image in images} if names else set()
    sidecars = [name for name in names if _stem(name) in stems]
    for ending, count in Counter(StoragePath(name).ending for name in sidecars).items():
        first = next(name for name in sidecars if StoragePath(name).ending == ending)
        yield _unread(
            first, describe_unread(folder / first, is_one_of_many=True), names_images=False, others=count - 1
        )
    others = sorted(set(names) - set(sidecars), key=lambda name: (name.count("/"), name))
    for name in [name for name in others if name.count("/") <= MOST_FOLDERS_DOWN][:MOST_FILES_TRIED]:
        yield _try(folder, name, images, source, read)


def _may_be_annotations(name: str) -> bool:
    stem, dot, ending = name.rpartition("/")[2].rpartition(".")
    return bool(dot) and ending.lower() in READ_ENDINGS + UNREAD_ENDINGS and not NOT_LABELS.match(stem)


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _unread(name: str, problem: str, names_images: bool, others: int = 0) -> FileBeside:
    nothing = pd.DataFrame(columns=["image", "label"], dtype=str)
    shown = f"{name} and {others:,} like it" if others else name
    return FileBeside(
        name=shown, rows=nothing, could_be_labels=pd.DataFrame(), problem=problem, names_images=names_images
    )


def _try(folder: StoragePath, name: str, images: list[str], source: Source, read: Reader) -> FileBeside:
    file = folder / name
    if file.ending in UNREAD_ENDINGS:
        return _unread(name, describe_unread(file, is_one_of_many=False), _mentions(file, images))
    try:
        return _read(folder, name, images, source, read)
    except BadInput as problem:
        proposals = tuple(getattr(problem, "proposals", ()))
        with suppress(BadInput):
            unlabelled = replace(source, columns=replace(source.columns, label="none"))
            return replace(
                _read(folder, name, images, unlabelled, read), problem=str(problem), proposals=proposals
            )
        return replace(_unread(name, str(problem), _mentions(file, images)), proposals=proposals)


def _read(folder: StoragePath, name: str, images: list[str], source: Source, read: Reader) -> FileBeside:
    """A file in a subfolder may name images that lie elsewhere. The reading that finds more of them is taken."""
    reading = read(folder / name, source)
    rows = _rows_from(folder, reading)
    if "/" in name and not source.images_root and rows["image"].isin(images).mean() < 0.5:
        from_top = replace(read(folder / name, replace(source, images_root=folder.url)), root=folder)
        if (top_rows := _rows_from(folder, from_top))["image"].isin(images).mean() > 0.5:
            reading, rows = from_top, top_rows
    spare = reading.spare_columns.reset_index(drop=True)
    likely = [header for header in spare if _could_be_labels(header, spare[header], rows["image"])]
    return FileBeside(name=name, reading=reading, rows=rows, could_be_labels=spare[likely])


def _rows_from(folder: StoragePath, reading: Annotations) -> pd.DataFrame:
    prefix = f"{reading.root.url}/".removeprefix(f"{folder.url}/")
    table = reading.table.reset_index(drop=True)
    images = (
        table["image"]
        .astype(str)
        .str.replace("\\", "/", regex=False)
        .str.replace(r"^(file://|\./)", "", regex=True)
    )
    images = images.where(images.str.contains("^/|://"), prefix + images).str.removeprefix(f"{folder.url}/")
    return table.assign(image=images.map(posixpath.normpath).astype(str), label=table.get("label", ""))


def _could_be_labels(header: str, values: pd.Series, images: pd.Series) -> bool:
    is_measurement = values.str.fullmatch(r"-?\d+\.\d+").mean() > 0.5
    if NO_LABEL.fullmatch(header) or is_measurement or names_a_unit(header, values, images):
        return False
    return bool(1 < values[values != ""].nunique() <= max(2, len(values) // 2))


def _mentions(file: StoragePath, images: list[str]) -> bool:
    """Say whether a file holds the names of most of the images, whatever its form."""
    if file.ending == "zip":
        return False
    data = file.read()
    some = images[:: len(images) // 20 + 1]
    # A short stem, such as a number, may be in any file.
    names = [
        _stem(image) if len(_stem(image)) >= SHORTEST_STEM else posixpath.basename(image) for image in some
    ]
    return 2 * sum(name.encode() in data for name in names) > len(some)
