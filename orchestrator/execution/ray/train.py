"""A trial with several workers, under Ray Train. Each runs the same loop as a lone worker does."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from threading import Thread
from typing import Any

from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.ray.workers import failure_of, job_steps, label_selector
from storage.fs.paths import StorageError, StoragePath
from storage.workspace.records import HistoryRow

POLL_SECONDS = 1.0
START_SECONDS_WITHOUT_FALLBACK = 3600.0


def _scratch_of(job: Job) -> StoragePath:
    """Ray Train resumes from whatever lies under its folder, so each attempt has a new one."""
    return job.folder.resume / f"ray-{job.attempt}"


def _epochs_file(job: Job) -> StoragePath:
    """Here the first worker counts the epochs that another will follow, from the moment that it has a machine."""
    return _scratch_of(job) / "epochs.json"


def has_started(job: Job) -> bool:
    """Say whether a trial's workers have their machines."""
    with suppress(StorageError):
        return _epochs_file(job).exists()
    return False


def distributed_steps(job: Job) -> Iterator[HistoryRow]:
    """Run a trial under Ray Train, and yield the row of each epoch but the last as it comes."""
    epochs_reported = len(job.folder.history())
    training: Future[None] = Future()
    Thread(target=_train, args=(job, training), daemon=True).start()
    while not wait([training], POLL_SECONDS).done:
        with suppress(StorageError):  # if the store is away, the workers will say so
            epochs_done = int(_epochs_file(job).read_json() or 0)
            if epochs_done > epochs_reported:
                rows = job.folder.history()[epochs_reported:epochs_done]
                epochs_reported += len(rows)
                yield from rows
    is_finished = job.folder.result() is not None
    with suppress(StorageError):  # an unfinished trial's checkpoint stays
        (job.folder.resume if is_finished else _scratch_of(job)).remove()
    history = job.folder.history()
    yield from history[epochs_reported : -1 if is_finished else None]
    training.result()


def _train(job: Job, training: Future[None]) -> None:
    """Ask for one machine for all workers, and by turns for one each, which makes an autoscaler try a smaller type."""
    seconds = job.fallback_seconds or START_SECONDS_WITHOUT_FALLBACK
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(seconds)
    strategies = itertools.cycle(["PACK", "STRICT_SPREAD"] if job.fallback_seconds else ["PACK"])
    for number, strategy in enumerate(strategies):
        try:
            _fit_trainer(job, str(number), strategy)
        except Exception as error:
            if not _got_no_machines(error):
                return training.set_exception(_first_cause(error))
        else:
            return training.set_result(None)


def _fit_trainer(job: Job, name: str, strategy: str) -> None:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.execution.ray.train_backend import PausingTorchConfig

    scratch = _scratch_of(job)
    uses_gpus = "GPU" in job.resources and not job.falls_back_to_cpu
    TorchTrainer(
        _train_worker,
        train_loop_config={"job": job},
        scaling_config=ScalingConfig(
            num_workers=job.workers,
            use_gpu="GPU" in job.resources,
            resources_per_worker=job.resources,
            placement_strategy=strategy,
            label_selector=label_selector(job.avoided_nodes) or None,
        ),
        torch_config=PausingTorchConfig(backend="nccl" if uses_gpus else "gloo"),
        run_config=RunConfig(
            name=name,
            storage_path=scratch.path,
            storage_filesystem=None if scratch.local else PyFileSystem(FSSpecHandler(scratch.fs)),
            # The scheduler decides what is tried again. Ray Train would go on for ever.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    ).fit()


def _got_no_machines(error: Exception) -> bool:
    return type(getattr(error, "controller_failure", None)).__name__ == "WorkerGroupStartupTimeoutError"


def _first_cause(error: Exception) -> BaseException:
    """When one worker fails, the others lose touch with it. The trial's own error is the one that counts."""
    causes = [
        _as_lost_worker(raised) if type(raised).__module__.startswith("ray.train") else raised
        for raised in getattr(error, "worker_failures", {}).values() or [error]
    ]
    return min(causes, key=lambda cause: JobFailure.of(cause).retryable)


def _as_lost_worker(error: BaseException) -> ConnectionError:
    if type(error).__name__.startswith("WorkerHealthCheck"):
        return ConnectionError("One of its workers or their nodes died.")
    # The text of Ray's wrappers is a whole traceback.
    return ConnectionError(failure_of(getattr(error, "controller_failure", error)).cause)


def _train_worker(config: dict[str, Any]) -> None:
    import ray.train

    job: Job = config["job"]
    context = ray.train.get_context()
    rank = context.get_world_rank()
    if rank == 0:
        _epochs_file(job).write_json(0)
    # Ray Train has made this worker's own GPU the current one, so no other is touched.
    for row in job_steps(job, rank=rank, world_size=context.get_world_size()):
        if rank == 0:
            _epochs_file(job).write_json(row.epoch)
