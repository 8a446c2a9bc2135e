"""What runs in Ray's worker processes. torch is imported only by those that need it."""

import gc
import threading
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import ray
import ray.cloudpickle

from orchestrator.execution.capacity import Allocation, Resources
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.ray.attempts import running_attempt
from orchestrator.execution.watchdog import TimeLimits, Watchdog
from storage.workspace.records import HistoryRow

ALLOCATIONS_PER_COLLECTION = 50_000
ON_HEAD_NODE = {"node:__internal_head__": 0.001}


def allocation_of(resources: Resources, falls_back_to_cpu: bool) -> Allocation:
    """Say what Ray granted this process: the CPUs asked for, or a GPU with its share of its node's cores."""
    if "GPU" not in resources:
        return Allocation(int(resources["CPU"]))
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    cores = int(node.get("CPU", 1) / node["GPU"] * resources["GPU"])
    return Allocation(max(1, cores), on_gpu=not falls_back_to_cpu)


def job_steps(
    job: Job, rank: int = 0, world_size: int = 1, pause: threading.Event | None = None
) -> Generator[HistoryRow]:
    """Do this worker's part of a trial. It pauses when the driver asks, on SIGTERM, or once `pause` is set."""
    with running_attempt(job.attempt) as (stack_file, is_asked_to_pause):
        worker = replace(
            allocation_of(job.resources, job.falls_back_to_cpu).worker(),
            rank=rank,
            world_size=world_size,
            is_asked_to_pause=lambda: is_asked_to_pause() or bool(pause and pause.is_set()),
        )
        yield from job.steps(worker, stack_file)


def collect_garbage_seldom() -> None:
    """Importing torch makes a million objects that live to the end, and Python would search them many times."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


@lru_cache(maxsize=1)
def _fetch(work: "ray.ObjectRef") -> Any:
    """Load the work, and any network in it, once in each process."""
    return ray.cloudpickle.loads(ray.get(work))


class Task(NamedTuple):
    """One attempt at a chunk. The work's reference is inside this, so that Ray does not fetch it each time."""

    work: "ray.ObjectRef"
    attempt: str
    resources: Resources
    falls_back_to_cpu: bool
    time_limits: TimeLimits


def run_chunk(task: Task, chunk: Any) -> Any:
    """Do a chunk with what Ray granted."""
    collect_garbage_seldom()
    with (
        running_attempt(task.attempt) as (stack_file, _),
        Watchdog(task.time_limits, stack_file) as watchdog,
        watchdog.watching(),
    ):
        return _fetch(task.work)(chunk, allocation_of(task.resources, task.falls_back_to_cpu))


class ChunkActor:
    """Does chunks in one process, which ends when they are done."""

    def run(self, task: Task, chunk: Any) -> Any:
        return run_chunk(task, chunk)


def label_selector(avoided_nodes: Sequence[str]) -> dict[str, str]:
    """Keep a request off some nodes. They fall idle, so an autoscaler lets them go."""
    return {"ray.io/node-id": f"!in({','.join(avoided_nodes)})"} if avoided_nodes else {}


def failure_of(error: BaseException) -> JobFailure:
    """Judge an error that Ray passed on: that which our code raised, or else Ray's own."""
    is_ours = isinstance(error, ray.exceptions.RayTaskError)
    return JobFailure.of(getattr(error, "cause", error) if is_ours else error)
