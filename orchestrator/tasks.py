"""What runs in Ray's worker processes. torch is imported only by those that need it."""

import traceback
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import pandas as pd
import ray

from orchestrator.jobs import Job, explain
from search_spaces.trials import BackboneSpec
from storage.cache.images import View, build_shard
from storage.fs.paths import StorageError, StoragePath, redact
from storage.workspace.layout import TrialFolder

if TYPE_CHECKING:
    from trainables.worker import Worker


def can_see(place: StoragePath) -> bool:
    """Say whether this node can reach a file."""
    with suppress(StorageError):
        return place.exists()
    return False


def make_views(cache: StoragePath, root: StoragePath, wanted: dict[tuple[str, str], list[View]]) -> None:
    """Add one pack of shrunk images and crops to the cache."""
    build_shard(cache, root, wanted, threads=1)


def make_features(
    network: BackboneSpec,
    images: pd.DataFrame,
    root: StoragePath,
    cache: StoragePath,
    resources: dict[str, float],
) -> None:
    """Add one pack of features to the cache."""
    from trainables.inference.features import Extractor

    Extractor.starting(network, cache).add(images, root, _worker(resources))


def make_remedies(folder: TrialFolder, names: Sequence[str], resources: dict[str, float]) -> None:
    """Fit a finished trial's remedies."""
    from trainables.posthoc.remedies import fit_remedies

    fit_remedies(folder, names, _worker(resources))


def _worker(resources: dict[str, float], device: Any = None, **place: Any) -> "Worker":
    """Match threads to what Ray granted: the CPUs asked for, or a GPU's share of its node's."""
    import torch

    from trainables.worker import Worker

    if "GPU" not in resources:
        return Worker(torch.device("cpu"), int(resources["CPU"]), **place)
    here = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    threads = max(1, min(16, int(node.get("CPU", 1) / node["GPU"] * resources["GPU"])))
    return Worker(device or torch.device("cuda", 0), threads, **place)


@contextmanager
def _recording_failure(folder: TrialFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            folder.fail(explain(error), redact(traceback.format_exc()))
        raise


def run_job(job: Job) -> dict[str, Any]:
    """Run a trial here or under Ray Train. Return the cause of a failure, and whether it may pass."""
    try:
        if job.workers > 1:
            _run_under_ray_train(job)
        else:
            from trainables.trial import run_trial

            with _recording_failure(job.folder):
                run_trial(job.folder, _worker(job.resources, cuda_graphs=job.cuda_graphs), job.limits)
    except Exception as error:
        if job.workers == 1 and "CUDA error" in str(error):
            raise  # the process's GPU context is spoilt, and Tune must not give it another trial
        causes = list(getattr(error, "worker_failures", {}).values()) or [error]
        # When one worker dies, the others fail with errors of their own.
        lost = any(
            isinstance(one, OSError | ray.exceptions.RayError) or "Connection" in str(one) for one in causes
        )
        from_ray_train = job.workers > 1 and type(causes[0]).__module__.startswith("ray.train")
        return {"cause": explain(causes[0]), "retryable": lost or from_ray_train}
    return {"cause": None, "retryable": False}


def _run_under_ray_train(job: Job) -> None:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    # Ray Train resumes from whatever lies under its folder, so each attempt gets a new one.
    scratch, name, on_gpus = (
        job.folder.place / "resume",
        f"ray-{uuid.uuid4().hex[:8]}",
        "GPU" in job.resources,
    )
    filesystem = None if scratch.local else PyFileSystem(FSSpecHandler(scratch.fs))
    try:
        TorchTrainer(
            _train_worker,
            train_loop_config={"job": job},
            scaling_config=ScalingConfig(
                num_workers=job.workers, use_gpu=on_gpus, resources_per_worker=job.resources
            ),
            torch_config=TorchConfig(backend="nccl" if on_gpus else "gloo"),
            run_config=RunConfig(name=name, storage_path=scratch.path, storage_filesystem=filesystem),
        ).fit()
    finally:
        (scratch if job.folder.result() else scratch / name).remove()


def _train_worker(config: dict[str, Job]) -> None:
    import ray.train.torch

    from trainables.trial import run_trial

    job, context = config["job"], ray.train.get_context()
    device, rank, size = ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size()
    with _recording_failure(job.folder):
        run_trial(job.folder, _worker(job.resources, device, rank=rank, world_size=size), job.limits)
