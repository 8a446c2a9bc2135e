"""What only features show of related images. The workspace keeps the finding, so that every command has it."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from search_spaces.config.settings import Model, Settings
from search_spaces.config.study import Study
from search_spaces.hashing import digest, fingerprint, hash_texts
from search_spaces.related.embeddings import Embeddings, shuffled_classes
from search_spaces.related.finding import find_related
from search_spaces.related.groups import Groups
from search_spaces.splits.parts import hash_repeated_texts
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from storage.collection.loading import Collection
from storage.workspace.layout import Workspace
from storage.workspace.records import RelatedRecord, StudyRecord
from storage.workspace.study_folder import StudyFolder

IMAGES_SAMPLED = 1000
MOST_SAMPLED_OF_A_CLASS = 200
# These take small images too, which show relatives as well. The quickest comes first.
RESIZABLE = (CPU_BACKBONE, Model.name, GPU_BACKBONE)
SEARCH_SIZE = 112


def settings_for_related_search(study: Study) -> Settings | None:
    """Choose the pretrained backbone whose features show related images: a quick one, or else a frozen one."""
    pretrained = [point.settings for point in study.points if point.settings.model.weights != "random"]
    if resizable := [settings for settings in pretrained if settings.model.name in RESIZABLE]:
        settings = min(resizable, key=lambda settings: RESIZABLE.index(settings.model.name))
        size = min(settings.model.image_size or SEARCH_SIZE, SEARCH_SIZE)
        return replace(settings, model=replace(settings.model, image_size=size))
    return max(pretrained, key=lambda settings: settings.method_info.freezes_backbone, default=None)


def _backbone_key(study: Study) -> str:
    settings = settings_for_related_search(study)
    return fingerprint(asdict(replace(settings.model, features="last")))[:8] if settings else "none"


def _record_id(collection: Collection) -> str:
    table = collection.table
    hashes = [table["image_hash"].to_numpy(), hash_texts(table["digest"].tolist())]
    hashes += [hash_repeated_texts(table[name]) for name in ("label", "group")]
    return digest(np.concatenate(hashes).tobytes())[:16]


def with_recorded_groups(collection: Collection, study: Study, folder: StudyFolder) -> Collection:
    """Take what an earlier command found in this very collection, with the study's backbone.

    A study keeps the finding that it ran with, so that adding an experiment does not change its split.
    """
    workspace = folder.workspace
    if collection.metadata is None or not (workspace.path / "related").exists():
        return collection
    record_id = _record_id(collection)
    for key in ((folder.record() or StudyRecord()).related_by, _backbone_key(study)):
        if record := workspace.related(record_id + key):
            return _settled(collection, record, key)
    return collection


def sample_to_search(collection: Collection) -> np.ndarray:
    """Pick the rows of some whole classes, since a few images of each would seldom include relatives."""
    rows: list[int] = []
    for own in shuffled_classes(collection.table):
        if len(rows) < IMAGES_SAMPLED:
            rows += own[:MOST_SAMPLED_OF_A_CLASS].tolist()
    return np.sort(rows)


def sample_has_related_images(collection: Collection, rows: np.ndarray, embeddings: Embeddings) -> bool:
    """Say whether the features of some rows show relatives that the groups do not keep together."""
    assert collection.metadata
    table = collection.table.iloc[rows].reset_index(drop=True)
    groups = Groups(table["group"], collection.groupings)
    return find_related(table, groups, collection.metadata.of_rows(rows), embeddings) is not groups


def regroup_by_features(
    collection: Collection, embeddings: Embeddings | None, study: Study, workspace: Workspace
) -> Collection:
    """Join the groups as all the images' features ask, and record that. Without features, the groups stand."""
    assert collection.metadata
    groups = before = Groups(collection.table["group"], collection.groupings)
    if embeddings:
        groups = find_related(collection.table, before, collection.metadata, embeddings)
    names = () if groups.names is before.names else tuple(groups.names.tolist())
    record = RelatedRecord(groupings=groups.groupings, notes=groups.notes, names=names)
    workspace.write_related(_record_id(collection) + _backbone_key(study), record)
    return _settled(collection, record, _backbone_key(study))


def _settled(collection: Collection, record: RelatedRecord, backbone_key: str) -> Collection:
    table = collection.table
    return replace(
        collection,
        table=table.assign(group=pd.Series(record.names, dtype=str)) if record.names else table,
        groupings=record.groupings,
        notes=tuple(dict.fromkeys(collection.notes + record.notes)),
        metadata=None,
        related_by=backbone_key,
    )
