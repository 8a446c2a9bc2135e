"""Setting up one trial with no study file, so with neither pydantic nor Ray."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import timm
import torch
from torch.optim.swa_utils import update_bn

from search_spaces.config.families import defaults_of_cell
from search_spaces.config.keys import from_dict
from search_spaces.config.settings import Model, Settings
from search_spaces.config.study import Source, Split
from search_spaces.config.training import Training
from search_spaces.shapes.subsets import draw_subset, hash_subset_images, list_subset_images
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.split import split_collection
from search_spaces.trials import make_spec, resolve_defaults
from storage.collection.loading import load_collection
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.weights import write_safetensors
from trainables.finetune.dry_run import hooks_of


def make_trial(
    workspace: Path,
    images: Path,
    settings: Settings,
    split: Split,
    seed: int = 0,
    sources: Mapping[str, str] | None = None,
) -> TrialFolder:
    """Write a trial's spec and list of images, ready for `run_trial`."""
    layout = Workspace.open(str(workspace), create=True)
    collection = load_collection(Source(path=str(images)), caches=[layout.cache / "digests.parquet"])
    index = SplitIndex(split_collection(collection.table, split), split)
    backbone = describe_backbone(settings.model, settings.method_info.trains_on_images)
    subset = draw_subset(index, settings.dataset)
    images_hash = hash_subset_images(index, subset, seed)
    spec = make_spec(resolve_defaults(settings, backbone), seed, backbone, subset, images_hash, sources or {})
    if settings.training.recipe:
        spec = replace(spec, own_hooks=hooks_of(settings.training.recipe, spec.recipe_source or ""))
    folder = layout.trial(spec.id)
    folder.write_inputs(
        replace(spec, images_root=collection.root.url), list_subset_images(index, subset, seed)
    )
    return folder


def default_inception(scratch: Path, image_size: int = 299) -> Settings:
    """Give the settings of a study that writes none, with no download.

    The weights are random, but have batch-norm statistics, so the recipe and its cost are those of pretrained ones.
    """
    file = scratch / f"inception-{image_size}.safetensors"
    if not file.exists():
        torch.manual_seed(0)
        network = timm.create_model("inception_v3")
        update_bn([torch.randn(8, 3, image_size, image_size)], network)
        write_safetensors(StoragePath(str(file)), network.state_dict())
    model = Model(weights=str(file), image_size=image_size, args={"aux_logits": False})
    return with_default_recipe(Settings(model=model))


def with_default_recipe(settings: Settings) -> Settings:
    """Give `training` the defaults of the backbone's family."""
    backbone = open_backbone(describe_backbone(settings.model, for_training=True))
    defaults = defaults_of_cell(backbone.training_defaults(backbone.meta_model()), settings, {}, ())
    return replace(settings, training=from_dict(Training, defaults))
