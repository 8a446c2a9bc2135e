"""What runs in Ray's worker processes. torch is imported only by those that need it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import ray

from orchestrator.execution.capacity import MOST_THREADS, Resources
from orchestrator.execution.jobs import Job, JobFailure, explain_error, is_transient, recording_failure
from orchestrator.execution.tasks import Task
from storage.fs.paths import StorageError, StoragePath

if TYPE_CHECKING:
    from trainables.worker import Worker


def can_see(file: StoragePath) -> bool:
    """Say whether this node can reach a file."""
    with suppress(StorageError):
        return file.exists()
    return False


def run_task(task: Task, resources: Resources) -> None:
    """Run a task with what Ray granted it."""
    task.run(partial(make_worker, resources))


def make_worker(resources: Resources) -> "Worker":
    """Match threads to what Ray granted: the CPUs asked for, or a GPU's share of its node's."""
    import torch

    from trainables.worker import Worker

    if "GPU" not in resources:
        return Worker(torch.device("cpu"), threads=int(resources["CPU"]))
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    cores = int(node.get("CPU", 1) / node["GPU"] * resources["GPU"])
    return Worker(torch.device("cuda", 0), threads=max(1, min(MOST_THREADS, cores)))


def run_on_one_worker(job: Job) -> JobFailure | None:
    """Run a trial in this process."""
    from trainables.trial import run_trial

    try:
        with recording_failure(job.folder):
            worker = replace(make_worker(job.resources), cuda_graphs=job.cuda_graphs)
            run_trial(job.folder, worker, job.stop)
    except Exception as error:
        if "CUDA error" in str(error):
            raise  # the process's GPU context is spoilt, and Tune must not give it another trial
        return JobFailure(explain_error(error), retryable=is_transient_on_ray(error))
    return None


def is_transient_on_ray(error: BaseException) -> bool:
    """Say whether an error came from storage, the network or Ray itself, and so may pass."""
    return is_transient(error) or isinstance(error, ray.exceptions.RayError)
