"""Computing all that a study lacks, in three steps: shared inputs, the trials, and then remedies and test sets."""

import itertools
import logging
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.execution.capacity import MOST_THREADS, Capacity, ComputeOptions, threads_in_environment
from orchestrator.execution.events import Event, Listener, TrialsEnded
from orchestrator.execution.in_process import in_process_executor
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.preparation import (
    Uses,
    feature_chunks,
    frozen_images,
    images_of,
    stage_weights,
    uncached_images,
)
from orchestrator.execution.ray.session import ray_log_file, ray_session
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.sharing import kept_threads
from orchestrator.execution.tasks import (
    CacheImages,
    Chunk,
    ComputeFeatures,
    FitRemedies,
    Result,
    ScoreTestSet,
    Work,
)
from orchestrator.execution.watchdog import GRACE_SECONDS, TimeLimits, handling_signal
from orchestrator.planning.cells import Cell, Trial, backbones_of, trials_of
from orchestrator.planning.plan import Plan
from orchestrator.planning.provenance import record_provenance
from orchestrator.planning.state import StudyState
from orchestrator.terminal import progress_bar
from search_spaces.remedies import remedies_to_fit
from search_spaces.trials import Provenance
from search_spaces.wording import counted
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.libraries import open_backbone

if TYPE_CHECKING:
    from orchestrator.execution.ray.executor import RayExecutor

log = logging.getLogger("longtail.execution")


class Executor(Protocol):
    """Runs work and trials. It decides where, but never what or in which order."""

    capacity: Capacity
    # Where the work runs, to complete the sentence "12 trials to run ...".
    description: str

    def run_work(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], limits: TimeLimits
    ) -> Iterator[Result | JobFailure]:
        """Yield each chunk's result or its failure, in order, until the deadline."""

    def run_trials(self, scheduler: Scheduler) -> None:
        """Run the scheduler's jobs until it has none left."""


