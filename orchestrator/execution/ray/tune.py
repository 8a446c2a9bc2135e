"""Ray Tune runs the scheduler's jobs: one reused actor for each slot, and a Ray Train driver for each larger trial."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group
from ray.util.state import list_placement_groups
from ray.util.state.exception import RayStateApiException

from orchestrator.execution.jobs import OUT_OF_MEMORY, Job, JobFailure
from orchestrator.execution.ray.actor import TrialActor
from orchestrator.execution.ray.cluster import ON_HEAD_NODE
from orchestrator.execution.scheduler import Scheduler

WORKER_DIED = (
    "Its process or its node died. If that keeps happening, memory may be short: lower training.piece_size."
)


def run_under_tune(scheduler: Scheduler) -> None:
    """Run trials until none is left. The two kinds take turns: an idle actor would hold a slot that Train needs."""
    while True:
        distributed = scheduler.has_work(distributed=True)
        if not distributed and not scheduler.has_work(distributed=False):
            return
        _fit_tuner(scheduler, distributed)
        never_started = (
            None if scheduler.is_out_of_time else JobFailure("Tune ended before it did.", retryable=True)
        )
        for trial_id in scheduler.submitted:
            scheduler.job_ended(trial_id, never_started)


def _fit_tuner(scheduler: Scheduler, distributed: bool) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="longtail-tune-", ignore_cleanup_errors=True) as scratch,
        _freeing_resources_on_error(),
    ):
        tune.Tuner(
            tune.with_resources(TrialActor, _resources_of),
            tune_config=tune.TuneConfig(
                search_alg=_SchedulerSearcher(scheduler, distributed),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                callbacks=[_SchedulerCallback(scheduler)],
                stop=_DeadlineStopper(scheduler),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _resources_of(config: dict[str, Job]) -> tune.PlacementGroupFactory:
    # A Ray Train driver only waits. With a CPU it would starve its own workers; on a spot node it could be lost.
    job = config["job"]
    return tune.PlacementGroupFactory([ON_HEAD_NODE if job.workers > 1 else job.resources])


class _TalksToScheduler:
    """Tune pickles its parts in order to restore them. We start a new Tuner instead, so there is nothing to keep."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _SchedulerSearcher(_TalksToScheduler, Searcher):
    """Gives Tune the scheduler's next job whenever it asks for a trial."""

    def __init__(self, scheduler: Scheduler, distributed: bool) -> None:
        _TalksToScheduler.__init__(self, scheduler)
        Searcher.__init__(self, metric="done", mode="max")
        self._distributed = distributed

    def suggest(self, trial_id: str) -> Any:
        if job := self.scheduler.next_job(self._distributed):
            return {"job": job}
        return None if self.scheduler.submitted else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_SchedulerCallback` is told more."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the workspace holds the state."""

    def save_to_dir(self, *args: Any, **options: Any) -> None:
        """Do nothing: the workspace holds the state."""


class _SchedulerCallback(_TalksToScheduler, tune.Callback):
    """Tells the scheduler when a job starts, ends, or loses its worker."""

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self.scheduler.job_started(trial.config["job"].folder.id)

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        self._end(trial.config["job"], trial.last_result.get("failure"))

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        """The actor itself has died, since it returns a trial's own errors rather than raising them."""
        job = trial.config["job"]
        error = str(trial.get_error())
        if "OutOfMemory" in error or "low on memory" in error:
            cause = OUT_OF_MEMORY
        else:
            cause = job.folder.failure() or WORKER_DIED
        self._end(job, JobFailure(cause, retryable=True))

    def _end(self, job: Job, failure: JobFailure | None) -> None:
        if job.folder.id in self.scheduler.submitted:
            self.scheduler.job_ended(job.folder.id, failure)


class _DeadlineStopper(_TalksToScheduler, tune.Stopper):
    """Past the deadline, trials stop themselves at a checkpoint. This ends those that never got a machine."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.scheduler.is_out_of_time and not self.scheduler.is_computing


@contextmanager
def _freeing_resources_on_error() -> Iterator[None]:
    """An interrupted Tuner leaves its trials running, which matters if this Ray outlives the run."""
    groups_before = set(placement_group_table())
    made_by_this_driver = ("creator_job_id", "=", ray.get_runtime_context().get_job_id())
    try:
        yield
    except BaseException:
        with suppress(RayStateApiException, ConnectionError):  # a Ray without its dashboard cannot tell
            groups = list_placement_groups(
                filters=[made_by_this_driver], timeout=5, raise_on_missing_output=False
            )
            for group_id in {group.placement_group_id for group in groups} - groups_before:
                remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id))))
        raise
