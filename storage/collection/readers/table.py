"""What every reader returns, and the limit that they share."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.disagreements import Decision
from storage.fs.paths import StoragePath

MAX_ROWS = 20_000_000
RANKS = ("kingdom", "phylum", "class", "order", "family", "genus")
# Before a header, in a column's name: a further column of groups, and one that may turn out to be that.
OTHER_GROUP = "group: "
HINT = "hint: "


@dataclass(frozen=True)
class Annotations:
    """A table of text with a row for each `image` and `label`. Images start from `root`.

    It may also have `group`, `split`, `box`, `burst`, `time`, `camera`, the `reason` why a row is left out,
    higher ranks under their own names, and columns of `OTHER_GROUP` and `HINT`.
    """

    table: pd.DataFrame
    root: StoragePath
    read_as: str
    columns: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Whether the paths come from listing folders. They are then exact, where typed ones need tidying.
    is_listed: bool = False
    # For each label, its name at each higher rank.
    taxonomy: dict[str, dict[str, str]] = field(default_factory=dict)
    # The rows that the table lacks, by kind; why files are not in it; each annotation file's fate.
    rows_left_out: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    # The columns that played no part, if none was taken for the labels.
    spare_columns: pd.DataFrame = field(default_factory=pd.DataFrame)
    disputed: Mapping[str, list[Decision]] = field(default_factory=dict)


def join_parts(parts: Mapping[str, Annotations], keep_paths: bool = False) -> Annotations:
    """Join the parts of a published split, with their images under one root unless `keep_paths` is set."""
    shared = shared_folder([f"{annotations.root.url}/" for annotations in parts.values()])
    tables = []
    for part, annotations in parts.items():
        prefix = "" if keep_paths else f"{annotations.root.url}/".removeprefix(f"{shared}/")
        images = annotations.table["image"].astype(str)
        takes_no_prefix = images.str.contains(r"^/|://|^$")
        tables.append(
            annotations.table.assign(image=images.where(takes_no_prefix, prefix + images), split=part)
        )
    first = next(iter(parts.values()))
    return Annotations(
        table=pd.concat(tables, ignore_index=True).fillna(""),
        root=StoragePath(shared or "/"),
        read_as=f"{first.read_as}, in {' and '.join(parts)} parts",
        columns=first.columns,
        notes=tuple(dict.fromkeys(note for annotations in parts.values() for note in annotations.notes)),
        rows_left_out=dict(sum((Counter(own.rows_left_out) for own in parts.values()), Counter())),
        skipped={
            f"{part}: {image}": why for part, own in parts.items() for image, why in own.skipped.items()
        },
        is_listed=all(annotations.is_listed for annotations in parts.values()),
    )


def shared_folder(paths: Sequence[str]) -> str:
    """Return the deepest folder that holds all these paths."""
    return posixpath.commonprefix(list(paths)).rpartition("/")[0]


def refuse_repeated_ids(ids: pd.Series, what: str, path: StoragePath) -> None:
    """Refuse a table that other rows are joined to, if an id in it stands for two things."""
    repeated = ids[ids.duplicated()].unique()
    if len(repeated):
        raise BadInput(
            f"{path}: the {what} {name_some(repeated, 3)} are repeated, so labels cannot be matched to images. "
            "If files were joined, give each entry an id of its own."
        )


def distinct_names(names: dict[str, str]) -> dict[str, str]:
    """Add the id to each name that two classes share, so that they stay two classes."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def check_row_limit(rows: int, path: StoragePath) -> None:
    """Refuse a collection that is over the limit."""
    if rows > MAX_ROWS:
        raise BadInput(
            f"{path} is over the limit of {MAX_ROWS // 10**6} million rows ({MAX_ROWS:,}) a collection."
        )


def read_within_limit(path: StoragePath, row_mark: bytes = b"\n", header: int = 1) -> bytes:
    """Read a file, having first counted its rows without holding it in memory."""
    rows = -header
    with path.open() as file:
        while block := file.read(1 << 22):
            rows += block.count(row_mark)
            check_row_limit(rows, path)
    return path.read()
