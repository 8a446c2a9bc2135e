"""Setting up one trial with no study file, so with neither pydantic nor Ray."""

from dataclasses import replace
from pathlib import Path

from search_spaces.config.settings import Settings
from search_spaces.config.study import Source, Split
from search_spaces.shapes.subsets import SplitIndex
from search_spaces.splits.split import split_collection
from search_spaces.trials import make_spec, resolve
from storage.collection.loading import load_collection
from storage.workspace.layout import TrialFolder, Workspace
from trainables.backbones.timm_backbone import describe_network


def make_trial(
    workspace: Path,
    images: Path,
    settings: Settings,
    split: Split,
    seed: int = 0,
    loss_source: str | None = None,
) -> TrialFolder:
    """Write a trial's spec and list of images, ready for `run_trial`."""
    space = Workspace.open(str(workspace), create=True)
    collection = load_collection(Source(path=str(images)), caches=[space.cache / "digests.parquet"])
    pool, network = (
        SplitIndex(split_collection(collection.table, split), split),
        describe_network(settings.model, settings.method),
    )
    draw = pool.draw(settings.dataset)
    spec = make_spec(
        resolve(settings, network), seed, network, draw, pool.images_hash(draw, seed), loss_source
    )
    folder = space.trial(spec.id)
    folder.write_inputs(replace(spec, images_root=collection.root.url), pool.images(draw, seed))
    return folder
