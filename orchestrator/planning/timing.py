"""How long trials and experiments would take: from a few timed steps here, or from their arithmetic on a GPU."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from orchestrator.planning.cells import Trial, distinct_trials
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.state import StudyState
from search_spaces.hashing import fingerprint
from search_spaces.splits.parts import TEST, VAL
from storage.cache.features import FeatureStore
from storage.cache.images import Cropped, originals_of
from storage.cache.shards import images_not_in
from trainables.backbones.network import VIEWS
from trainables.timing import Speeds, counted_speeds, seconds_per_crop, timed_speeds
from trainables.worker import Worker

IMAGES_TIMED = 5
# Saving a model takes about as long as building it.
BUILDS_PER_TRIAL = 2
# One pass of a solver over an image and a class, times its usual passes, for all penalties.
SOLVER_SECONDS_PER_SCORE = 1e-5


# What every run spends on imports, on Ray and on the report, and what each trial does on its files and on MLflow.
STARTING_SECONDS = 40
SECONDS_PER_TRIAL = 1.0


def _epochs_left(trial: Trial, reuse: Reuse) -> int:
    epochs = trial.spec.training.all_epochs if trial.method.trains_on_images else 1
    return 0 if reuse.is_whole else max(0, epochs - reuse.epochs)


def images_through_network(trial: Trial, reuse: Reuse) -> int:
    """Count a trial's training crops and scored images, if it runs all the epochs that it may."""
    validated, tested = (trial.index.count(trial.subset.labels, part) for part in (VAL, TEST))
    return _epochs_left(trial, reuse) * (trial.subset.train_images + validated) + tested


class TrialTimes:
    """Gives seconds with all of a worker's cores or its GPU. What it has counted once, such as features, it skips.

    Unless `is_timed`, the worker stands for one of a cluster's GPUs. `speeds` can be shared between studies.
    """

    def __init__(
        self,
        state: StudyState,
        worker: Worker,
        is_timed: bool = True,
        speeds: dict[str, Speeds] | None = None,
    ) -> None:
        self._state = state
        self._worker = worker
        self._is_timed = is_timed
        self._speeds = {} if speeds is None else speeds
        self._counted: dict[str, set[str]] = defaultdict(set)

    def seconds(self, trials: Sequence[Trial], reuse: Mapping[Trial, Reuse] | None = None) -> float:
        """Add up some trials, if each runs all the epochs that it may."""
        reuse = reuse or self._state.reuse.planned(trials)
        alike: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            training = trial.spec.training
            model = replace(trial.spec.model, views="one", layer_widths=())
            method = trial.spec.method if trial.method.trains_on_images else "frozen"
            alike[fingerprint([method, model.identity(), training.piece_size, training.precision])].append(
                trial
            )
        for key, (first, *_) in alike.items():
            if key not in self._speeds:
                self._speeds[key] = (
                    timed_speeds(first.spec, self._worker) if self._is_timed else counted_speeds(first.spec)
                )
        return sum(
            self._seconds_of(trial, self._speeds[key], _epochs_left(trial, reuse[trial]))
            for key, like in alike.items()
            for trial in like
        )

    def _seconds_of(self, trial: Trial, speeds: Speeds, epochs: int) -> float:
        spec = trial.spec
        cache = self._state.workspace.cache
        images = trial.images()[["image", "digest"]]
        seconds = 0.0
        if trial.method.freezes_backbone or spec.training.init == "probe":
            model = spec.frozen_model
            store = FeatureStore.of_backbone(cache, model)
            lacking = store.lacking(self._not_counted(store.folder.name, images))
            seconds += speeds.inference * VIEWS[model.views] * len(lacking) + self._reading_seconds(
                trial, lacking
            )
        if not trial.method.trains_on_images:
            return (
                seconds + epochs * SOLVER_SECONDS_PER_SCORE * trial.subset.train_images * trial.subset.classes
            )
        folder = Cropped.of(spec.model).folder_name
        seconds += self._reading_seconds(
            trial, images_not_in(cache / folder, self._not_counted(folder, images))
        )
        return (
            seconds
            + self._training_seconds(trial, speeds, images, epochs)
            + BUILDS_PER_TRIAL * speeds.building
        )

    def _training_seconds(self, trial: Trial, speeds: Speeds, images: pd.DataFrame, epochs: int) -> float:
        worker = self._worker
        originals = [
            each.read(self._state.plan.collection.root) for each in originals_of(images[:IMAGES_TIMED])
        ]
        crop = seconds_per_crop(trial.spec, originals, trial.subset.train_images, worker)
        # Beside a GPU, the loaders work while it does.
        loaders = worker.loader_processes
        step = max(speeds.training, crop / loaders) if loaders else speeds.training + crop / worker.threads
        scoring = speeds.inference * VIEWS[trial.spec.model.views]
        epoch = step * trial.subset.train_images + scoring * trial.index.count(trial.subset.labels, VAL)
        return epochs * epoch + scoring * trial.index.count(trial.subset.labels, TEST)

    def _not_counted(self, kind: str, images: pd.DataFrame) -> pd.DataFrame:
        new = images[[digest not in self._counted[kind] for digest in images["digest"].tolist()]]
        self._counted[kind].update(new["digest"].tolist())
        return new

    def _reading_seconds(self, trial: Trial, images: pd.DataFrame) -> float:
        """Time a few originals on one core, and scale to all."""
        sample = originals_of(images[:IMAGES_TIMED])
        began = time.monotonic()
        for original in sample:
            Cropped.of(trial.spec.model).pixels(original.read(self._state.plan.collection.root))
        return (time.monotonic() - began) / max(len(sample), 1) * len(images) / self._worker.threads


