"""The workspace that a model came from. An export holds no photographs, and its workspace knows where they are."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from storage.collection.corrections import DROPPED
from storage.fs.links import Link
from storage.fs.paths import AnyPath, StoragePath, resolve_path
from storage.fs.records import read_record, write_record
from storage.workspace.examples import Examples
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.model_files import SavedModel

log = logging.getLogger("longtail.select")

WORKSPACE_LINK = "origin.json"
NO_IMAGES = pd.DataFrame(columns=["url", "label", "digest"], dtype=str)


@dataclass(frozen=True)
class ModelOrigin:
    """`labelled` has the `url`, `label` and `digest` of the model's collection, and `dropped` the URLs left out."""

    workspace: str | None
    labelled: pd.DataFrame
    dropped: tuple[str, ...] = ()
    images_root: str = "."
    examples: Examples | None = None


NO_ORIGIN = ModelOrigin(None, NO_IMAGES)


def write_workspace_link(staging: StoragePath, model: StoragePath, workspace: Workspace) -> None:
    """Name its workspace in an export that is being staged."""
    write_record(staging / WORKSPACE_LINK, Link.to(workspace.path.url, model))


def find_workspace(model: StoragePath | None) -> Workspace | None:
    """Return the workspace that an export names, or that a trial's own model lies in, if it is still there."""
    if model is None:
        return None
    link = read_record(model / WORKSPACE_LINK, Link)
    workspace = Workspace(link.follow(model) if link else model.parent.parent.parent)
    with suppress(OSError):  # a bucket may be out of reach from here
        return workspace if workspace.exists() else None
    return None


def find_origin(model: SavedModel, workspace: AnyPath | None) -> ModelOrigin:
    """Look for the model's trial: in the workspace given, or else in its own, or else beside the model."""
    if workspace:
        places = [StoragePath(resolve_path(workspace))]
    else:
        own = find_workspace(model.folder)
        runs = model.folder.parent / "runs"
        places = [own.path] if own else [model.folder.parent, *(runs / name for name in runs.names())]
    for place in places:
        trial = TrialFolder(place / "trials" / model.trial_id)
        if trial.has_inputs():
            return _read_origin(Workspace.open(place.url), trial)
    log.warning(
        "Note: the workspace that made %s was not found, so nothing is known of its labelled images but their bytes. "
        "Give it with --workspace to see examples of each class.",
        model.folder,
    )
    return ModelOrigin(places[0].url if workspace else None, NO_IMAGES)


def _read_origin(workspace: Workspace, trial: TrialFolder) -> ModelOrigin:
    spec = trial.spec()
    collection = workspace.collection(spec.collection)
    record = collection.record()
    root = record.root(workspace.path) if record else StoragePath(spec.images_root)
    table = collection.table()
    excluded = collection.excluded()
    return ModelOrigin(
        workspace.path.url,
        labelled=table[["label", "digest"]].assign(
            url=[resolve_path(image, root.url) for image in table["image"]]
        ),
        dropped=tuple(
            resolve_path(image, root.url) for image in excluded["image"][excluded["reason"] == DROPPED]
        ),
        images_root=root.url,
        examples=Examples.recall(workspace, spec.collection, root),
    )
