"""The workspace that a model came from. An export holds no photographs, and its workspace knows where they are."""

import logging
from dataclasses import dataclass

import pandas as pd

from storage.collection.corrections import DROPPED
from storage.fs.paths import AnyPath, StoragePath, resolve_path
from storage.workspace.examples import Examples
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.model_files import SavedModel

log = logging.getLogger("longtail.select")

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


def find_origin(model: SavedModel, workspace: AnyPath | None) -> ModelOrigin:
    """Look for the model's trial: in the workspace given, or else around the model and under `runs/`."""
    runs = StoragePath(resolve_path("runs"))
    around = [model.folder.parent, model.folder.parent.parent.parent]
    places = (
        [StoragePath(resolve_path(workspace))]
        if workspace
        else [*around, *(runs / name for name in runs.names())]
    )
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
    root = StoragePath(spec.images_root)
    collection = workspace.collection(spec.collection)
    table = collection.table()
    excluded = collection.excluded()
    return ModelOrigin(
        workspace.path.url,
        labelled=table[["label", "digest"]].assign(url=[(root / image).url for image in table["image"]]),
        dropped=tuple((root / image).url for image in excluded["image"][excluded["reason"] == DROPPED]),
        images_root=root.url,
        examples=Examples.recall(workspace, spec.collection, root),
    )