@dataclass(frozen=True, kw_only=True)
class ExperimentCost:
    """`images` and `hours` are upper bounds: a trial that stops early needs less."""

    trials: int
    images: int
    reused_epochs: int  # which come from other trials
    hours: float | None  # on this machine, if it was timed
    gpu_hours: float | None  # on a cluster, if one was given


def costs_by_experiment(
    state: StudyState,
    here: TrialTimes | None,
    on_gpu: TrialTimes | None,
    reuse: Mapping[Trial, Reuse] | None = None,
) -> dict[str, ExperimentCost]:
    """Count each remaining trial, and each image's features, for the first experiment that needs them."""
    counted: set[str] = set()
    costs = {}
    reuse = reuse or state.reuse.planned(state.remaining_trials())
    remaining = {trial.id: trial for trial in reuse}  # two cells may each have an object for one trial
    needed = defaultdict(list)
    for key, pending in state.pending().items():
        needed[state.plan.study.points[key.point].experiment].append(pending)
    for experiment in state.plan.study.experiments:
        trials = [
            remaining[trial.id] if trial.id else trial
            for trial in distinct_trials(needed[experiment])
            if trial.id not in counted
        ]
        counted |= {trial.id for trial in trials if trial.id}
        costs[experiment] = ExperimentCost(
            trials=len(trials),
            images=sum(images_through_network(trial, reuse[trial]) for trial in trials),
            reused_epochs=sum(reuse[trial].epochs for trial in trials if reuse[trial].source),
            hours=_hours(here, trials, reuse),
            gpu_hours=_hours(on_gpu, trials, reuse),
        )
    return costs


def _hours(times: TrialTimes | None, trials: list[Trial], reuse: Mapping[Trial, Reuse]) -> float | None:
    return (times.seconds(trials, reuse) + SECONDS_PER_TRIAL * len(trials)) / 3600 if times else None


def hours_in_all(costs: Mapping[str, ExperimentCost], on_gpu: bool = False) -> float:
    """Add up the experiments, and the start of a run."""
    hours = [cost.gpu_hours if on_gpu else cost.hours for cost in costs.values()]
    return sum(filter(None, hours)) + STARTING_SECONDS / 3600
