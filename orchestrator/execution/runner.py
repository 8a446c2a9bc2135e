"""Computing all that a study lacks, in three steps: shared inputs, the trials, and then remedies."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.execution.capacity import Capacity, ResourceLimits
from orchestrator.execution.events import Event, Listener, StageEnded, StageProgressed
from orchestrator.execution.executor import AnyTask, Executor
from orchestrator.execution.in_process import in_process_executor
from orchestrator.execution.preparation import (
    feature_tasks,
    image_tasks,
    stage_weights,
    suits_a_trials_worker,
)
from orchestrator.execution.ray.session import ray_log_file, ray_session
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.tasks import ExtractFeaturesTask, FitRemediesTask
from orchestrator.planning.cells import Cell, Trial, trials_of
from orchestrator.planning.plan import Plan
from orchestrator.planning.state import StudyState
from search_spaces.errors import BadInput
from search_spaces.remedies import remedies_to_fit
from search_spaces.wording import counted

log = logging.getLogger("longtail.execution")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run computes. None of this changes what a trial is."""

    in_process: bool = False
    address: str | None = None
    only: tuple[str, ...] = ()  # experiments; all, if empty
    max_hours: float | None = None
    # In this process, a trial usually gets the cores that it would get under Ray, and so the very same scores.
    all_cores: bool = False
    limits: ResourceLimits = field(default_factory=ResourceLimits)

    def __post_init__(self) -> None:
        if self.in_process and self.address:
            raise BadInput("--in-process uses no Ray, so it cannot take --address. Give one of the two.")
        if self.max_hours is not None and self.max_hours < 0:
            raise BadInput(f"max_hours is at least 0, not {self.max_hours}.")

    def deadline_from_now(self) -> float:
        return math.inf if self.max_hours is None else time.time() + 3600 * self.max_hours


