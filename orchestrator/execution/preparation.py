"""What is made once before the trials, rather than by each: starting weights, cached images and features."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from orchestrator.planning.cells import Trial, backbones_of
from search_spaces.config.references import FILE
from search_spaces.trials import TrialSpec
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import SHARD_IMAGES, Cropped, ImageForm, Original, Resized, originals_of
from storage.cache.shards import images_not_in
from storage.fs.paths import StoragePath
from storage.workspace.staged_files import stage_file
from trainables.backbones.libraries import open_backbone
from trainables.inference.features import FeatureExtractor

SMALLEST_TASK = 32
# Features are extracted in about this many steps, so that the progress bar moves and a stop loses little.
FEATURE_STEPS = 30
FEATURE_BATCH = 32


def stage_weights(trials: Sequence[Trial], cache: StoragePath) -> None:
    """Fetch and check the starting weights, and put the user's files where every worker can read them."""
    files = {each.id: each.url for trial in trials for each in trial.spec.references if each.kind == FILE}
    for backbone in backbones_of(trial for trial in trials if not trial.spec.model.starting_trial):
        open_backbone(backbone).check_weights(cache)
        files |= {backbone.weights: backbone.weights_file} if backbone.weights_file else {}
    for file_digest, url in files.items():
        stage_file(url, file_digest, cache)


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


Uses = Sequence[tuple[TrialSpec, pd.DataFrame]]


def images_of(trials: Iterable[Trial]) -> Uses:
    """Pair each trial with the images that it will read."""
    return [(trial.spec, trial.images()[["image", "digest", "split"]]) for trial in _smallest_first(trials)]


def uncached_images(uses: Uses, cache: StoragePath, at_once: int) -> list[dict[Original, list[ImageForm]]]:
    """List, in chunks, the forms of images that the trials which train on images will read and the cache lacks."""
    used: dict[ImageForm, list[pd.DataFrame]] = defaultdict(list)
    for spec, images in uses:
        if spec.method_info.trains_on_images:
            used[Resized.of(spec.model)].append(images[images["split"] == "train"])
            used[Cropped.of(spec.model)].append(images[images["split"] != "train"])
    forms_of: dict[Original, list[ImageForm]] = defaultdict(list)
    for form, tables in used.items():
        for original in originals_of(images_not_in(cache / form.folder_name, pd.concat(tables))):
            forms_of[original].append(form)
    wanted = list(forms_of.items())
    return [dict(wanted[chunk]) for chunk in _chunks(len(wanted), SHARD_IMAGES, at_once)]


def frozen_images(uses: Uses, cache: StoragePath) -> list[tuple[FeatureExtractor, pd.DataFrame]]:
    """List each frozen backbone that is there already, with the images whose features its trials will read."""
    by_store: dict[FeatureStore, list[tuple[TrialSpec, pd.DataFrame]]] = defaultdict(list)
    for spec, images in uses:
        if spec.method_info.freezes_backbone and not spec.model.starting_trial:
            by_store[FeatureStore.of_backbone(cache, spec.frozen_model)].append((spec, images))
    return [
        (
            FeatureExtractor.of_backbone(sharing[0][0].frozen_model, cache),
            pd.concat([images for _, images in sharing]),
        )
        for sharing in by_store.values()
    ]
