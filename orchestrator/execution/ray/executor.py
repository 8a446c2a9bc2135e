"""The executor on Ray: tasks in placement groups, and trials under Tune."""

import logging
import math
from collections.abc import Iterator, Sequence

from orchestrator.execution.capacity import ComputeOptions
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.ray.cluster import survey
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.session import ray_log_file
from orchestrator.execution.ray.task_pool import TaskPool
from orchestrator.execution.ray.tune import TuneDriver
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.tasks import Chunk, Result, Work
from orchestrator.execution.waiting import MachineWait
from orchestrator.execution.watchdog import TimeLimits
from orchestrator.planning.state import StudyState
from search_spaces.wording import counted
from storage.fs.lock import LOCK_FILE

log = logging.getLogger("longtail.execution")


class RayExecutor:
    """Made inside a `ray_session`. `joined` says that the Ray was there before."""

    def __init__(
        self,
        state: StudyState,
        limits: ComputeOptions,
        trial_workers: Sequence[int],
        *,
        joined: bool,
    ) -> None:
        self._callbacks = limits.callbacks
        self._state = state
        collection = state.plan.collection
        files = {
            "workspace": state.workspace.path / LOCK_FILE,
            "collection": collection.root / collection.table["image"].iloc[0],
        }
        self._checker = NodeChecker(files, limits.allowed_device, joined)
        self._wait = MachineWait(60 * limits.max_wait if joined else math.inf)
        self.capacity = survey(self._checker, limits, trial_workers, limits.deadline)
        self.description = f"on {self._describe_devices()}. Ray's log is {ray_log_file(state.workspace)}"

    def _describe_devices(self) -> str:
        capacity = self.capacity
        if capacity.gpus:
            devices = counted(capacity.most_workers, "GPU")
        else:
            devices = counted(capacity.slots * capacity.cpus, "CPU")
        return f"up to {devices}" if capacity.can_grow else devices

    def run_work(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], limits: TimeLimits
    ) -> Iterator[Result | JobFailure]:
        if self._wait.given_up_from > 1:
            with TaskPool(self.capacity, self._groups_for(len(chunks)), self._wait, self._checker) as pool:
                yield from pool.run(work, chunks, limits)

    def _groups_for(self, tasks: int) -> list[int]:
        """Ask for machines just as the trials will, so that the autoscaler brings no others for the tasks."""
        trials = self._state.remaining_trials()
        if self.capacity.can_grow and trials:
            return self.capacity.first_wave([trial.workers for trial in trials])[:tasks]
        return [1] * min(self.capacity.slots, tasks)

    def run_trials(self, scheduler: Scheduler) -> None:
        logs = ray_log_file(self._state.workspace).parent
        TuneDriver(scheduler, self.capacity, self._wait, self._checker, self._callbacks, logs).run()

    def log_stalls(self, jobs: Sequence[Job]) -> None:
        """Say where those jobs hung that the watchdog ended under a Tuner of the user's."""
        if stacks := self._checker.stacks_of([job.attempt for job in jobs]):
            log.warning("Note: trials were ended since they showed no progress.\n%s", stacks)
