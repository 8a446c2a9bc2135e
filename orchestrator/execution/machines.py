"""Where a command that runs no trial computes: in this process, or on a Ray cluster."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

import pandas as pd
import torch

from orchestrator.execution.capacity import ResourceLimits
from orchestrator.execution.in_process import uses_local_gpu
from orchestrator.execution.ray.session import ray_session
from storage.fs.paths import StoragePath, user_cache
from trainables.worker import Worker

Result = TypeVar("Result")


@dataclass(frozen=True)
class Machines:
    """The user's `--address` and `--device`."""

    address: str | None = None
    device: str = "auto"

    @property
    def limits(self) -> ResourceLimits:
        return ResourceLimits(device=self.device)

    def has_gpus(self) -> bool:
        """Say whether the work will go to GPUs. A cluster's head seldom has one, so the cluster is asked."""
        if not self.address:
            return uses_local_gpu(self.limits)
        with self._ray_session() as joined:
            # This imports Ray, which must come after the session has set its environment.
            from orchestrator.execution.ray.cluster import survey

            return bool(survey({}, self.limits, [1], joined).gpus)

    def worker_here(self) -> Worker:
        """Return this process as a worker. With a cluster, it only mends what the nodes left out."""
        on_gpu = not self.address and uses_local_gpu(self.limits)
        return Worker() if on_gpu else Worker(torch.device("cpu"))

    def map_chunks(
        self,
        work: Callable[[pd.DataFrame, Worker], Result],
        chunks: Sequence[pd.DataFrame],
        example_image: StoragePath,
    ) -> Generator[Result]:
        """Yield each chunk's result, in order. On Ray, `work` is sent to the nodes, which must see the images."""
        if not (self.address and chunks):
            worker = self.worker_here()
            yield from (work(chunk, worker) for chunk in chunks)
            return
        with self._ray_session() as joined:
            from orchestrator.execution.ray.cluster import survey
            from orchestrator.execution.ray.data import map_on_ray_data

            capacity = survey({"images": example_image}, self.limits, [1] * len(chunks), joined)
            yield from map_on_ray_data(work, chunks, capacity)

    def _ray_session(self) -> AbstractContextManager[bool]:
        return ray_session(self.address, user_cache() / "logs" / "ray-data.log")


THIS_PROCESS = Machines()
