"""A collection: its usable images with their digests, and what was excluded and why."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts
from search_spaces.related.counting import count_groups
from search_spaces.related.grouping import Grouping
from search_spaces.related.implied import ImageMetadata
from storage.collection.annotations import groups_are_sites, read_annotations
from storage.collection.corrections import DROPPED, describe_effects
from storage.collection.disagreements import Decision
from storage.collection.duplicates import COPIES, join_copies
from storage.collection.inspection import inspect_images, shared_range
from storage.collection.read_summary import NO_LABEL, ReadSummary, refuse_if_much_is_left, summarise_reading
from storage.collection.related import find_groups, gather_metadata
from storage.collection.samples import (
    EMPTY_FRAME,
    MACHINE_LABEL,
    PERSON_OR_VEHICLE,
    sample_digest,
    split_sample_name,
)
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback, ignore_progress

COLUMNS = ("image", "label", "group", "split", "burst", "correction", "reason")


@dataclass(frozen=True, kw_only=True)
class Collection:
    """`table` has `image`, `label`, `group`, `image_hash`, `digest`, and perhaps `split`, `burst` and others.

    `excluded` gives a `reason`. `identical` has the rows, usable or not, of files that have the bytes of another.
    `groupings` say what its groups rest on. It has `metadata` for as long as its features are still to be looked at.
    """

    table: pd.DataFrame
    excluded: pd.DataFrame
    identical: pd.DataFrame
    root: StoragePath
    read_as: str
    columns: dict[str, str]
    notes: tuple[str, ...]
    taxonomy: dict[str, dict[str, str]]
    groupings: tuple[Grouping, ...]
    certain_groups: pd.Series  # by names and bursts alone
    metadata: ImageMetadata | None
    read_summary: ReadSummary
    pixel_range: tuple[float, ...]
    disputed: Mapping[str, list[Decision]]
    related_by: str = ""  # the key of the backbone whose features have been looked at

    @property
    def groups_are_sites(self) -> bool:
        return groups_are_sites(self.columns)


def load_collection(
    source: Source,
    *,
    annotations_only: bool = False,
    caches: Sequence[StoragePath] = (),
    origins: Sequence[StoragePath] = (),
    preferred_copies: pd.Series | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Collection:
    """Read and check a collection. Of identical images, one in `preferred_copies` is the one that stays."""
    annotations = read_annotations(source, origins=origins)
    # A row is usable for as long as its `reason` is empty.
    table = _sort_and_hash(annotations.table.drop(columns="media_id", errors="ignore"))
    table.loc[(table["label"] == "") & (table["reason"] == ""), "reason"] = NO_LABEL
    has_no_image = table["image"] == ""
    table.loc[has_no_image, "reason"] = "a row labelled " + table["label"][has_no_image] + " names no image"
    is_preferred = _mark_preferred(table, preferred_copies)
    if (np.diff(table["image_hash"]) == 0).any():  # the table is sorted, so a repeat follows its first
        _exclude_repeats(table, "image", is_preferred)

    refuse_if_much_is_left(table, annotations, source.max_excluded)
    usable = table["reason"] == ""
    identical = table[:0].filter(COLUMNS).assign(digest="")
    if annotations_only:
        table["digest"] = _as_hex(table["image_hash"].to_numpy())
    elif usable.any():
        opened = usable | (table["reason"] == DROPPED)
        found = inspect_samples(annotations.root, table["image"][opened], caches, progress)
        table = table.join(found.drop(columns="problem")).fillna({"digest": ""})
        table.loc[usable, "reason"] = found["problem"]
        check_unusable_share(table[usable], annotations.root, source.max_excluded)
        _correct_identical_files(table)
        readable = table[table["reason"] == ""]
        identical = readable[readable["digest"].duplicated(keep=False)].filter([*COLUMNS, "digest"])
        _exclude_repeats(table, "digest", is_preferred)

    usable = table["reason"] == ""
    if not usable.any():
        raise BadInput(f"No image is usable. For example, {table['image'][0]}: {table['reason'][0]}.")
    kept = _with_bursts_of_several(table[usable].drop(columns="reason").reset_index(drop=True))
    metadata = gather_metadata(kept[:0] if annotations_only else kept)
    groups, certain = find_groups(kept, annotations.columns.get("group", "group"), metadata, source)
    collection = Collection(
        table=kept.filter([*COLUMNS, "image_hash", "digest"]).assign(group=groups.names),
        certain_groups=certain,
        excluded=table.loc[~usable, ["image", "reason"]].drop_duplicates(ignore_index=True),
        identical=identical,
        root=annotations.root,
        read_as=annotations.read_as,
        columns=annotations.columns,
        notes=annotations.notes + describe_effects(table) + groups.notes + _count_left_out(table["reason"]),
        taxonomy=annotations.taxonomy,
        groupings=groups.groupings,
        read_summary=summarise_reading(table["reason"], annotations),
        pixel_range=shared_range(kept) if "darkest" in kept else (),
        disputed=annotations.disputed,
        metadata=metadata if source.finds_related and not annotations_only else None,
    )
    return with_copies_joined(collection, source.duplicates)


def with_copies_joined(collection: Collection, duplicates: str | None) -> Collection:
    """Keep together the copies that a file lists, if there is such a file."""
    if not duplicates:
        return collection
    excluded = collection.excluded["image"]
    table, notes = join_copies(collection.table, excluded, collection.root, StoragePath(duplicates))
    has_joined = count_groups(table["group"]) < count_groups(collection.table["group"])
    groupings = (*collection.groupings, COPIES) if has_joined else collection.groupings
    return replace(collection, table=table, notes=collection.notes + notes, groupings=groupings)


def _sort_and_hash(table: pd.DataFrame) -> pd.DataFrame:
    """Sort the rows and add `image_hash`. Arrow sorts outside Python, so the two can go on at once."""
    keys = pa.Table.from_pandas(table[["image", "label", "group"]], preserve_index=False)
    with ThreadPoolExecutor(1) as pool:
        hashes = pool.submit(hash_texts, table["image"].tolist())
        order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()
        sorted_table = table.iloc[order].reset_index(drop=True)
    return sorted_table.assign(image_hash=hashes.result()[order])


def _as_hex(hashes: np.ndarray) -> pd.Series:
    digits = np.frombuffer(hashes.astype(">u8").tobytes().hex().encode(), "S16")
    return pd.Series(pa.array(digits).cast(pa.string()), dtype=str)


def inspect_samples(
    root: StoragePath, samples: pd.Series, caches: Sequence[StoragePath], progress: ProgressCallback
) -> pd.DataFrame:
    """Return each sample's `digest` and `problem`, and what else its file shows. A file is opened only once."""
    files, boxes = zip(*map(split_sample_name, samples.tolist()), strict=True)
    numbers, distinct = pd.factorize(pd.Series(files, dtype=object))
    found = inspect_images(root, distinct.tolist(), caches, progress).iloc[numbers].set_axis(samples.index)
    return found.assign(digest=list(map(sample_digest, found["digest"].tolist(), boxes)))


