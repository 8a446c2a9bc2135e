"""What only features show of related images. The workspace keeps the finding, so that every command has it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from search_spaces.hashing import digest, hash_texts
from search_spaces.related.finding import find_related
from search_spaces.related.groups import Groups
from search_spaces.related.looks import Looks, shuffled_classes
from search_spaces.splits.parts import hash_repeated_texts
from storage.collection.loading import Collection
from storage.workspace.layout import Workspace
from storage.workspace.records import RelatedRecord

IMAGES_SAMPLED = 1000
MOST_SAMPLED_OF_A_CLASS = 200


def _record_id(collection: Collection) -> str:
    table = collection.table
    hashes = [table["image_hash"].to_numpy(), hash_texts(table["digest"].tolist())]
    hashes += [hash_repeated_texts(table[name]) for name in ("label", "group")]
    return digest(np.concatenate(hashes).tobytes())[:16]


def with_recorded_finding(collection: Collection, workspace: Workspace) -> Collection:
    """Take what an earlier command found in the features of this very collection."""
    if collection.clues is None or not (workspace.path / "related").exists():
        return collection
    record = workspace.related(_record_id(collection))
    return _settled(collection, record) if record else collection


def sample_to_look_at(collection: Collection) -> np.ndarray:
    """Pick the rows of some whole classes, since a few images of each would seldom include relatives."""
    rows: list[int] = []
    for own in shuffled_classes(collection.table):
        if len(rows) < IMAGES_SAMPLED:
            rows += own[:MOST_SAMPLED_OF_A_CLASS].tolist()
    return np.sort(rows)


def sample_shows_relatives(collection: Collection, rows: np.ndarray, looks: Looks) -> bool:
    """Say whether the features of some rows show relatives that the groups do not keep together."""
    assert collection.clues
    table = collection.table.iloc[rows].reset_index(drop=True)
    groups = Groups(table["group"], collection.groupings)
    return find_related(table, groups, collection.clues.of_rows(rows), looks) is not groups


def settle_by_features(collection: Collection, looks: Looks | None, workspace: Workspace) -> Collection:
    """Join the groups as all the images' features ask, and record that. Without features, the groups stand."""
    assert collection.clues
    groups = before = Groups(collection.table["group"], collection.groupings)
    if looks:
        groups = find_related(collection.table, before, collection.clues, looks)
    names = () if groups.names is before.names else tuple(groups.names.tolist())
    record = RelatedRecord(groupings=groups.groupings, notes=groups.notes, names=names)
    workspace.write_related(_record_id(collection), record)
    return _settled(collection, record)


def _settled(collection: Collection, record: RelatedRecord) -> Collection:
    table = collection.table
    return replace(
        collection,
        table=table.assign(group=pd.Series(record.names, dtype=str)) if record.names else table,
        groupings=record.groupings,
        notes=tuple(dict.fromkeys(collection.notes + record.notes)),
        clues=None,
    )
