"""Computing the features in which a collection's related images are looked for."""

import logging
import math
from dataclasses import replace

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

MOST_IMAGES_ON_CPU = 20_000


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
    collection: Collection, study: Study, machines: Machines, most_images: float = math.inf
) -> Collection:
    """Look at a sample's features, and at all only if it shows relatives. An untrained network's show nothing.

    A collection that would need those of over `most_images` stays unsettled.
    """
    settings = settings_for_related_search(study)
    if collection.metadata is None or settings is None:
        return collection
    if any(grouping.is_order for grouping in collection.groupings):  # nothing joins stretches
        return replace(collection, metadata=None)
    backbone = (
        InputResolver(
            study.folder, StudyFolder.of(study).resolved_inputs(), pixel_range=collection.pixel_range
        )
        .backbone(settings)
        .frozen()
    )
    workspace = Workspace.open(study.workspace, create=True)
    log.info("Looking for related images, in the features of %s.", backbone.name)
    rows = sample_to_search(collection)
    embeddings = backbone_features(
        backbone, collection.table.iloc[rows], collection.root, workspace, machines
    )
    if not sample_has_related_images(collection, rows, embeddings):
        return regroup_by_features(collection, None, study, workspace)
    if len(collection.table) > most_images:
        return collection
    embeddings = backbone_features(backbone, collection.table, collection.root, workspace, machines)
    return regroup_by_features(collection, embeddings, study, workspace)


def find_related_before_running(collection: Collection, study: Study) -> Collection:
    """Do for `init` and `plan` what `run` would, unless that takes hours here or the backbone cannot be had."""
    machines = Machines()
    try:
        return find_related_by_features(
            collection, study, machines, math.inf if machines.has_gpus() else MOST_IMAGES_ON_CPU
        )
    except BadInput as problem:  # planning names the cause, where it matters
        log.debug("The search for related images is left to the run: %s", problem)
        return collection
