"""What is made once before the trials, rather than by each: starting weights, cached images and features."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from orchestrator.execution.tasks import CacheImagesTask, ExtractFeaturesTask
from orchestrator.planning.cells import Trial, backbones_of
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import SHARD_IMAGES, Cropped, ImageForm, Original, Resized, originals_of
from storage.cache.shards import images_not_in
from storage.fs.paths import StoragePath
from trainables.backbones.libraries import open_backbone
from trainables.backbones.weights import stage_weights_file

SMALLEST_TASK = 32
# Features are extracted in about this many steps, so that the progress bar moves and a stop loses little.
FEATURE_STEPS = 30
FEATURE_BATCH = 32
FEW_IMAGES = 1000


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


def feature_chunks(length: int, at_once: int = 1, largest: int = SHARD_FEATURES) -> list[slice]:
    """Cut into whole batches."""
    batches = math.ceil(length / max(FEATURE_STEPS, at_once) / FEATURE_BATCH)
    size = min(largest, FEATURE_BATCH * max(2, batches))
    return [slice(start, start + size) for start in range(0, length, size)]


def image_tasks(
    trials: Sequence[Trial], cache: StoragePath, root: StoragePath, at_once: int
) -> list[CacheImagesTask]:
    """List the tasks that cache what the trials that train on images will read."""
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
    return [
        CacheImagesTask(cache, root, dict(wanted[chunk]))
        for chunk in _chunks(len(wanted), SHARD_IMAGES, at_once)
    ]


def feature_tasks(
    trials: Sequence[Trial], cache: StoragePath, root: StoragePath, at_once: int
) -> list[ExtractFeaturesTask]:
    """List the tasks that extract what the trials on frozen features will read."""
    trials_by_store: dict[FeatureStore, list[Trial]] = defaultdict(list)
    for trial in _smallest_first(trial for trial in trials if trial.method.freezes_backbone):
        trials_by_store[FeatureStore.of_backbone(cache, trial.spec.model)].append(trial)
    tasks = []
    for store, sharing in trials_by_store.items():
        images = store.lacking(pd.concat([trial.images()[["image", "digest"]] for trial in sharing]))
        for chunk in feature_chunks(len(images), at_once):
            tasks.append(ExtractFeaturesTask(cache, root, sharing[0].spec.model, images.iloc[chunk]))
    return tasks


def suits_a_trials_worker(tasks: Sequence[ExtractFeaturesTask], trials: Sequence[Trial]) -> bool:
    """Say whether one trial should extract all these features, while fine-tunes keep the other workers busy.

    Ray never gives a task's process to a trial, and for a few images a new process costs more than the work.
    """
    has_fine_tunes = any(not trial.method.freezes_backbone for trial in trials)
    have_one_worker = all(trial.workers == 1 for trial in trials if trial.method.freezes_backbone)
    return has_fine_tunes and have_one_worker and sum(task.size for task in tasks) <= FEW_IMAGES
