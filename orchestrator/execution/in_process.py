"""Running work and trials one after another in this process, for debuggers, notebooks and tests."""

import logging
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import psutil
import torch

from orchestrator.execution.capacity import Allocation, Capacity, ComputeOptions, decide_capacity
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.tasks import Chunk, Result, Work
from orchestrator.execution.watchdog import TimeLimits, Watchdog
from search_spaces.errors import BadInput
from storage.machine import memory_limit, usable_cores
from trainables.worker import cuda_problem

log = logging.getLogger("longtail.execution")


def uses_local_gpu(options: ComputeOptions) -> bool:
    """Say whether work in this process goes to a GPU, and refuse `--device gpu` if it cannot."""
    if options.allowed_device == "cpu":
        return False
    problem = cuda_problem()
    if problem and options.device == "gpu":
        raise BadInput(f"--device gpu: this machine has no GPU that torch can use ({problem}).")
    if problem and torch.cuda.device_count():
        _note_unusable_gpu(problem)
    return not problem


@cache
def _note_unusable_gpu(problem: str) -> None:
    log.warning("Note: torch cannot use this machine's GPU (%s), so the work runs on the CPU.", problem)


@contextmanager
def in_process_executor(
    options: ComputeOptions, trial_workers: Sequence[int]
) -> Iterator["InProcessExecutor"]:
    """Compute here, and leave torch's threads and random state as they were."""
    # A trial gets the threads that it would get under Ray on this machine, and so the same scores, bit for bit.
    memory = min(psutil.virtual_memory().available, memory_limit())
    this_machine = {"CPU": usable_cores(), "GPU": int(uses_local_gpu(options)), "memory": memory}
    capacity = decide_capacity([this_machine], 0, options, trial_workers)
    threads_before = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):
            yield InProcessExecutor(replace(capacity, single_process=True))
    finally:
        torch.set_num_threads(threads_before)


def run_work_here(
    work: Work[Chunk, Result], chunks: Sequence[Chunk], allocation: Allocation, limits: TimeLimits
) -> Generator[Result | Exception]:
    """Yield each chunk's result or its error, in order, until the deadline."""
    with Watchdog(limits) as watchdog:
        for chunk in chunks:
            if time.time() > limits.deadline:
                return
            try:
                with watchdog.watching():
                    result: Result | Exception = work(chunk, allocation)
            except Exception as error:
                log.debug("A task raised an error", exc_info=True)
                if time.time() > limits.deadline:
                    return
                result = error
            yield result


class InProcessExecutor:
    """A trial that asks for several workers makes the same updates on one, so only rounding differs."""

    description = "in this process"

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity

    def _allocation(self, runs_network: bool = True) -> Allocation:
        capacity = self.capacity
        if capacity.gpus or not runs_network:
            return Allocation(usable_cores(), on_gpu=bool(capacity.gpus))
        return Allocation(capacity.cpus)

    def run_work(
        self, work: Work[Chunk, Result], chunks: Sequence[Chunk], limits: TimeLimits
    ) -> Iterator[Result | JobFailure]:
        for result in run_work_here(work, chunks, self._allocation(work.needs_device), limits):
            yield JobFailure.of(result) if isinstance(result, Exception) else result

    def run_trials(self, scheduler: Scheduler) -> None:
        while job := scheduler.next_job():
            scheduler.job_started(job.folder.id)
            scheduler.job_ended(job.folder.id, self._run_job(job, scheduler))

    def _run_job(self, job: Job, scheduler: Scheduler) -> JobFailure | None:
        try:
            worker = replace(self._allocation().worker(), is_asked_to_pause=lambda: scheduler.is_out_of_time)
            for _ in job.steps(worker):
                pass
        except Exception as error:
            return JobFailure.of(error)
        return None
