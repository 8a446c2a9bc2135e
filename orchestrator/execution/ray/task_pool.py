"""The one way to do work on Ray: chunk by chunk, in slots like the trials', each as soon as its machine is there."""

import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
import ray.cloudpickle
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.placement_groups import wait_for_freed_resources
from orchestrator.execution.ray.workers import ChunkActor, Task, failure_of, label_selector, run_chunk
from orchestrator.execution.tasks import Chunk, Result, Work
from orchestrator.execution.waiting import MachineWait, describe_need
from orchestrator.execution.watchdog import TimeLimits

log = logging.getLogger("longtail.execution")

MOST_ATTEMPTS = 6
POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Slot:
    """One bundle of a placement group, and what runs in it."""

    group: PlacementGroup
    bundle: int
    resources: dict[str, float]
    actor: Any = None
    number: int = 0  # of its chunk
    reference: Any = None
    node_id: str = ""
    attempt: str = ""

    def start(self, task: Task, needs_device: bool, chunk: Any) -> None:
        self.attempt = task.attempt
        options = {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
            "num_cpus": self.resources.get("CPU", 0),
        }
        if needs_device and "GPU" in self.resources:
            # An actor ends with its placement group. A plain task's process would stay, and keep its GPU memory.
            if self.actor is None:
                self.actor = (
                    ray.remote(ChunkActor).options(num_gpus=self.resources["GPU"], **options).remote()
                )
            run = self.actor.run
        else:
            run = ray.remote(run_chunk).options(max_retries=0, **options)
        self.reference = run.remote(task, chunk)

    def finish(self) -> Any:
        """Take the ended chunk's result or its failure, and come free."""
        reference = self.reference
        self.reference = None
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            self.drop_actor()
            return failure_of(error)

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
        wait_for_freed_resources()
        self._began = time.monotonic()
        self._slots = [slot for workers in groups for slot in self._reserve(workers)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release(list(self._slots))

    def _reserve(self, workers: int) -> list[_Slot]:
        resources = self._capacity.resources(workers)
        selector = label_selector(self._checker.nodes_to_avoid(resources, workers))
        group = ray.util.placement_group([resources] * workers, bundle_label_selector=[selector] * workers)
        return [_Slot(group, bundle, resources) for bundle in range(workers)]

    def _release(self, slots: list[_Slot]) -> None:
        for slot in slots:
            slot.cancel()
            self._slots.remove(slot)
        for group in {slot.group.id: slot.group for slot in slots}.values():
            ray.util.remove_placement_group(group)

    def run(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], limits: TimeLimits
    ) -> Iterator[Result | JobFailure]:
        """Yield each chunk's result in order, until the deadline or until the wait for machines has run out."""
        # As bytes, since Ray would give a network's weights to each process read-only.
        shared_work = ray.put(ray.cloudpickle.dumps(work))
        waiting = deque(range(len(chunks)))
        attempts: Counter[int] = Counter()
        ended: dict[int, Result | JobFailure] = {}
        next_number = 0
        while next_number < len(chunks) and time.time() < limits.deadline:
            for slot in self._free_slots(waiting)[: len(waiting)]:
                slot.number = waiting.popleft()
                task = Task(
                    shared_work, secrets.token_hex(4), slot.resources, self._checker.falls_back_to_cpu, limits
                )
                slot.start(task, work.needs_device, chunks[slot.number])
            while next_number in ended:  # only now, so that the slots work while the caller does
                yield ended.pop(next_number)
                next_number += 1
            if self._busy_slots():
                self._wait.reset()
            elif not waiting or self._wait.has_run_out(describe_need(self._capacity, 1)):
                return
            for slot in self._wait_for_ends():
                result, name = slot.finish(), f"chunk {slot.number}"
                if not isinstance(result, JobFailure):
                    self._checker.note_success(slot.node_id)
                    ended[slot.number] = result
                    continue
                failure = self._checker.diagnose(slot.attempt, name, result, slot.resources)
                if failure.stalled:
                    log.debug("A task was stopped here:\n%s", failure.stacks)
                # A stall takes minutes, so it uses up more of the attempts.
                attempts[slot.number] += 2 if failure.stalled else not failure.excluded_its_node
                if failure.retryable and attempts[slot.number] < MOST_ATTEMPTS:
                    waiting.appendleft(slot.number)
                else:
                    self._checker.note_work_at_fault(name)
                    ended[slot.number] = failure

    def _busy_slots(self) -> dict[Any, _Slot]:
        return {slot.reference: slot for slot in self._slots if slot.reference}

    def _free_slots(self, waiting: deque[int]) -> list[_Slot]:
        """List the free slots on a sound machine. Those that have lost theirs give their chunks back."""
        for slot in self._slots:
            group = placement_group_table(slot.group)
            slot.node_id = group["bundles_to_node_id"][slot.bundle] if group["state"] == "CREATED" else ""
        self._checker.check_new_nodes()
        avoided = self._checker.nodes_to_avoid(self._capacity.resources())
        misplaced = {slot.group.id for slot in self._slots if slot.node_id in avoided}
        can_wait = time.monotonic() - self._began < self._wait.seconds_before_fallback
        to_move = []
        for slot in self._slots:
            if slot.node_id and slot.group.id not in misplaced:
                continue
            if slot.reference:
                waiting.appendleft(slot.number)
            slot.cancel()
            if slot.node_id or (slot.group.bundle_count > 1 and not can_wait):
                to_move.append(slot)
        self._ask_again(to_move)
        return [slot for slot in self._slots if slot.node_id and not slot.reference]

    def _ask_again(self, slots: list[_Slot]) -> None:
        """Ask for slots one by one: their node is faulty, or the one that would hold them together has not come."""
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
