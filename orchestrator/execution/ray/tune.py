"""Ray Tune runs the scheduler's jobs: one reused actor for each slot, and a Ray Train driver for each larger trial."""

import pickle
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.placement_groups import (
    freeing_resources_if_cut_short,
    wait_for_freed_resources,
)
from orchestrator.execution.ray.session import environment
from orchestrator.execution.ray.train import POLL_SECONDS, has_started
from orchestrator.execution.ray.trainable import config_of, job_of, trainable
from orchestrator.execution.ray.workers import failure_of
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.waiting import MachineWait, describe_need
from orchestrator.execution.watchdog import GRACE_SECONDS
from search_spaces.errors import BadInput

WORKER_DIED = (
    "Its process or its node died. If that keeps happening, a library may be crashing, or memory may be short. "
    "`longtail run --in-process` shows which."
)
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the scheduler decides how many
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",  # Tune would wait ten minutes for an actor that hangs
}
# A run resumes from the workspace, never from Tune's own state. But only saving that brings the loggers' files out.
SECONDS_BETWEEN_SAVES = {False: "1000000", True: "30"}


class TuneDriver:
    """Passes jobs from the scheduler to Tune, and what became of them back. The `callbacks` log under `logs`."""

    def __init__(
        self,
        scheduler: Scheduler,
        capacity: Capacity,
        wait: MachineWait,
        checker: NodeChecker,
        callbacks: Sequence[Any],
        logs: Path,
    ) -> None:
        self._callbacks = callbacks
        self._logs = logs
        self._awaiting_machines: dict[str, Job] = {}
        self._running: dict[str, Job] = {}
        self._next_look = 0.0
        self.scheduler = scheduler
        self._capacity = capacity
        self._wait = wait
        self.checker = checker
        self._distributed = False
        self._is_stopping = False
        self._refusal: BadInput | None = None

    def run(self) -> None:
        """Run trials until none is left. The two kinds take turns: an idle actor would hold a slot that Train needs."""
        scheduler = self.scheduler
        scheduler.hold_back(self._wait.given_up_from)
        while scheduler.has_work(distributed=True) or scheduler.has_work(distributed=False):
            self._distributed = scheduler.has_work(distributed=True)
            self._is_stopping = False
            self._fit_tuner()
            cut_off = None if self._is_stopping else JobFailure("Tune ended before it did.", retryable=True)
            for trial_id in scheduler.submitted:
                scheduler.job_ended(trial_id, cut_off)
            self._awaiting_machines.clear()
            self._running.clear()
        if self._refusal:
            raise self._refusal

    def _fit_tuner(self) -> None:
        wait_for_freed_resources()
        with (
            environment(
                TUNE_ENVIRONMENT | {"TUNE_GLOBAL_CHECKPOINT_S": SECONDS_BETWEEN_SAVES[bool(self._callbacks)]}
            ),
            tempfile.TemporaryDirectory(prefix="longtail-tune-", ignore_cleanup_errors=True) as scratch,
            freeing_resources_if_cut_short(lambda: self._is_stopping),
        ):
            tune.Tuner(
                trainable(),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(self),
                    num_samples=-1,
                    reuse_actors=True,
                    trial_name_creator=lambda trial: trial.config["cell"],
                    trial_dirname_creator=_folder_name,
                ),
                run_config=tune.RunConfig(
                    name="tune",
                    storage_path=str(self._logs) if self._callbacks else scratch,
                    verbose=0,
                    callbacks=[*self._callbacks, _Callback(self)],
                    stop=_Stopper(self),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()

    def next_config(self) -> dict[str, Any] | None:
        job = self.scheduler.next_job(self._distributed)
        if job is None:
            return None
        return config_of(
            replace(
                job,
                fallback_seconds=self._wait.seconds_before_fallback if self._capacity.can_grow else None,
                avoided_nodes=self.checker.nodes_to_avoid(job.resources, job.workers),
                falls_back_to_cpu=self.checker.falls_back_to_cpu,
            )
        )

    def actor_started(self, job: Job) -> None:
        if job.workers > 1:  # its actor only asks for machines
            self._awaiting_machines[job.attempt] = job
        else:
            self.job_started(job)

    def job_started(self, job: Job) -> None:
        self._awaiting_machines.pop(job.attempt, None)
        self._running[job.attempt] = job
        self._wait.reset()
        self._check_new_nodes()
        self.scheduler.job_started(job.folder.id)

    def job_ended(self, job: Job, failure: JobFailure | None) -> None:
        self._awaiting_machines.pop(job.attempt, None)
        self._running.pop(job.attempt, None)
        trial_id = job.folder.id
        if trial_id not in self.scheduler.submitted:
            return
        if failure and not self.scheduler.is_out_of_time:
            self._wait.reset()  # workers that fail to start have had their machines
            failure = self.checker.diagnose(job.attempt, trial_id, failure, job.resources)
            self._check_new_nodes()
        # A trial is not to blame if no node is left for it.
        self.scheduler.job_ended(
            trial_id, None if failure and failure.retryable and self._refusal else failure
        )
        if self.scheduler.has_failed(trial_id):
            self.checker.note_work_at_fault(trial_id)

    def _look_at_workers(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + POLL_SECONDS
        for job in list(filter(has_started, self._awaiting_machines.values())):
            self.job_started(job)
        if (
            self.scheduler.is_out_of_time and self._running
        ):  # again and again, since some may just be starting
            self.checker.ask_to_pause(list(self._running))

    def _check_new_nodes(self) -> None:
        """If no node is left that can do the work, start nothing more."""
        try:
            self.checker.check_new_nodes()
        except BadInput as refusal:
            self._refusal = refusal
            self.scheduler.hold_back(workers=1)

    def should_stop(self) -> bool:
        """Trials that are computing stop by themselves within the grace. Say whether to end all the others."""
        scheduler = self.scheduler
        self._look_at_workers()
        self._is_stopping |= scheduler.seconds_past_deadline > GRACE_SECONDS
        if self._is_stopping or scheduler.is_computing or not scheduler.submitted:
            return self._is_stopping
        workers = scheduler.fewest_workers_submitted
        if scheduler.is_out_of_time or self._refusal:
            self._is_stopping = True
        elif self._wait.has_run_out(describe_need(self._capacity, workers), workers):
            scheduler.hold_back(workers)
            self._is_stopping = True
        return self._is_stopping


def _folder_name(trial: Any) -> str:
    """Name the folder of a trial's logs, which is what TensorBoard calls its curves."""
    cell = re.sub(r"[^\w=.-]+", "_", trial.config["cell"], flags=re.ASCII)[:150]
    return f"{cell}_{trial.trial_id}"


class _TalksToDriver:
    """Tune pickles its parts in order to restore them. We start a new Tuner instead, so there is nothing to keep."""

    def __init__(self, driver: TuneDriver) -> None:
        self.driver = driver

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Searcher(_TalksToDriver, Searcher):
    """Gives Tune the scheduler's next job whenever it asks for a trial."""

    def __init__(self, driver: TuneDriver) -> None:
        _TalksToDriver.__init__(self, driver)
        Searcher.__init__(self, metric="done", mode="max")

    def suggest(self, trial_id: str) -> Any:
        if config := self.driver.next_config():
            return config
        return None if self.driver.scheduler.submitted else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_Callback` is told more."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the workspace holds the state."""

    def save_to_dir(self, *args: Any, **options: Any) -> None:
        """Do nothing: the workspace holds the state."""


class _Callback(_TalksToDriver, tune.Callback):
    """Tells the driver when a job starts, ends, or loses its worker."""

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self.driver.actor_started(job_of(trial.config))

    def on_trial_result(self, result: dict[str, Any], **_: Any) -> None:
        self.driver.checker.note_success(result["node_id"])

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        self.driver.job_ended(job_of(trial.config), None)

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        job = job_of(trial.config)
        error = (
            pickle.loads(Path(trial.pickled_error_file).read_bytes()) if trial.pickled_error_file else None
        )
        if isinstance(error, ray.exceptions.RayTaskError):
            self.driver.job_ended(job, failure_of(error))
        else:
            self.driver.job_ended(job, JobFailure(job.folder.failure() or WORKER_DIED, retryable=True))


class _Stopper(_TalksToDriver, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.driver.should_stop()
