"""What runs in Ray's worker processes. torch is imported only by those that need it."""

import gc
from functools import lru_cache
from typing import Any

import ray
import ray.cloudpickle

from orchestrator.execution.capacity import Allocation, Resources
from orchestrator.execution.jobs import JobFailure

ALLOCATIONS_PER_COLLECTION = 50_000
ON_HEAD_NODE = {"node:__internal_head__": 0.001}


def allocation_of(resources: Resources) -> Allocation:
    """Say what Ray granted this process: the CPUs asked for, or a GPU with its share of its node's cores."""
    if "GPU" not in resources:
        return Allocation(int(resources["CPU"]))
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    cores = int(node.get("CPU", 1) / node["GPU"] * resources["GPU"])
    return Allocation(max(1, cores), on_gpu=True)


def collect_garbage_seldom() -> None:
    """Importing torch makes a million objects that live to the end, and Python would search them many times."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


@lru_cache(maxsize=1)
def _fetch(work: "ray.ObjectRef") -> Any:
    """Load the work, and any network in it, once in each process."""
    return ray.cloudpickle.loads(ray.get(work))


def run_piece(work: list["ray.ObjectRef"], piece: Any, resources: Resources) -> Any:
    """Do a piece with what Ray granted. The work's reference is in a list, so that Ray does not fetch it each time."""
    collect_garbage_seldom()
    return _fetch(*work)(piece, allocation_of(resources))


class PieceActor:
    """Does pieces in one process, which ends when they are done."""

    def run(self, work: list["ray.ObjectRef"], piece: Any, resources: Resources) -> Any:
        return run_piece(work, piece, resources)


def failure_of(error: BaseException) -> JobFailure:
    """Judge an error that Ray passed on: that which our code raised, or else Ray's own."""
    is_ours = isinstance(error, ray.exceptions.RayTaskError)
    return JobFailure.of(getattr(error, "cause", error) if is_ours else error)
