"""A trial with several workers, under Ray Train. Each runs the same loop as a lone worker does."""

import itertools
import os
import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.execution.jobs import Job, JobFailure, explain_error, recording_failure
from orchestrator.execution.ray.workers import allocation_of, failure_of
from storage.fs.paths import StorageError, StoragePath

POLL_SECONDS = 2.0
START_SECONDS_WITHOUT_FALLBACK = 3600.0


class DistributedTrial:
    """Ray Train runs in a thread, so that the driver can be told when the workers have their machines.

    They ask for one machine together. With `fallback_seconds`, they take turns between that and a machine each,
    which makes an autoscaler try a smaller type.
    """

    def __init__(self, job: Job, fallback_seconds: float | None) -> None:
        self.has_started = False
        self._job = job
        self._fallback_seconds = fallback_seconds
        self._failure: JobFailure | None = None
        # Ray Train resumes from whatever lies under its folder, so each attempt gets a new one.
        self._scratch = job.folder.resume / f"ray-{uuid.uuid4().hex[:8]}"
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait_for_start(self) -> bool:
        """Wait a moment, and say whether the workers have started by now."""
        self._thread.join(POLL_SECONDS)
        with suppress(StorageError):
            self.has_started = not self._thread.is_alive() or (self._scratch / "started").exists()
        return self.has_started

    def wait_for_end(self) -> JobFailure | None:
        self._thread.join()
        folder = self._job.folder
        with suppress(StorageError):  # an unfinished trial's checkpoint stays
            (folder.resume if folder.result() else self._scratch).remove()
        return self._failure

    def _run(self) -> None:
        seconds = self._fallback_seconds or START_SECONDS_WITHOUT_FALLBACK
        os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(seconds)
        strategies = itertools.cycle(["PACK", "STRICT_SPREAD"] if self._fallback_seconds else ["PACK"])
        for attempt, strategy in enumerate(strategies):
            try:
                self._fit_trainer(str(attempt), strategy)
            except Exception as error:
                if _got_no_machines(error):
                    continue
                self._failure = _judge(error)
            return

    def _fit_trainer(self, name: str, strategy: str) -> None:
        from pyarrow.fs import FSSpecHandler, PyFileSystem
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        from orchestrator.execution.ray.train_backend import BackendByDevice

        job = self._job
        scratch = self._scratch
        TorchTrainer(
            _train_worker,
            train_loop_config={"job": job, "started": scratch / "started"},
            scaling_config=ScalingConfig(
                num_workers=job.workers,
                use_gpu="GPU" in job.resources,
                resources_per_worker=job.resources,
                placement_strategy=strategy,
            ),
            torch_config=BackendByDevice(backend="nccl" if "GPU" in job.resources else "gloo"),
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


def _judge(error: Exception) -> JobFailure:
    """When one worker fails, the others lose touch with it. The trial's own error is the one that counts."""
    errors = list(getattr(error, "worker_failures", {}).values()) or [error]
    failures = []
    for raised in errors:
        is_ray_trains_own = type(raised).__module__.startswith("ray.train")
        failures.append(
            JobFailure(explain_error(raised), retryable=True) if is_ray_trains_own else failure_of(raised)
        )
    return min(failures, key=lambda failure: failure.retryable)


def _train_worker(config: dict[str, Any]) -> None:
    import ray.train.torch

    from trainables.trial import run_trial

    job: Job = config["job"]
    started: StoragePath = config["started"]
    context = ray.train.get_context()
    with recording_failure(job.folder):
        worker = allocation_of(job.resources).worker()
        worker = replace(worker, rank=context.get_world_rank(), world_size=context.get_world_size())
        if worker.device.type == "cuda":
            worker = replace(worker, device=ray.train.torch.get_device())
        if worker.rank == 0:
            started.write(b"")
        run_trial(job.folder, worker, job.stop)
