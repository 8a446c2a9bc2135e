"""How long some trials would take on this machine, from a few timed steps of each network."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from orchestrator.planning.cells import Trial
from orchestrator.planning.state import StudyState
from search_spaces.hashing import fingerprint
from search_spaces.splits.parts import TEST, VAL
from storage.cache.features import FeatureStore
from storage.cache.images import Cropped, originals_of
from storage.cache.shards import images_not_in
from trainables.backbones.network import VIEWS
from trainables.timing import StepTimer, seconds_per_crop
from trainables.worker import Worker

IMAGES_TIMED = 5
# Saving a model takes about as long as building it.
BUILDS_PER_TRIAL = 2
# One pass of a solver over an image and a class, times its usual passes, for all penalties.
SOLVER_SECONDS_PER_SCORE = 1e-5


def time_on_this_machine(state: StudyState, trials: Sequence[Trial], worker: Worker) -> float:
    """Return seconds, with all cores or one GPU, if every trial runs all the epochs that it may."""
    alike: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        training = trial.spec.training
        key = [trial.spec.method, trial.spec.model.identity(), training.piece_size, training.precision]
        alike[fingerprint(key)].append(trial)
    return sum(_time_alike(state, like_trials, worker) for like_trials in alike.values())


def _time_alike(state: StudyState, trials: Sequence[Trial], worker: Worker) -> float:
    first = trials[0]
    cache = state.workspace.cache
    timer = StepTimer(first.spec, worker)
    inference = timer.inference()
    images = pd.concat([trial.images()[["image", "digest"]] for trial in trials])
    seconds = 0.0
    if first.method.freezes_backbone or first.spec.training.init == "probe":
        model = replace(first.spec.model, views="one") if first.method.trains_on_images else first.spec.model
        lacking = FeatureStore.of_backbone(cache, model).lacking(images)
        passes = len(lacking) * VIEWS[model.views] / VIEWS[first.spec.model.views]
        seconds += inference * passes + _reading_seconds(state, first, lacking) / worker.threads
    if not first.method.trains_on_images:
        scores = sum(trial.subset.train_images * trial.subset.classes for trial in trials)
        return seconds + SOLVER_SECONDS_PER_SCORE * scores

    uncached = images_not_in(cache / Cropped.of(first.spec.model).folder_name, images)
    seconds += _reading_seconds(state, first, uncached) / worker.threads
    step = timer.training()
    originals = [each.read(state.plan.collection.root) for each in originals_of(images[:IMAGES_TIMED])]
    for trial in trials:
        crop = seconds_per_crop(trial.spec, originals, trial.subset.train_images, worker)
        # Beside a GPU, the loaders work while it does.
        training = (
            max(step, crop / worker.loader_processes)
            if worker.loader_processes
            else step + crop / worker.threads
        )
        epochs_done = len(state.workspace.trial(trial.id).history()) if trial.id else 0
        epoch = training * trial.subset.train_images + inference * trial.index.count(trial.subset.labels, VAL)
        seconds += (trial.spec.training.all_epochs - epochs_done) * epoch
        seconds += (
            inference * trial.index.count(trial.subset.labels, TEST)
            + BUILDS_PER_TRIAL * timer.building_seconds
        )
    return seconds


def _reading_seconds(state: StudyState, trial: Trial, images: pd.DataFrame) -> float:
    """Time a few originals on one core, and scale to all."""
    sample = originals_of(images[:IMAGES_TIMED])
    began = time.monotonic()
    for original in sample:
        Cropped.of(trial.spec.model).pixels(original.read(state.plan.collection.root))
    return (time.monotonic() - began) / max(len(sample), 1) * len(images)
