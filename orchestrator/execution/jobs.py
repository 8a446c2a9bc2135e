"""What an executor is handed to run, and how it tells of a failure."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from search_spaces.errors import BadInput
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
TRANSIENT_TYPES = {"OSError", "DistError", "RayError", "AcceleratorError"}
# torch gives these no type of their own, and raises a plain RuntimeError.
TORCH_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: |CUDA error: out of memory|_STATUS_ALLOC_FAILED")
TORCH_PEER_LOST = re.compile(r"gloo/transport/|Gloo connectFullMesh")
LONGEST_CAUSE = 1000


@dataclass(frozen=True, kw_only=True)
class Job:
    """One attempt at a trial, in plain values. `resources` is what each of its workers asks for."""

    url: str  # of the trial's folder
    name: str
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, for Tune and its loggers
    attempt: str
    stop: StopConditions
    workers: int
    resources: dict[str, float]
    cuda_graphs: bool
    # After this long without one machine for all its workers, it asks for a machine each.
    fallback_seconds: float | None = None
    # Whether a Tuner of the user's runs it, whose scheduler may stop it.
    is_handed_over: bool = False

    @property
    def folder(self) -> TrialFolder:
        return TrialFolder(StoragePath(self.url))

    def steps(self, worker: "Worker") -> Iterator[HistoryRow]:
        """Do one worker's part of the trial, in this process. Yield the row of each step but the last."""
        from trainables.trial import trial_steps

        with recording_failure(self.folder):
            yield from trial_steps(self.folder, replace(worker, cuda_graphs=self.cuda_graphs), self.stop)


@dataclass(frozen=True)
class JobFailure:
    """Why an attempt failed. It is `retryable` if the cause lies outside the trial, such as a lost node."""

    cause: str
    retryable: bool = False
    out_of_memory: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "JobFailure":
        """Judge an error by its type."""
        if _is_out_of_memory(error):
            return cls(OUT_OF_MEMORY, out_of_memory=True)
        if _is_torch_error(error, TORCH_PEER_LOST):
            return cls("It lost touch with one of its workers.", retryable=True)
        return cls(explain_error(error), retryable=_has_type(error, TRANSIENT_TYPES))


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
    except Exception as error:
        log.debug("Trial %s raised an error", folder.id, exc_info=True)
        with suppress(OSError):
            folder.fail(explain_error(error), redact(traceback.format_exc()))
        raise
