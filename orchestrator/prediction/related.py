"""Computing the features in which a collection's related images are looked for."""

import logging

import numpy as np
import pandas as pd

from orchestrator.execution.machines import Machines
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.related import (
    regroup_by_features,
    sample_has_related_images,
    sample_to_search,
    settings_for_related_search,
)
from orchestrator.prediction.features import store_features
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.related.embeddings import Embeddings
from search_spaces.trials import BackboneSpec
from storage.collection.loading import Collection
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder
from trainables.inference.features import NOT_FINITE, FeatureExtractor, all_finite

log = logging.getLogger("longtail.planning")


def backbone_features(
    backbone: BackboneSpec, images: pd.DataFrame, root: StoragePath, workspace: Workspace, machines: Machines
) -> Embeddings:
    """Give each image's features. Trials on the same frozen backbone find them stored."""
    extractor = FeatureExtractor.of_backbone(backbone, workspace.cache)
    store_features(extractor, images, root, machines)
    features = extractor.load(images, root, machines.worker_here())
    if not all_finite(features):
        raise BadInput(NOT_FINITE)
    return Embeddings.of_features(
        *np.split(features.numpy(), np.cumsum(backbone.layer_widths[:-1], dtype=int), axis=1)
    )


def find_related_by_features(
    collection: Collection, study: Study, workspace: Workspace, machines: Machines
) -> Collection:
    """Look at a sample's features, and at all only if it shows relatives. An untrained network's show nothing."""
    settings = settings_for_related_search(study)
    if collection.metadata is None or settings is None:
        return collection
    backbone = (
        InputResolver(
            study.folder, StudyFolder.of(study).resolved_inputs(), pixel_range=collection.pixel_range
        )
        .backbone(settings)
        .frozen()
    )
    log.info("Looking for related images, in the features of %s.", backbone.name)
    rows = sample_to_search(collection)
    embeddings = backbone_features(
        backbone, collection.table.iloc[rows], collection.root, workspace, machines
    )
    if not sample_has_related_images(collection, rows, embeddings):
        return regroup_by_features(collection, None, study, workspace)
    embeddings = backbone_features(backbone, collection.table, collection.root, workspace, machines)
    return regroup_by_features(collection, embeddings, study, workspace)
