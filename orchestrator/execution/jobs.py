"""What an executor is handed to run, and how it tells of a failure."""

import logging
import re
import threading
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.execution.watchdog import Stalled, TimeLimits, Watchdog
from search_spaces.errors import BadInput
from search_spaces.reuse import Sharing
from search_spaces.trials import StopConditions
from storage.fs.paths import StorageError, StoragePath, redact
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder

if TYPE_CHECKING:
    from trainables.worker import Worker

log = logging.getLogger("longtail.execution")

OUT_OF_MEMORY = (
    "Out of memory. Lower training.piece_size or model.image_size, or run fewer trials at once with "
    "--trials-per-gpu."
)
# Error types are known by name, so that this module imports neither torch nor Ray.
OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError"}
# These can come from the machine rather than the trial: its disk, network, GPU or installed packages.
TRANSIENT_TYPES = {
    "OSError",
    "DistError",
    "RayError",
    "AcceleratorError",
    "GpuUnusable",
    "ImportError",
    "Unreachable",
}
# torch gives these no type of their own, and raises a plain RuntimeError.
TORCH_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: |CUDA error: out of memory|_STATUS_ALLOC_FAILED")
TORCH_PEER_LOST = re.compile(r"gloo/transport/|Gloo connectFullMesh")
TORCH_GPU_FAULT = re.compile(r"CUDA (driver )?error|cuDNN error")
STALLED = (
    "It showed no progress within its limit, and the workspace's log has its stack. If it is only slow, raise "
    "--stall-minutes."
)
LONGEST_CAUSE = 1000
# For a file that another process may write, by whether the workspace is on a disk
SECONDS_BETWEEN_LOOKS = {True: 1.0, False: 10.0}


@dataclass(frozen=True, kw_only=True)
class Job:
    """One attempt at a trial, in plain values. `resources` is what each of its workers asks for."""

    url: str  # of the trial's folder
    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, for Tune and its loggers
    metrics: tuple[str, ...] = ()  # the validation metrics that each of Tune's results has
    attempt: str
    stop: StopConditions
    sharing: Sharing = field(default_factory=Sharing)
    workers: int
    threads: int | None = None  # on a CPU, if not one for each core that it gets
    resources: dict[str, float]
    cuda_graphs: bool
    time_limits: TimeLimits = field(default_factory=TimeLimits)
    avoided_nodes: tuple[str, ...] = ()
    # Whether it computes on the CPU although it holds a GPU, since no GPU of the cluster works.
    falls_back_to_cpu: bool = False
    # After this long without one machine for all its workers, it asks for a machine each.
    fallback_seconds: float | None = None
    # Whether a Tuner of the user's runs it, whose scheduler may stop it.
    is_handed_over: bool = False

    @property
    def folder(self) -> TrialFolder:
        return TrialFolder(StoragePath(self.url))

    def steps(self, worker: "Worker", stack_file: Path | None = None) -> Generator[HistoryRow]:
        """Do one worker's part of the trial, under a watchdog. Yield the row of each step but the last."""
        from trainables.trial import trial_steps

        with (
            recording_failure(self.folder),
            self.folder.path.listed() if worker.rank == 0 else nullcontext(),  # only the first worker writes
            _watching_for(self.folder.stop_request) as is_stopped,
            Watchdog(self.time_limits, stack_file) as watchdog,
            closing(
                trial_steps(self.folder, self._set_up(worker, is_stopped), self.stop, self.sharing)
            ) as steps,
        ):
            while True:
                with watchdog.watching():  # not between steps, when it is the caller that takes the time
                    row = next(steps, None)
                if row is None:
                    return
                yield row

    def _set_up(self, worker: "Worker", is_stopped: threading.Event) -> "Worker":
        return replace(
            worker,
            cuda_graphs=self.cuda_graphs,
            threads=self.threads if self.threads and worker.device.type == "cpu" else worker.threads,
            is_asked_to_pause=lambda: is_stopped.is_set() or worker.is_asked_to_pause(),
        )


@contextmanager
def _watching_for(file: StoragePath) -> Iterator[threading.Event]:
    """Yield an event that is set once a file exists. A thread looks, so that training never waits for the store."""
    has_appeared, closed = threading.Event(), threading.Event()

    def look() -> None:
        while not (has_appeared.is_set() or closed.wait(SECONDS_BETWEEN_LOOKS[file.local])):
            with suppress(OSError):
                if file.has_appeared():
                    has_appeared.set()

    threading.Thread(target=look, daemon=True).start()
    try:
        yield has_appeared
    finally:
        closed.set()


@dataclass(frozen=True)
class JobFailure:
    """Why an attempt failed. It is `retryable` if the cause may lie outside the trial, such as a lost node."""

    cause: str
    retryable: bool = False
    out_of_memory: bool = False
    stacks: str = ""  # where it was when it stalled
    excluded_its_node: bool = False

    @property
    def stalled(self) -> bool:
        return bool(self.stacks)

    @classmethod
    def of_stall(cls, stacks: str) -> "JobFailure":
        return cls(STALLED, retryable=True, stacks=stacks)

    @classmethod
    def of(cls, error: BaseException) -> "JobFailure":
        """Judge an error by its type."""
        if isinstance(error, Stalled):
            return cls.of_stall("".join(traceback.format_exception(error)))
        if _is_out_of_memory(error):
            return cls(OUT_OF_MEMORY, out_of_memory=True)
        if _is_torch_error(error, TORCH_PEER_LOST):
            return cls("It lost touch with one of its workers.", retryable=True)
        is_transient = _has_type(error, TRANSIENT_TYPES) or _is_torch_error(error, TORCH_GPU_FAULT)
        return cls(explain_error(error), retryable=is_transient)


def has_lost_a_peer(error: BaseException) -> bool:
    """Say whether a worker's error only shows that another worker of its trial has gone."""
    return _is_torch_error(error, TORCH_PEER_LOST) or _has_type(error, {"DistError"})


def _has_type(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _is_torch_error(error: BaseException, message: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and message.search(str(error)) is not None


def _is_out_of_memory(error: BaseException) -> bool:
    return _has_type(error, OUT_OF_MEMORY_TYPES) or _is_torch_error(error, TORCH_OUT_OF_MEMORY)


def explain_error(error: BaseException) -> str:
    """Say in one line what went wrong."""
    if _is_out_of_memory(error):
        return OUT_OF_MEMORY
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, BadInput | StorageError):  # our own messages need no prefix
        text = str(error)
    one_line = " ".join(text.split())
    return redact(one_line[:LONGEST_CAUSE])


@contextmanager
def recording_failure(folder: TrialFolder) -> Iterator[None]:
    """Write an error's cause and traceback to the trial's `failure.json`, and let it go on."""
    try:
        yield
    except Stalled:  # the scheduler tells a stall from the end of the run's time
        raise
    except Exception as error:
        log.debug("Trial %s raised an error", folder.id, exc_info=True)
        with suppress(OSError):
            folder.fail(explain_error(error), redact(traceback.format_exc()))
        raise
