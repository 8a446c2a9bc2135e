"""What an executor is handed to run, and how it tells of a failure."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from search_spaces.errors import BadInput
from search_spaces.trials import StopConditions
from storage.fs.paths import StorageError, redact
from storage.workspace.trial_folder import TrialFolder

log = logging.getLogger("longtail.execution")

OUT_OF_MEMORY = (
    "Out of memory. Lower training.piece_size or model.image_size, or run fewer trials at once with "
    "--trials-per-gpu."
)
OUT_OF_MEMORY_SIGNS = ("out of memory", "memoryerror", "can't allocate memory")
LONGEST_CAUSE = 1000


@dataclass(frozen=True, kw_only=True)
class Job:
    """One attempt at a trial. `resources` is what each of its workers asks for."""

    folder: TrialFolder
    stop: StopConditions
    workers: int
    resources: dict[str, float]
    cuda_graphs: bool


@dataclass(frozen=True)
class JobFailure:
    """Why an attempt failed. It is `retryable` if the cause lies outside the trial, such as a lost node."""

    cause: str
    retryable: bool = False


def explain_error(error: BaseException) -> str:
    """Say in one line what went wrong."""
    text = f"{type(error).__name__}: {error}"
    if any(sign in text.lower() for sign in OUT_OF_MEMORY_SIGNS):
        return OUT_OF_MEMORY
    if isinstance(error, BadInput | StorageError):  # our own messages need no prefix
        text = str(error)
    one_line = " ".join(text.split())
    return redact(one_line[:LONGEST_CAUSE])


def is_transient(error: BaseException) -> bool:
    """Say whether an error came from storage or the network, and so may pass."""
    return isinstance(error, OSError) or "Connection" in str(error)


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