class Runner:
    """Drives one executor through a study's missing work, and tells the listeners."""

    def __init__(self, state: StudyState, options: ComputeOptions, lock_lost: threading.Event) -> None:
        self._state = state.only(options.only)
        self._options = options
        self._lock_lost = lock_lost
        self._listeners: Sequence[Listener] = ()
        self._provenance: Provenance | None = None

    def has_work(self) -> bool:
        return bool(
            self._state.remaining_trials() or _lacking_remedies(self._state) or self._state.lacking_scores()
        )

    def resume_stopped_trials(self) -> None:
        for trial in self._state.all_trials():
            if trial.id in self._state.trials.stopped:
                self._state.workspace.trial(trial.id).stop_request.remove()
                self._state.set_outcome(trial.id)

    def _get_ready(self) -> None:
        """Record what this run is made with, and settle the threads of its trials."""
        state, options = self._state, self._options
        self._provenance = record_provenance(state.plan.study, state.workspace)
        kept = [
            kept_threads(trial, state.reuse.stored(trial), state.plan.study, MOST_THREADS) or 1
            for trial in state.remaining_trials()
        ]
        # A repeat from `study-as-run.yaml` goes by that file, wherever it runs.
        usual = None if state.plan.study.as_run.threads else threads_in_environment()
        self._options = replace(options, threads=options.threads or usual, kept_threads=max(kept, default=1))

    def check_and_stage_weights(self) -> None:
        """Find out, before anything starts, whether the starting weights can be had."""
        stage_weights(self._trials_needing_weights(), self._state.workspace.cache)

    def _trials_needing_weights(self) -> list[Trial]:
        unscored = [cell for cell, _ in self._state.lacking_scores()]
        return self._state.possible_trials() + trials_of(_lacking_remedies(self._state) + unscored)

    def run(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        self._get_ready()
        with self._open_executor() as executor:
            for trial in self._state.possible_trials():
                executor.capacity.workers_for(trial.workers)  # refuses one that could never start
            remaining = self._state.remaining_trials()
            log.info("%s to run %s", counted(len(remaining), "trial"), executor.description)
            if executor.capacity.waits_for_gpus:
                log.info("No GPU is up yet. Waiting for the autoscaler to bring GPUs.")
            for experiments in self._stages():
                self._run_experiments(executor, self._state.only(experiments))

    @contextmanager
    def handing_over(self) -> Iterator[list[Job]]:
        """Do what comes before and after the trials. The caller runs those, on the Ray that is open meanwhile."""
        self._get_ready()
        with self._open_ray(log_file=None) as executor:
            jobs = self._scheduler(executor, self._state).hand_over()
            self._prepare_inputs(
                executor, images_of(self._state.remaining_trials()), self._state.plan.collection.root
            )
            yield jobs
            executor.log_stalls(jobs)
            state = StudyState(self._state.plan).only(self._state.experiments)
            self._fit_remedies(executor, state)
            self._score_test_sets(executor, state)

    def _stages(self) -> list[list[str]]:
        """Divide the experiments to run into those of `run_first`, and the others."""
        study = self._state.plan.study
        wanted = self._state.experiments
        first = [name for name in wanted if name in study.run_first]
        others = [name for name in wanted if name not in study.run_first]
        return [stage for stage in (first, others) if stage]

    def _run_experiments(self, executor: Executor, state: StudyState) -> None:
        remaining = state.remaining_trials()
        scheduler = self._scheduler(executor, state)
        if remaining:
            self._prepare_inputs(executor, images_of(remaining), state.plan.collection.root)
            with _pausing_on_sigterm(scheduler):
                executor.run_trials(scheduler)
            self._emit(TrialsEnded())
        self._fit_remedies(executor, state)
        self._score_test_sets(executor, state)

    def _scheduler(self, executor: Executor, state: StudyState) -> Scheduler:
        return Scheduler(
            state,
            executor.capacity,
            self._emit,
            deadline=self._options.deadline,
            stall_seconds=self._options.stall_seconds,
            lock_lost=self._lock_lost,
            threads=self._options.threads,
            provenance=self._provenance,
        )

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _open_executor(self) -> AbstractContextManager[Executor]:
        plan = self._state.plan
        options = self._options
        if options.in_process:
            return in_process_executor(options, [1] if options.all_cores else workers_sharing_cores(plan))
        return self._open_ray(ray_log_file(plan.workspace))

    @contextmanager
    def _open_ray(self, log_file: Path | None) -> Iterator["RayExecutor"]:
        options = self._options
        log.info("Starting Ray")
        for_ray_train = max(workers_sharing_cores(self._state.plan)) > 1
        with ray_session(options.address, log_file, for_ray_train) as joined:
            # This imports Ray, which must come after the session has set its environment.
            from orchestrator.execution.ray.executor import RayExecutor

            for backbone in backbones_of(self._trials_needing_weights() if joined else ()):
                open_backbone(backbone).stage_published_weights(self._state.workspace.cache)
            yield RayExecutor(
                self._state,
                options,
                workers_sharing_cores(self._state.plan),
                joined=joined,
            )

    def _prepare_inputs(self, executor: Executor, uses: Uses, root: StoragePath) -> None:
        """Fill the caches. A trial makes for itself whatever is still missing, and fails if it cannot."""
        cache = self._state.workspace.cache
        wanted = uncached_images(uses, cache, executor.capacity.trials_at_once)
        list(self._run_stage("Resizing images", executor, CacheImages(cache, root), wanted))
        for extractor, images in frozen_images(uses, cache):
            chunks = feature_chunks(extractor.store.lacking(images), executor.capacity.slots)
            work = ComputeFeatures(extractor, root)
            for chunk, features in self._run_stage("Extracting features", executor, work, chunks):
                if not isinstance(features, JobFailure):
                    extractor.store.add(chunk["digest"].tolist(), *features)

    def _fit_remedies(self, executor: Executor, state: StudyState) -> None:
        cells = _lacking_remedies(state)
        remedies_of: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            assert cell.trial
            remedies_of[cell.trial.id] += remedies_to_fit(cell.settings.remedy, cell.trial.spec)
        wanted = []
        for trial in trials_of(cells):
            folder = state.workspace.trial(trial.id)
            # The collection may have moved since the trial ran.
            folder.write_inputs(trial.spec, trial.images())
            folder.tidy()
            wanted.append((folder, remedies_of[trial.id]))
        for (folder, _), result in self._run_stage(
            "Fitting remedies", executor, FitRemedies(), wanted, lambda _: 1
        ):
            if isinstance(result, JobFailure):
                folder.fail(f"Fitting a remedy: {result.cause}")

    def _score_test_sets(self, executor: Executor, state: StudyState) -> None:
        for test_set, pairs in itertools.groupby(state.lacking_scores(), key=lambda pair: pair[1]):
            cells = [cell for cell, _ in pairs]
            remedies_of: dict[TrialFolder, set[str]] = defaultdict(set)
            for cell in cells:
                assert cell.trial
                folder = state.workspace.trial(cell.trial.id)
                remedies_of[folder].add(folder.applied_remedy(cell.settings.remedy))
            images = test_set.listed.assign(split="test")
            uses = [
                (trial.spec, images[images["label"].isin(trial.subset.labels)]) for trial in trials_of(cells)
            ]
            self._prepare_inputs(executor, uses, test_set.root)
            work = ScoreTestSet(test_set.id, test_set.listed, test_set.root)
            wanted = [(folder, sorted(remedies)) for folder, remedies in remedies_of.items()]
            for (folder, _), result in self._run_stage(
                f"Scoring {test_set.name}", executor, work, wanted, lambda _: 1
            ):
                if isinstance(result, JobFailure):
                    folder.fail(f"Scoring the test set {test_set.name}: {result.cause}")

    def _run_stage(
        self,
        title: str,
        executor: Executor,
        work: Work[Chunk, Result],
        chunks: Sequence[Chunk],
        size_of: Callable[[Any], int] = len,
    ) -> Iterator[tuple[Chunk, Result | JobFailure]]:
        """Yield each chunk that gets done with its result, and show the progress and the failures."""
        if not chunks:
            return
        log.debug("%s", title)
        causes = set()
        done = 0
        total = sum(map(size_of, chunks))
        with progress_bar(title) as progress:
            progress(done, total)
            results = executor.run_work(work, chunks, self._options.time_limits)
            for result, chunk in zip(results, chunks, strict=False):
                done += size_of(chunk)
                progress(done, total)
                if isinstance(result, JobFailure):
                    level = logging.DEBUG if result.cause in causes else logging.WARNING
                    log.log(level, "%s failed in part: %s", title, result.cause)
                    causes.add(result.cause)
                yield chunk, result


@contextmanager
def _pausing_on_sigterm(scheduler: Scheduler) -> Iterator[None]:
    """Let running trials reach a checkpoint before the run stops. A second SIGTERM or the grace's end stops it."""
    interrupt = threading.Timer(GRACE_SECONDS, os.kill, [os.getpid(), signal.SIGTERM])
    interrupt.daemon = True

    def on_sigterm(*_: object) -> None:
        if interrupt.ident:
            raise KeyboardInterrupt
        scheduler.end_time_now()
        interrupt.start()

    with handling_signal(signal.SIGTERM, on_sigterm):
        try:
            yield
        finally:
            interrupt.cancel()
    if interrupt.ident:
        raise KeyboardInterrupt


def _lacking_remedies(state: StudyState) -> list[Cell]:
    return [cell for cell in state.runnable() if state.lacks_remedy(cell)]


def workers_sharing_cores(plan: Plan) -> list[int]:
    """List each trial's workers. Those on frozen features are over too soon to count, unless there are no others."""
    trials = trials_of(plan.grid_cells)
    for search in plan.searches:
        if extreme_trials := trials_of(search.extremes):
            trials += 2 * [max(extreme_trials, key=lambda trial: trial.workers)]  # at least two run at once
    return [trial.workers for trial in trials if trial.method.trains_on_images] or [1] * len(trials)
