"""The executor on Ray: tasks in placement groups, and trials under Tune."""

import math
from collections.abc import Iterator, Sequence

from orchestrator.execution.capacity import ResourceLimits
from orchestrator.execution.executor import AnyTask
from orchestrator.execution.ray.cluster import survey_cluster, survey_this_machine
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.session import ray_log_file
from orchestrator.execution.ray.task_pool import TaskPool
from orchestrator.execution.ray.tune import TuneDriver
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.waiting import MachineWait
from orchestrator.planning.state import StudyState
from search_spaces.wording import counted
from storage.fs.lock import LOCK_FILE


class RayExecutor:
    """Made inside a `ray_session`. `joined` says that the Ray was there before."""

    def __init__(
        self,
        state: StudyState,
        limits: ResourceLimits,
        trial_workers: Sequence[int],
        *,
        joined: bool,
        only: Sequence[str],
        deadline: float,
    ) -> None:
        self._state = state
        self._only = only
        collection = state.plan.collection
        files = {
            "workspace": state.workspace.path / LOCK_FILE,
            "collection": collection.root / collection.table["image"].iloc[0],
        }
        self._checker = NodeChecker(files, "cpu" if limits.max_gpus == 0 else limits.device, joined)
        self._wait = MachineWait(60 * limits.max_wait if joined else math.inf)
        if joined:
            self.capacity = survey_cluster(self._checker, limits, trial_workers, deadline)
        else:
            self.capacity = survey_this_machine(self._checker, limits, trial_workers)
        self.description = f"on {self._describe_devices()}. Ray's log is {ray_log_file(state.workspace)}"

    def _describe_devices(self) -> str:
        capacity = self.capacity
        if capacity.gpus:
            devices = counted(capacity.most_workers, "GPU")
        else:
            devices = counted(capacity.slots * capacity.cpus, "CPU")
        return f"up to {devices}" if capacity.can_grow else devices

    def run_tasks(self, tasks: Sequence[AnyTask], deadline: float) -> Iterator[tuple[AnyTask, str | None]]:
        if self._wait.given_up_from > 1:
            with TaskPool(self.capacity, self._groups_for(len(tasks)), self._wait, self._checker) as pool:
                yield from pool.run(tasks, deadline)

    def _groups_for(self, tasks: int) -> list[int]:
        """Ask for machines just as the trials will, so that the autoscaler brings no others for the tasks."""
        trials = self._state.remaining_trials(self._only)
        if self.capacity.can_grow and trials:
            return self.capacity.first_wave([trial.workers for trial in trials])[:tasks]
        return [1] * min(self.capacity.slots, tasks)

    def run_trials(self, scheduler: Scheduler) -> None:
        TuneDriver(scheduler, self.capacity, self._wait, self._checker).run()
