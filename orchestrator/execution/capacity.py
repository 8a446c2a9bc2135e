"""What the machines have or can still bring, and what each trial or task asks of them."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.execution.watchdog import TimeLimits
from search_spaces.errors import BadInput

if TYPE_CHECKING:
    from trainables.worker import Worker

MEMORY_PER_CPU_TRIAL = 3 << 30
MOST_THREADS = 16
GPUS_IF_UNKNOWN = 8
DEFAULT_MAX_WAIT = 60.0

# Amounts of `CPU`, `GPU` and `memory`, as Ray names them.
Resources = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """Where and how a command computes. None of this changes what a trial is. `max_wait` is in minutes."""

    address: str | None = None
    in_process: bool = False
    only: tuple[str, ...] = ()  # experiments; all, if empty
    deadline: float = math.inf  # as `time.time()` counts
    # In this process, a trial usually gets the cores that it would get under Ray, and so the very same scores.
    all_cores: bool = False
    callbacks: tuple[Any, ...] = ()  # Tune's
    max_gpus: int | None = None
    trials_per_gpu: int = 1
    device: str = "auto"
    cuda_graphs: bool = False
    max_wait: float = DEFAULT_MAX_WAIT
    stall_minutes: float | None = None
    threads: int | None = None  # of each CPU trial
    # The most that any remaining trial has to have, since its earlier epochs had them.
    kept_threads: int = 1

    @property
    def allowed_device(self) -> str:
        return "cpu" if self.max_gpus == 0 else self.device

    @property
    def stall_seconds(self) -> float | None:
        return self.stall_minutes and 60 * self.stall_minutes

    @property
    def time_limits(self) -> TimeLimits:
        return TimeLimits(stall_seconds=self.stall_seconds, deadline=self.deadline)

    def __post_init__(self) -> None:
        if self.in_process and self.callbacks:
            raise BadInput("in_process uses no Tune, so it cannot take callbacks. Give one of the two.")
        if self.in_process and self.address:
            raise BadInput("--in-process uses no Ray, so it cannot take --address. Give one of the two.")
        if self.stall_minutes is not None and not self.stall_minutes > 0:
            raise BadInput(f"stall_minutes is more than 0, not {self.stall_minutes}.")
        if self.threads is not None and self.threads < 1:
            raise BadInput(f"threads is at least 1, not {self.threads}.")
        if self.max_wait <= 0:
            raise BadInput(f"max_wait is more than 0, not {self.max_wait}.")
        if self.device not in ("auto", "gpu", "cpu"):
            raise BadInput(f"device is auto, gpu or cpu, not {self.device!r}.")
        if self.trials_per_gpu < 1:
            raise BadInput(f"trials_per_gpu is at least 1, not {self.trials_per_gpu}.")
        if self.max_gpus is not None and self.max_gpus < 0:
            raise BadInput(f"max_gpus is at least 0, not {self.max_gpus}.")


def deadline_in(hours: float | None) -> float:
    """Turn `max_hours` into a deadline."""
    if hours is not None and hours < 0:
        raise BadInput(f"max_hours is at least 0, not {hours}.")
    return math.inf if hours is None else time.time() + 3600 * hours


def threads_in_environment() -> int | None:
    """Read `OMP_NUM_THREADS`, of which the first number is the one that torch goes by."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """`slots` is how many workers can run at once. Each takes `cpus` and `gpus`."""

    slots: int
    cpus: int = 0
    gpus: float = 0
    most_workers: int
    waits_for_gpus: bool = False
    can_grow: bool = False  # some of the slots are on machines that an autoscaler has yet to bring
    cuda_graphs: bool = False
    # In a single process, trials run one after another, each on one worker.
    single_process: bool = False

    @property
    def trials_at_once(self) -> int:
        return 1 if self.single_process else self.slots

    def workers_for(self, wanted: int) -> int:
        """Return the workers that a trial gets, or refuse one that would wait for them for ever."""
        if self.single_process:
            return 1
        if wanted > self.most_workers:
            unit = "GPUs" if self.gpus else "CPUs"
            raise BadInput(
                f"training.workers is {wanted}, but this run can have only {self.most_workers} {unit}, and each "
                "worker needs one. Lower it; with the same training.piece_size, the result is the same."
            )
        return wanted

    def resources(self, workers: int = 1) -> dict[str, float]:
        """Return what each of a trial's workers asks for. Workers of one trial never share a GPU."""
        gpus = math.ceil(self.gpus) if workers > 1 else self.gpus
        return {name: amount for name, amount in {"CPU": self.cpus, "GPU": gpus}.items() if amount}

    def slots_taken_by(self, workers: int) -> int:
        if self.gpus and workers > 1:
            slots_per_gpu = round(1 / self.gpus)
            return workers * slots_per_gpu
        return workers

    def first_wave(self, trial_workers: Sequence[int]) -> list[int]:
        """List the workers of each trial that runs at first. Those decide which machines an autoscaler brings."""
        wave = []
        free_slots = self.slots
        for workers in sorted(trial_workers, reverse=True):
            if self.slots_taken_by(workers) <= free_slots:
                wave.append(workers)
                free_slots -= self.slots_taken_by(workers)
        return wave


