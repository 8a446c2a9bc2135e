"""What is made once before the trials, rather than by each: starting weights, cached images and features."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from orchestrator.planning.cells import Trial, backbones_of
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import SHARD_IMAGES, Cropped, ImageForm, Original, Resized, originals_of
from storage.cache.shards import images_not_in
from storage.fs.paths import StoragePath
from trainables.backbones.libraries import open_backbone
from trainables.backbones.weights import stage_weights_file
from trainables.inference.features import FeatureExtractor

SMALLEST_TASK = 32
# Features are extracted in about this many steps, so that the progress bar moves and a stop loses little.
FEATURE_STEPS = 30
FEATURE_BATCH = 32


def stage_weights(trials: Iterable[Trial], cache: StoragePath) -> None:
    """Fetch and check the starting weights, and put a user's file where every worker can read it."""
    for backbone in backbones_of(trials):
        open_backbone(backbone).check_weights(cache)
        stage_weights_file(backbone, cache)


def _smallest_first(trials: Iterable[Trial]) -> list[Trial]:
    """Order trials so that a small dataset lies in few shards, and a node fetches little for it."""
    return sorted(trials, key=lambda trial: trial.subset.train_images)


def _chunks(length: int, largest: int, at_once: int) -> list[slice]:
    """Cut into as few even chunks as keep every worker busy."""
    count = math.ceil(length / largest / at_once) * at_once
    size = max(SMALLEST_TASK, math.ceil(length / max(count, 1)))
    return [slice(start, start + size) for start in range(0, length, size)]


def feature_chunks(images: pd.DataFrame, at_once: int = 1) -> list[pd.DataFrame]:
    """Cut into whole batches."""
    batches = math.ceil(len(images) / max(FEATURE_STEPS, at_once) / FEATURE_BATCH)
    size = min(SHARD_FEATURES, FEATURE_BATCH * max(2, batches))
    return [images.iloc[start : start + size] for start in range(0, len(images), size)]


def uncached_images(
    trials: Sequence[Trial], cache: StoragePath, at_once: int
) -> list[dict[Original, list[ImageForm]]]:
    """List, in chunks, the forms of images that the trials which train on images will read and the cache lacks."""
    used: dict[ImageForm, list[pd.DataFrame]] = defaultdict(list)
    for trial in _smallest_first(trial for trial in trials if trial.method.trains_on_images):
        images = trial.images()[["image", "digest", "split"]]
        used[Resized.of(trial.spec.model)].append(images[images["split"] == "train"])
        used[Cropped.of(trial.spec.model)].append(images[images["split"] != "train"])
    forms_of: dict[Original, list[ImageForm]] = defaultdict(list)
    for form, tables in used.items():
        for original in originals_of(images_not_in(cache / form.folder_name, pd.concat(tables))):
            forms_of[original].append(form)
    wanted = list(forms_of.items())
    return [dict(wanted[chunk]) for chunk in _chunks(len(wanted), SHARD_IMAGES, at_once)]


def frozen_images(trials: Sequence[Trial], cache: StoragePath) -> list[tuple[FeatureExtractor, pd.DataFrame]]:
    """List each frozen backbone of the trials, with the images whose features they will read."""
    trials_by_store: dict[FeatureStore, list[Trial]] = defaultdict(list)
    for trial in _smallest_first(trial for trial in trials if trial.method.freezes_backbone):
        trials_by_store[FeatureStore.of_backbone(cache, trial.spec.frozen_model)].append(trial)
    return [
        (
            FeatureExtractor.of_backbone(sharing[0].spec.frozen_model, cache),
            pd.concat([trial.images()[["image", "digest"]] for trial in sharing]),
        )
        for sharing in trials_by_store.values()
    ]
