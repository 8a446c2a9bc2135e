"""What runs in Ray's worker processes. torch is imported only by those that need it."""

import gc
from dataclasses import replace

import ray

from orchestrator.execution.capacity import Allocation, Resources
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.tasks import Task

ALLOCATIONS_PER_COLLECTION = 50_000


def allocation_of(resources: Resources) -> Allocation:
    """Say what Ray granted this process: the CPUs asked for, or a GPU with its share of its node's cores."""
    if "GPU" not in resources:
        return Allocation(int(resources["CPU"]))
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    cores = int(node.get("CPU", 1) / node["GPU"] * resources["GPU"])
    return Allocation(max(1, cores), on_gpu=True)


def _collect_garbage_seldom() -> None:
    """Importing torch makes a million objects that live to the end, and Python would search them many times."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


def run_task(task: Task, resources: Resources) -> None:
    """Run a task with what Ray granted it."""
    _collect_garbage_seldom()
    task.run(allocation_of(resources))


class TaskActor:
    """Runs tasks in one process, which ends when they are done."""

    def run(self, task: Task, resources: Resources) -> None:
        run_task(task, resources)


def run_on_one_worker(job: Job) -> JobFailure | None:
    """Run a trial in this process."""
    _collect_garbage_seldom()
    import torch

    try:
        job.run_here(replace(allocation_of(job.resources), cuda_graphs=job.cuda_graphs))
    except torch.AcceleratorError:
        raise  # the process's GPU context is spoilt, and Tune must not give it another trial
    except Exception as error:
        return JobFailure.of(error)
    return None


def failure_of(error: BaseException) -> JobFailure:
    """Judge an error that Ray passed on: that which our code raised, or else Ray's own."""
    is_ours = isinstance(error, ray.exceptions.RayTaskError)
    return JobFailure.of(getattr(error, "cause", error) if is_ours else error)
