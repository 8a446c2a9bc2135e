"""Where a command that runs no trial computes: in this process, or on a Ray cluster."""

import time
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field

from orchestrator.execution.capacity import Allocation, ComputeOptions
from orchestrator.execution.in_process import run_work_here, uses_local_gpu
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.ray.session import ray_session
from orchestrator.execution.tasks import Chunk, Result, Work
from orchestrator.execution.waiting import MachineWait
from orchestrator.execution.watchdog import Stalled
from search_spaces.errors import OutOfTime, TrialsFailed
from storage.fs.paths import StoragePath, user_cache
from trainables.precision import PRECISION_NAMES
from trainables.worker import Worker, usual_threads


@dataclass(frozen=True)
class Machines:
    """Computes on the cluster at the options' `address`, or else in this process."""

    options: ComputeOptions = field(default_factory=ComputeOptions)

    @property
    def address(self) -> str | None:
        return self.options.address

    def has_gpus(self) -> bool:
        """Say whether the work will go to GPUs. A cluster's head seldom has one, so the cluster is asked."""
        if not self.address:
            return uses_local_gpu(self.options)
        with self._ray_session() as joined:
            # These import Ray, which must come after the session has set its environment.
            from orchestrator.execution.ray.cluster import survey
            from orchestrator.execution.ray.node_checks import NodeChecker

            return bool(survey(NodeChecker({}, self.options.device, joined), self.options, [1]).gpus)

    def nearest_precision(self, wanted: str) -> str:
        """Name the precision that a model will run in. A cluster's nodes each decide for themselves."""
        return wanted if self.address else PRECISION_NAMES[self.worker_here().nearest_dtype(wanted)]

    def worker_here(self) -> Worker:
        """Return this process as a worker. With a cluster, it only repairs what the nodes left out."""
        return self._allocation_here().worker()

    def _allocation_here(self) -> Allocation:
        return Allocation(usual_threads(), on_gpu=not self.address and uses_local_gpu(self.options))

    def run(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], example: StoragePath
    ) -> Generator[Result]:
        """Yield each chunk's result, in order. On Ray, every node must see the `example` image."""
        results = (
            self._run_on_ray(work, chunks, example)
            if self.address and chunks
            else self._run_here(work, chunks)
        )
        done = 0
        with closing(results):
            for result in results:
                done += 1
                yield result
        if done < len(chunks):
            cause = "The time is up" if time.time() > self.options.deadline else "No machine came"
            raise OutOfTime(f"{cause}. What had finished is kept for the same command.")

    def _run_here(self, work: Work[Chunk, Result], chunks: Sequence[Chunk]) -> Generator[Result]:
        with closing(
            run_work_here(work, chunks, self._allocation_here(), self.options.time_limits)
        ) as results:
            for result in results:
                if isinstance(result, Stalled):
                    raise TrialsFailed(f"The work on the images has stalled. {result}") from result
                if isinstance(result, Exception):
                    raise result
                yield result

    def _run_on_ray(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], example: StoragePath
    ) -> Generator[Result]:
        with self._ray_session() as joined:
            from orchestrator.execution.ray.cluster import survey
            from orchestrator.execution.ray.node_checks import NodeChecker
            from orchestrator.execution.ray.task_pool import TaskPool

            checker = NodeChecker({"images": example}, self.options.allowed_device, joined)
            capacity = survey(checker, self.options, [1] * len(chunks), self.options.deadline)
            wait = MachineWait(60 * self.options.max_wait)
            with TaskPool(capacity, [1] * min(capacity.slots, len(chunks)), wait, checker) as pool:
                for result in pool.run(work, chunks, self.options.time_limits):
                    if isinstance(result, JobFailure):
                        raise TrialsFailed(f"A node failed: {result.cause}")
                    yield result

    def _ray_session(self) -> AbstractContextManager[bool]:
        return ray_session(self.address, user_cache() / "logs" / "ray.log", for_ray_train=False)
