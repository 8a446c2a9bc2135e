"""Running tasks in slots like those of the trials, each slot as soon as its machine is there."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.executor import AnyTask
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.workers import TaskActor, failure_of, run_task
from orchestrator.execution.tasks import Task
from orchestrator.execution.waiting import MachineWait, describe_need

MOST_ATTEMPTS = 6
POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Slot:
    """One bundle of a placement group, and what runs in it."""

    group: PlacementGroup
    bundle: int
    resources: dict[str, float]
    actor: Any = None
    task: Any = None
    reference: Any = None

    def start(self, task: Task) -> None:
        options = {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
            "num_cpus": self.resources.get("CPU", 0),
        }
        self.task = task
        if task.needs_device and "GPU" in self.resources:
            # An actor ends with its placement group. A plain task's process would stay, and keep its GPU memory.
            if self.actor is None:
                self.actor = ray.remote(TaskActor).options(num_gpus=self.resources["GPU"], **options).remote()
            self.reference = self.actor.run.remote(task, self.resources)
        else:
            self.reference = (
                ray.remote(run_task).options(max_retries=0, **options).remote(task, self.resources)
            )

    def finish(self) -> JobFailure | None:
        """Take the ended task's outcome, and come free."""
        reference = self.reference
        self.reference = None
        try:
            ray.get(reference)
        except ray.exceptions.RayError as error:
            self.drop_actor()
            return failure_of(error)
        return None

    def cancel(self) -> None:
        if self.reference and not self.actor:
            ray.cancel(self.reference, force=True)
        self.reference = None
        self.drop_actor()

    def drop_actor(self) -> None:
        if self.actor:
            ray.kill(self.actor)
        self.actor = None


class TaskPool:
    """Holds a placement group for each entry of `groups`, which is its number of slots.

    Bare tasks would not do: the autoscaler adds their requests up, and waits for ever for its largest machine.
    """

    def __init__(
        self, capacity: Capacity, groups: Sequence[int], wait: MachineWait, checker: NodeChecker
    ) -> None:
        self._capacity = capacity
        self._wait = wait
        self._checker = checker
        self._began = time.monotonic()
        self._slots = [slot for workers in groups for slot in self._reserve(workers)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release(list(self._slots))

    def _reserve(self, workers: int) -> list[_Slot]:
        resources = self._capacity.resources(workers)
        group = ray.util.placement_group([resources] * workers)
        return [_Slot(group, bundle, resources) for bundle in range(workers)]

    def _release(self, slots: list[_Slot]) -> None:
        for slot in slots:
            slot.cancel()
            self._slots.remove(slot)
        for group in {slot.group.id: slot.group for slot in slots}.values():
            ray.util.remove_placement_group(group)

    def run(self, tasks: Sequence[AnyTask], deadline: float) -> Iterator[tuple[AnyTask, str | None]]:
        """Yield each task as it ends, with the cause if it failed."""
        waiting = deque(tasks)
        attempts: Counter[AnyTask] = Counter()
        while (waiting or self._busy_slots()) and time.time() < deadline:
            self._dispatch(waiting)
            if self._busy_slots():
                self._wait.reset()
            elif self._wait.has_run_out(describe_need(self._capacity, 1)):
                return
            for slot in self._wait_for_ends():
                attempts[slot.task] += 1
                failure = slot.finish()
                if failure and failure.retryable and attempts[slot.task] < MOST_ATTEMPTS:
                    waiting.append(slot.task)
                else:
                    yield slot.task, failure.cause if failure else None

    def _busy_slots(self) -> dict[Any, _Slot]:
        return {slot.reference: slot for slot in self._slots if slot.reference}

    def _dispatch(self, waiting: deque[AnyTask]) -> None:
        """Give tasks to the free slots that have a machine, and take them from those that have lost theirs."""
        unplaced = [slot for slot in self._slots if placement_group_table(slot.group)["state"] != "CREATED"]
        for slot in unplaced:
            if slot.reference:
                waiting.append(slot.task)
            slot.cancel()
        self._checker.check_new_nodes()
        for slot in self._slots:
            if waiting and slot not in unplaced and not slot.reference:
                slot.start(waiting.popleft())
        if time.monotonic() - self._began > self._wait.seconds_before_fallback:
            self._split([slot for slot in unplaced if slot.group.bundle_count > 1])

    def _split(self, slots: list[_Slot]) -> None:
        """Ask for slots one by one, since the machine that would hold them together has not come."""
        self._release(slots)
        for _ in slots:
            self._slots += self._reserve(1)

    def _wait_for_ends(self) -> list[_Slot]:
        busy = self._busy_slots()
        if not busy:
            time.sleep(POLL_SECONDS)
            return []
        ended, _ = ray.wait(list(busy), timeout=POLL_SECONDS)
        return [busy[reference] for reference in ended]
