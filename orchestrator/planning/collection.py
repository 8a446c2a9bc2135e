"""A study's collection, checked and split: from the images themselves, or from the workspace's record of them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from orchestrator.planning.kept_split import KeptSplit, earlier_split
from orchestrator.planning.related import with_recorded_groups
from orchestrator.terminal import progress_bar
from search_spaces.config.study import Split, Study, StudySettings
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.related.grouping import Grouping
from search_spaces.splits.extending import extend_split
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.kept import Changes, Match, kept_table
from search_spaces.splits.split import split_collection
from storage.collection.corrections import ADDED
from storage.collection.loading import Collection, load_collection, with_copies_joined
from storage.fs.links import Link
from storage.fs.paths import StoragePath, resolve_path, user_cache
from storage.workspace.layout import Workspace
from storage.workspace.migrations import cached_origins, collection_record_of
from storage.workspace.records import CollectionRecord
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.planning")

GroupByFeatures = Callable[[Collection], Collection]


@dataclass(frozen=True, kw_only=True)
class SplitCollection:
    """A collection with each usable image in a part."""

    index: SplitIndex
    excluded: pd.DataFrame
    root: StoragePath
    read_as: str
    notes: tuple[str, ...]
    has_own_split: bool
    groups_are_sites: bool = False
    taxonomy: dict[str, dict[str, str]] = field(default_factory=dict)
    groupings: tuple[Grouping, ...] = ()
    pixel_range: tuple[float, ...] = ()
    related_by: str = ""
    awaits_features: bool = False  # whether features may still join its groups
    earlier: KeptSplit | None = None  # the split that it extends
    changes: Changes | None = None  # since then

    @property
    def id(self) -> str:
        return self.index.id

    @property
    def table(self) -> pd.DataFrame:
        return self.index.table

    @property
    def split(self) -> Split:
        return self.index.split

    def to_keep(self) -> KeptSplit:
        table = kept_table(self.table, self.split, self.earlier.table if self.earlier else None)
        return KeptSplit(table, self.split.scope, self.groupings)

    @property
    def has_groups(self) -> bool:
        return bool((self.table["group"] != "").any())


def read_collection(
    settings: StudySettings,
    annotations_only: bool = False,
    folder: StudyFolder | None = None,
    group_by_features: GroupByFeatures | None = None,
    earlier: KeptSplit | None = None,
) -> Collection:
    """Read, check and group a collection. Its digests are kept in the workspace if there is one, or for this user."""
    source = settings.collection
    workspace = folder.workspace if folder else None
    caches = [StoragePath(str(user_cache())) / f"digests/{fingerprint(source.location)}.parquet"]
    if workspace and workspace.exists():
        caches.insert(0, workspace.cache / "digests.parquet")
    is_drawn = settings.split.source != "given"
    with progress_bar("Checking images") as progress:
        collection = load_collection(
            replace(source, duplicates=None),
            annotations_only=annotations_only,
            caches=caches,
            origins=[*cached_origins(workspace), workspace.origins] if workspace else (),
            # A new copy of a held-out image must not displace it.
            preferred_copies=earlier.table["image"] if earlier and is_drawn else None,
            progress=progress,
        )
    log.debug(
        "Read %s as %s: %d usable images, %d excluded",
        source.location,
        collection.read_as,
        len(collection.table),
        len(collection.excluded),
    )
    if folder and isinstance(settings, Study):
        collection = with_recorded_groups(collection, settings, folder)
    if group_by_features:
        collection = group_by_features(collection)
    return with_copies_joined(collection, source.duplicates)


def read_and_split(
    settings: StudySettings,
    annotations_only: bool = False,
    folder: StudyFolder | None = None,
    group_by_features: GroupByFeatures | None = None,
    resplit: bool = False,
) -> SplitCollection:
    """Read a collection, and extend the split that the study keeps or names. With `resplit`, keep none."""
    earlier = earlier_split(settings, folder, resplit)
    collection = read_collection(settings, annotations_only, folder, group_by_features, earlier)
    split = apply_split(collection, settings.split, earlier)
    return replace(split, changes=None) if annotations_only else split


def with_scope(split: Split, collection: Collection) -> Split:
    """Keep each group on one side for all classes, unless it is a photographer or the user has chosen a scope."""
    if split.scope:
        return split
    table = collection.table
    is_class_enough = all(grouping.class_by_class for grouping in collection.groupings)
    # Where no group has two classes, both scopes protect alike, and this one fills more classes.
    if is_class_enough or table[table["group"] != ""].groupby("group")["label"].nunique().max() == 1:
        return replace(split, scope="class")
    return replace(split, scope="collection")


def apply_split(collection: Collection, split: Split, earlier: KeptSplit | None = None) -> SplitCollection:
    """Split a collection that has been read, or extend an `earlier` split if that has any of its images."""
    # Images that corrections add from beside the collection are split by their relative names, and shown in full.
    table, groupings, changes = collection.table, collection.groupings, None
    added = table["image"][table["correction"] == ADDED] if "correction" in table else []
    in_full = {name: resolve_path(name, collection.root.url) for name in added if name.startswith("../")}
    match = None
    if earlier:
        relative = {path: name for name, path in in_full.items()}
        names = {name: _renamed(earlier.table[name], relative) for name in ("image", "first_name") if in_full}
        match = Match(
            table.assign(certain_group=_still_whole(collection.certain_groups, table["group"])),
            earlier.table.assign(**names),
        )
    if earlier and match and match.is_known.any():
        kinds_before = {grouping.kind for grouping in earlier.groupings}
        has_new_evidence = any(grouping.kind not in kinds_before for grouping in groupings)
        if earlier.scope and not has_new_evidence:
            split, groupings = replace(split, scope=split.scope or earlier.scope), earlier.groupings  # type: ignore[arg-type]
        split = with_scope(split, collection)
        table = extend_split(match, split, trusts_groups=has_new_evidence)
        changes = match.changes(table) if earlier.scope else None
    elif earlier and not earlier.scope:
        raise BadInput(f"split.extend: {split.extend} names none of this collection's images.")
    else:
        earlier, split = None, with_scope(split, collection)
        table = split_collection(table, split)
    if in_full:
        table = table.assign(image=_renamed(table["image"], in_full))

    return SplitCollection(
        index=SplitIndex(table, split),
        excluded=collection.excluded,
        root=collection.root,
        read_as=collection.read_as,
        notes=collection.notes,
        has_own_split="split" in collection.table,
        pixel_range=collection.pixel_range,
        related_by=collection.related_by,
        awaits_features=collection.metadata is not None,
        groups_are_sites=collection.groups_are_sites,
        taxonomy=collection.taxonomy,
        groupings=groupings,
        earlier=earlier,
        changes=changes,
    )


def _still_whole(certain: pd.Series, groups: pd.Series) -> pd.Series:
    """Drop the certain groups that have given way to a harder test."""
    return certain.where(groups.groupby(certain).transform("nunique") == 1, "")


def _renamed(images: pd.Series, names: Mapping[str, str]) -> pd.Series:
    return images.map(names).fillna(images).astype(str)


def record_collection(collection: SplitCollection, workspace: Workspace) -> None:
    """Write down all that `read_recorded_collection` needs."""
    record = CollectionRecord(
        images_root=collection.root.url,
        images_root_from_workspace=Link.to(collection.root.url, workspace.path).relative,
        read_as=collection.read_as,
        notes=collection.notes,
        has_own_split=collection.has_own_split,
        split=collection.split,
        groups_are_sites=collection.groups_are_sites,
        taxonomy=collection.taxonomy,
        groupings=collection.groupings,
    )
    workspace.collection(collection.id).write(collection.table, collection.excluded, record)


def read_recorded_collection(workspace: Workspace, collection_id: str, study: Study) -> SplitCollection:
    """Read a collection as a run found it."""
    folder = workspace.collection(collection_id)
    record = folder.record() or collection_record_of(study)
    return SplitCollection(
        index=SplitIndex(folder.table(), record.split),
        excluded=folder.excluded(),
        root=record.root(workspace.path),
        read_as=record.read_as,
        notes=record.notes,
        has_own_split=record.has_own_split,
        groups_are_sites=record.groups_are_sites,
        taxonomy=record.taxonomy,
        groupings=record.groupings,
    )
