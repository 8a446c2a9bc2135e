"""A collection: its usable images with their digests, and what was excluded and why."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts
from storage.collection.annotations import read_annotations
from storage.collection.inspection import inspect_images
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback, ignore_progress

SITE_HEADER = re.compile(r"(?i)site|location|camera|station|deployment")


@dataclass(frozen=True, kw_only=True)
class Collection:
    """`table` has `image`, `label`, `group`, `digest` and perhaps `split`; `excluded` has `image` and `reason`."""

    table: pd.DataFrame
    excluded: pd.DataFrame
    root: StoragePath
    read_as: str
    columns: dict[str, str]
    notes: tuple[str, ...]

    @property
    def groups_are_sites(self) -> bool:
        """Whether the groups look like camera sites, going by the header of their column."""
        return bool(SITE_HEADER.search(self.columns.get("group", "")))


def load_collection(
    source: Source,
    *,
    annotations_only: bool = False,
    caches: Sequence[StoragePath] = (),
    preferred_copies: pd.Series | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Collection:
    """Read and check a collection. Of identical images, one in `preferred_copies` is the one that stays."""
    annotations = read_annotations(source)
    # A row is usable for as long as its `reason` is empty.
    table = annotations.table.assign(reason="").sort_values(["image", "label", "group"], ignore_index=True)
    table.loc[table["label"] == "", "reason"] = "no label"
    table.loc[table["image"] == "", "reason"] = "a row labelled " + table["label"] + " names no image"
    is_preferred = _mark_preferred(table, preferred_copies)
    _exclude_repeats(table, "image", is_preferred)

    usable = table["reason"] == ""
    if annotations_only:
        table["digest"] = [f"{value:016x}" for value in hash_texts(table["image"].tolist()).tolist()]
    elif usable.any():
        inspected = inspect_images(annotations.root, table["image"][usable].tolist(), caches, progress)
        table["digest"] = ""
        table.loc[usable, ["digest", "reason"]] = inspected.to_numpy()
        check_unusable_share(table[usable], annotations.root, source.max_excluded)
        _exclude_repeats(table, "digest", is_preferred)

    usable = table["reason"] == ""
    if not usable.any():
        raise BadInput(f"No image is usable. For example, {table['image'][0]}: {table['reason'][0]}.")
    return Collection(
        table=table[usable].drop(columns="reason").reset_index(drop=True),
        excluded=table.loc[~usable, ["image", "reason"]].drop_duplicates(ignore_index=True),
        root=annotations.root,
        read_as=annotations.read_as,
        columns=annotations.columns,
        notes=annotations.notes,
    )


def _mark_preferred(table: pd.DataFrame, preferred_copies: pd.Series | None) -> pd.Series:
    """Mark the rows to keep among copies. In a given split those are the held-out ones."""
    if preferred_copies is not None:
        return table["image"].isin(preferred_copies)
    if "split" in table:
        return table["split"].str.lower() != "train"
    return pd.Series(True, table.index)


class _Copy(NamedTuple):
    row: int
    image: str
    label: str


def _exclude_repeats(table: pd.DataFrame, column: str, is_preferred: pd.Series) -> None:
    """Among rows that agree in a column, exclude all if their labels differ, and else all but one."""
    usable = table[table["reason"] == ""]
    repeated = usable[usable[column].duplicated(keep=False)]
    preferred_first = (~is_preferred[repeated.index]).sort_values(kind="stable").index
    copies_of = defaultdict(list)
    for row, value, image, label in repeated.loc[preferred_first, [column, "image", "label"]].itertuples(
        name=None
    ):
        copies_of[value].append(_Copy(row, image, label))

    reasons: dict[int, str] = {}
    for copies in copies_of.values():
        labels = sorted({copy.label for copy in copies})
        if len(labels) > 1:
            how = "listed" if column == "image" else "identical bytes"
            reasons |= {copy.row: f"{how} under two labels: {', '.join(labels)}" for copy in copies}
        else:
            kept, *others = copies
            reason = (
                "listed again; one row is kept"
                if column == "image"
                else f"duplicate: identical to {kept.image}"
            )
            reasons |= {copy.row: reason for copy in others}
    table.loc[list(reasons), "reason"] = list(reasons.values())


def check_unusable_share(opened: pd.DataFrame, root: StoragePath, max_share: float) -> None:
    """Refuse a collection in which too many images have a `reason` to be excluded."""
    unusable = opened[opened["reason"] != ""]
    if len(unusable) > max_share * len(opened):
        example = unusable.iloc[0]
        raise BadInput(
            f"{len(unusable):,} of {len(opened):,} images are unusable, over the {max_share:.0%} that "
            f"collection.max_excluded allows. For example, {root / example['image']}: {example['reason']}. "
            "If that is the wrong place, set collection.images_root."
        )