@dataclass(frozen=True)
class Allocation:
    """What one worker has been given."""

    cores: int
    on_gpu: bool = False

    def worker(self) -> "Worker":
        """Describe it to a trial. A GPU that torch cannot use is an error, since a CPU could take days in its place."""
        import torch

        from trainables.worker import Worker, working_gpu

        device = working_gpu() if self.on_gpu else torch.device("cpu")
        return Worker(device, min(MOST_THREADS, self.cores))


def decide_capacity(
    nodes: Sequence[Resources], gpus_to_come: int, options: ComputeOptions, trial_workers: Sequence[int]
) -> Capacity:
    """Choose GPUs or CPUs, and share them out.

    `trial_workers` is of all the study's trials, done or not: the number of threads decides the last bits of a CPU's
    arithmetic, and a run that was cut off must match one that was left alone.
    """
    gpus_up = int(sum(node.get("GPU", 0) for node in nodes))
    gpus = _usable_gpus(gpus_up, gpus_to_come, options)
    if not gpus:
        return _share_cpus(nodes, trial_workers, options)
    # No CPUs are asked for: a GPU's share of its node's cores comes with it.
    return Capacity(
        slots=gpus * options.trials_per_gpu,
        gpus=math.floor(1e4 / options.trials_per_gpu) / 1e4,  # Ray keeps four decimals
        most_workers=gpus,
        waits_for_gpus=gpus_up == 0,
        can_grow=gpus > gpus_up,
        cuda_graphs=options.cuda_graphs,
    )


def _usable_gpus(gpus_up: int, gpus_to_come: int, options: ComputeOptions) -> int:
    if options.device == "cpu":
        return 0
    if options.device == "gpu" and not gpus_to_come:
        # The user knows of GPUs that the cluster does not announce.
        gpus_to_come = options.max_gpus or gpus_up or GPUS_IF_UNKNOWN
    gpus = max(gpus_up, gpus_to_come)
    return gpus if options.max_gpus is None else min(gpus, options.max_gpus)


def _share_cpus(
    nodes: Sequence[Resources], trial_workers: Sequence[int], options: ComputeOptions
) -> Capacity:
    node_cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not node_cores:
        raise BadInput(
            "The cluster has no CPU or GPU to run on. If GPUs are still to come, add --device gpu."
        )

    def slots_with(threads: int) -> int:
        return sum(cores // threads for cores in node_cores)

    memory = sum(node.get("memory", 0) for node in nodes)
    workers_that_fit = max(1, int(memory // MEMORY_PER_CPU_TRIAL))
    largest_trial = max(trial_workers)
    workers_at_once = max(min(sum(trial_workers), workers_that_fit), largest_trial)
    threads = max(1, min(sum(node_cores) // workers_at_once, min(node_cores), MOST_THREADS))
    threads = min(options.threads or max(threads, options.kept_threads), max(node_cores))
    while threads > 1 and slots_with(threads) < largest_trial:
        threads -= 1
    return Capacity(slots=slots_with(threads), cpus=threads, most_workers=slots_with(threads))
