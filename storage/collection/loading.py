"""A collection: its usable images with their digests, and what was excluded and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts
from storage.collection.annotations import read_annotations
from storage.collection.inspection import Progress, inspect_images
from storage.fs.paths import StoragePath


@dataclass(frozen=True)
class Collection:
    """`table` has `image`, `label`, `group`, `digest` and perhaps `split`; `excluded` has `image` and `reason`."""

    table: pd.DataFrame
    excluded: pd.DataFrame
    root: StoragePath
    read_as: str
    columns: dict[str, str]
    notes: tuple[str, ...]


def load_collection(
    source: Source,
    *,
    annotations_only: bool = False,
    caches: Sequence[StoragePath] = (),
    keep: pd.Series | None = None,
    progress: Progress = lambda done, total: None,
) -> Collection:
    """Read and check a collection. Of identical images, one that `keep` lists is the one that stays."""
    reading = read_annotations(source)
    table = reading.table.assign(reason="").sort_values(["image", "label", "group"], ignore_index=True)
    table.loc[table["label"] == "", "reason"] = "no label"
    table.loc[table["image"] == "", "reason"] = "a row labelled " + table["label"] + " names no image"
    rank = (
        ~table["image"].isin(keep)
        if keep is not None
        else table.get("split", table["reason"]).str.lower() == "train"
    )
    _exclude_repeats(table, "image", rank)
    usable = table["reason"] == ""
    if annotations_only:
        table["digest"] = [f"{value:016x}" for value in hash_texts(table["image"].tolist()).tolist()]
    elif usable.any():
        found = inspect_images(reading.root, table["image"][usable].tolist(), caches, progress)
        table["digest"] = ""
        table.loc[usable, ["digest", "reason"]] = found.to_numpy()
        check_share(table[usable], reading.root, source.max_excluded)
        _exclude_repeats(table, "digest", rank)
    usable = table["reason"] == ""
    if not usable.any():
        raise BadInput(f"No image is usable. For example, {table['image'][0]}: {table['reason'][0]}.")
    excluded = table.loc[~usable, ["image", "reason"]].drop_duplicates(ignore_index=True)
    kept = table[usable].drop(columns="reason").reset_index(drop=True)
    return Collection(kept, excluded, reading.root, reading.read_as, reading.columns, reading.notes)


def _exclude_repeats(table: pd.DataFrame, key: str, rank: pd.Series) -> None:
    """Exclude an image that has two labels, and all but the lowest-ranked copy of one that has one."""
    usable = table[table["reason"] == ""]
    repeated = usable[usable[key].duplicated(keep=False)]
    reasons: dict[int, str] = {}
    copies: dict[str, list[tuple[int, str, str]]] = {}
    ranked = repeated.loc[rank[repeated.index].sort_values(kind="stable").index]
    for row, value, image, label in ranked[[key, "image", "label"]].itertuples(name=None):
        copies.setdefault(value, []).append((row, image, label))
    for same in copies.values():
        labels = sorted({label for _, _, label in same})
        if len(labels) > 1:
            how = "listed" if key == "image" else "identical bytes"
            reasons |= {row: f"{how} under two labels: {', '.join(labels)}" for row, _, _ in same}
        else:
            how = (
                "listed again; one row is kept" if key == "image" else f"duplicate: identical to {same[0][1]}"
            )
            reasons |= {row: how for row, _, _ in same[1:]}
    table.loc[list(reasons), "reason"] = list(reasons.values())


def check_share(opened: pd.DataFrame, root: StoragePath, most: float) -> None:
    """Refuse a collection in which too many images have a `reason` to be excluded."""
    bad = opened[opened["reason"] != ""]
    if len(bad) > most * len(opened):
        image, reason = bad.iloc[0][["image", "reason"]]
        raise BadInput(
            f"{len(bad):,} of {len(opened):,} images are unusable, over the {most:.0%} that collection.max_excluded "
            f"allows. For example, {root / image}: {reason}. If that is the wrong place, set collection.images_root."
        )