class Runner:
    """Drives one executor through a study's missing work, and tells the listeners."""

    def __init__(
        self, state: StudyState, options: RunOptions, deadline: float, lock_lost: threading.Event
    ) -> None:
        self._state = state
        self._options = options
        self._deadline = deadline
        self._lock_lost = lock_lost
        self._listeners: Sequence[Listener] = ()

    @property
    def only(self) -> tuple[str, ...]:
        return self._options.only

    def has_work(self) -> bool:
        return bool(
            self._state.remaining_trials(self._options.only)
            or self._cells_lacking_remedies(self._options.only)
        )

    def check_and_stage_weights(self) -> None:
        """Find out, before anything starts, whether the starting weights can be had."""
        only = self._options.only
        trials = self._state.possible_trials(only) + trials_of(self._cells_lacking_remedies(only))
        stage_weights(trials, self._state.workspace.cache)

    def run(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        with self._open_executor() as executor:
            for trial in self._state.possible_trials(self._options.only):
                executor.capacity.workers_for(trial.workers)  # refuses one that could never start
            remaining = self._state.remaining_trials(self._options.only)
            log.info("%s to run %s", counted(len(remaining), "trial"), executor.description)
            if executor.capacity.waits_for_gpus:
                log.info("No GPU is up yet. Waiting for the autoscaler to bring GPUs.")
            for experiments in self._stages():
                self._run_experiments(executor, experiments)

    @contextmanager
    def handing_over(self, trials: Sequence[Trial]) -> Iterator[Capacity]:
        """Do what comes before and after some trials. The caller runs those, on the Ray that is open meanwhile."""
        with self._open_ray(log_file=None) as executor:
            self._resize_images(executor, trials)
            self._run_stage("Extracting features", executor, self._feature_tasks(executor, trials))
            yield executor.capacity
            self._state.read_trials()
            self._fit_remedies(executor, self._options.only)

    def _stages(self) -> list[list[str]]:
        """Divide the experiments to run into those of `run_first`, and the others."""
        study = self._state.plan.study
        wanted = self._options.only or study.experiments
        first = [name for name in wanted if name in study.run_first]
        others = [name for name in wanted if name not in study.run_first]
        return [stage for stage in (first, others) if stage]

    def _run_experiments(self, executor: Executor, experiments: Sequence[str]) -> None:
        remaining = self._state.remaining_trials(experiments)
        extraction = self._feature_tasks(executor, remaining)
        is_left_to_a_trial = suits_a_trials_worker(extraction, remaining)
        scheduler = Scheduler(
            self._state,
            executor.capacity,
            self._emit,
            only=experiments,
            deadline=self._deadline,
            lock_lost=self._lock_lost,
            feature_tasks=extraction if is_left_to_a_trial else (),
        )
        if remaining:
            self._resize_images(executor, remaining)
            if not is_left_to_a_trial:
                self._run_stage("Extracting features", executor, extraction)
            executor.run_trials(scheduler)
        self._fit_remedies(executor, experiments)

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _open_executor(self) -> AbstractContextManager[Executor]:
        plan = self._state.plan
        options = self._options
        if options.in_process:
            return in_process_executor(
                options.limits, [1] if options.all_cores else workers_sharing_cores(plan)
            )
        return self._open_ray(ray_log_file(plan.workspace))

    @contextmanager
    def _open_ray(self, log_file: Path | None) -> Iterator[Executor]:
        options = self._options
        self._emit(StageProgressed("Starting Ray"))
        for_ray_train = max(workers_sharing_cores(self._state.plan)) > 1
        with ray_session(options.address, log_file, for_ray_train) as joined:
            # This imports Ray, which must come after the session has set its environment.
            from orchestrator.execution.ray.executor import RayExecutor

            executor = RayExecutor(
                self._state,
                options.limits,
                workers_sharing_cores(self._state.plan),
                joined=joined,
                only=options.only,
                deadline=self._deadline,
            )
            self._emit(StageEnded())
            yield executor

    def _cells_lacking_remedies(self, only: Sequence[str]) -> list[Cell]:
        return [cell for cell in self._state.runnable(only) if self._state.lacks_remedy(cell)]

    def _resize_images(self, executor: Executor, trials: Sequence[Trial]) -> None:
        """Fill the cache. A trial makes for itself whatever is still missing, and fails if it cannot."""
        cache = self._state.workspace.cache
        tasks = image_tasks(trials, cache, self._state.plan.collection.root, executor.capacity.trials_at_once)
        self._run_stage("Resizing images", executor, tasks)

    def _feature_tasks(self, executor: Executor, trials: Sequence[Trial]) -> list[ExtractFeaturesTask]:
        cache = self._state.workspace.cache
        return feature_tasks(trials, cache, self._state.plan.collection.root, executor.capacity.slots)

    def _fit_remedies(self, executor: Executor, experiments: Sequence[str]) -> None:
        cells = self._cells_lacking_remedies(experiments)
        remedies_of: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            assert cell.trial
            remedies_of[cell.trial.id] += remedies_to_fit(cell.settings.remedy, cell.trial.method)
        tasks = []
        for trial in trials_of(cells):
            folder = self._state.workspace.trial(trial.id)
            # The collection may have moved since the trial ran.
            folder.write_inputs(trial.spec, trial.images())
            folder.tidy()
            tasks.append(FitRemediesTask(folder, remedies_of[trial.id]))
        for task, cause in self._run_stage("Fitting remedies", executor, tasks, unit="trial"):
            task.folder.fail(f"Fitting a remedy: {cause}")

    def _run_stage(
        self, title: str, executor: Executor, tasks: Sequence[AnyTask], unit: str = "image"
    ) -> list[tuple[AnyTask, str]]:
        """Run tasks, and return those that failed, with their causes."""
        if not tasks:
            return []
        failures: list[tuple[AnyTask, str]] = []
        done = 0
        total = sum(task.size for task in tasks)
        self._emit(StageProgressed(title, done, total, unit))
        for task, cause in executor.run_tasks(tasks, self._deadline):
            done += task.size
            self._emit(StageProgressed(title, done, total, unit))
            if cause:
                is_new_cause = all(cause != earlier for _, earlier in failures)
                log.log(
                    logging.WARNING if is_new_cause else logging.DEBUG, "%s failed in part: %s", title, cause
                )
                failures.append((task, cause))
        self._emit(StageEnded())
        return failures


def workers_sharing_cores(plan: Plan) -> list[int]:
    """List each trial's workers. Those on frozen features are over too soon to count, unless there are no others."""
    trials = trials_of(plan.grid_cells)
    for search in plan.searches:
        if extreme_trials := trials_of(search.extremes):
            trials += 2 * [max(extreme_trials, key=lambda trial: trial.workers)]  # at least two run at once
    return [trial.workers for trial in trials if trial.method.trains_on_images] or [1] * len(trials)
