"""A trial with several workers, under Ray Train. Each runs the same loop as a lone worker does."""

import uuid
from dataclasses import replace

from orchestrator.execution.jobs import Job, JobFailure, explain_error, recording_failure
from orchestrator.execution.ray.workers import is_transient_on_ray, make_worker


def run_under_ray_train(job: Job) -> JobFailure | None:
    """Start the workers, and wait for them."""
    try:
        _fit_trainer(job)
    except Exception as error:
        # When one worker dies, the others fail with errors of their own.
        errors = list(getattr(error, "worker_failures", {}).values()) or [error]
        is_ray_trains_own = type(errors[0]).__module__.startswith("ray.train")
        retryable = is_ray_trains_own or any(is_transient_on_ray(error) for error in errors)
        return JobFailure(explain_error(errors[0]), retryable)
    return None


def _fit_trainer(job: Job) -> None:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    scratch = job.folder.resume
    # Ray Train resumes from whatever lies under its folder, so each attempt gets a new one.
    attempt_name = f"ray-{uuid.uuid4().hex[:8]}"
    filesystem = None if scratch.local else PyFileSystem(FSSpecHandler(scratch.fs))
    on_gpus = "GPU" in job.resources
    try:
        TorchTrainer(
            _train_worker,
            train_loop_config={"job": job},
            scaling_config=ScalingConfig(
                num_workers=job.workers, use_gpu=on_gpus, resources_per_worker=job.resources
            ),
            torch_config=TorchConfig(backend="nccl" if on_gpus else "gloo"),
            run_config=RunConfig(name=attempt_name, storage_path=scratch.path, storage_filesystem=filesystem),
        ).fit()
    finally:
        if job.folder.result():
            scratch.remove()
        else:  # the checkpoint stays
            (scratch / attempt_name).remove()


def _train_worker(config: dict[str, Job]) -> None:
    import ray.train.torch

    from trainables.trial import run_trial

    job = config["job"]
    context = ray.train.get_context()
    with recording_failure(job.folder):
        worker = replace(
            make_worker(job.resources), rank=context.get_world_rank(), world_size=context.get_world_size()
        )
        if "GPU" in job.resources:
            worker = replace(worker, device=ray.train.torch.get_device())
        run_trial(job.folder, worker, job.stop)
