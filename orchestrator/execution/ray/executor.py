"""The executor on Ray: tasks as Ray tasks, and trials under Tune."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from orchestrator.execution.capacity import ResourceLimits
from orchestrator.execution.executor import AnyTask
from orchestrator.execution.jobs import explain_error
from orchestrator.execution.ray.cluster import survey_cluster
from orchestrator.execution.ray.session import ray_log_file
from orchestrator.execution.ray.tune import run_under_tune
from orchestrator.execution.ray.workers import run_task
from orchestrator.execution.scheduler import Scheduler
from orchestrator.planning.plan import Plan
from search_spaces.wording import counted

TASK_RETRIES = 5
CORES_PER_GPU = 4
WAIT_SECONDS = 0.5


class RayExecutor:
    """Made inside a `ray_session`."""

    def __init__(
        self, plan: Plan, limits: ResourceLimits, trial_workers: Sequence[int], joined: bool
    ) -> None:
        self.capacity = survey_cluster(plan, limits, trial_workers, joined)
        if self.capacity.gpus:
            devices = counted(self.capacity.most_workers, "GPU")
        else:
            devices = counted(self.capacity.slots * self.capacity.cpus, "CPU")
        self.description = f"on {devices}. Ray's log is {ray_log_file(plan.workspace)}"

    def cores(self) -> int:
        # Asking for more cores than the allowed GPUs come with would make the autoscaler bring more of them.
        with_the_gpus = CORES_PER_GPU * self.capacity.most_workers if self.capacity.gpus else 1
        return max(int(ray.cluster_resources().get("CPU", 0)), with_the_gpus)

    def run_tasks(self, tasks: Sequence[AnyTask], deadline: float) -> Iterator[tuple[AnyTask, str | None]]:
        if tasks[0].needs_device:
            resources = self.capacity.resources()
            at_once = self.capacity.slots
        else:
            resources = {"CPU": 1}
            at_once = self.cores()
        remote = ray.remote(run_task).options(
            num_cpus=resources.get("CPU", 0), num_gpus=resources.get("GPU", 0), max_retries=TASK_RETRIES
        )
        waiting = deque(tasks)
        running: dict[Any, AnyTask] = {}
        while (waiting or running) and time.time() < deadline:
            while waiting and len(running) < at_once:
                task = waiting.popleft()
                running[remote.remote(task, resources)] = task
            ended, _ = ray.wait(list(running), timeout=WAIT_SECONDS)
            for reference in ended:
                yield running.pop(reference), _cause_of_failure(reference)
        for reference in running:
            ray.cancel(reference, force=True)

    def run_trials(self, scheduler: Scheduler) -> None:
        run_under_tune(scheduler)


def _cause_of_failure(reference: "ray.ObjectRef") -> str | None:
    try:
        ray.get(reference)
    except ray.exceptions.RayError as error:
        return explain_error(getattr(error, "cause", None) or error)
    return None