def _correct_identical_files(table: pd.DataFrame) -> None:
    """Let a correction reach a file's identical copies. Else a dropped image would stay, under another name.

    A drop reaches only those with its label, since it may be a misfiled copy that was dropped.
    """
    if "correction" in table:
        is_untouched = (table["correction"] == "") & (table["reason"] == "")
        copies = table["digest"] + table["label"]
        table.loc[is_untouched & copies.isin(copies[table["reason"] == DROPPED]), "reason"] = DROPPED
        corrected = table[(table["correction"] != "") & (table["reason"] == "")]
        labels = table["digest"].map(dict(zip(corrected["digest"], corrected["label"], strict=True)))
        table["label"] = table["label"].mask(labels.notna() & (table["correction"] == ""), labels)


def _with_bursts_of_several(table: pd.DataFrame) -> pd.DataFrame:
    in_burst = (table["burst"] != "") & table["burst"].duplicated(keep=False)
    return (
        table.assign(burst=table["burst"].where(in_burst, ""))
        if in_burst.any()
        else table.drop(columns="burst")
    )


def _count_left_out(reasons: pd.Series) -> tuple[str, ...]:
    counts = {
        reason: int((reasons == reason).sum()) for reason in (EMPTY_FRAME, PERSON_OR_VEHICLE, MACHINE_LABEL)
    }
    counted = [f"{count:,} as {reason}" for reason, count in counts.items() if count]
    return (f"Left out: {', '.join(counted)}.",) if counted else ()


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
    rows = repeated.loc[preferred_first, [column, "image", "label"]]
    for row, value, image, label in rows.itertuples(name=None):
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
        commonest = unusable["reason"].mode()[0]
        example = unusable[unusable["reason"] == commonest].iloc[0]
        advice = "Repair them, or raise that share."
        if commonest == "missing":
            advice = "If that is the wrong place, set collection.images_root."
        raise BadInput(
            f"{len(unusable):,} of {len(opened):,} images are unusable, over the {max_share:.0%} that "
            f"collection.max_excluded allows. For example, {root / example['image']}: {commonest}. {advice}"
        )
