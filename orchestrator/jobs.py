"""What the driver hands to a worker, and how a failure is told."""

from dataclasses import dataclass

from search_spaces.errors import BadInput
from search_spaces.trials import StopConditions
from storage.fs.paths import StorageError, redact
from storage.workspace.layout import TrialFolder

OUT_OF_MEMORY = (
    "Out of memory. Lower training.piece_size or model.image_size, or run fewer trials at once with "
    "--trials-per-gpu."
)


@dataclass(frozen=True)
class Job:
    """One attempt at a trial. `resources` is what each of its workers asks for."""

    folder: TrialFolder
    limits: StopConditions
    workers: int
    resources: dict[str, float]
    cuda_graphs: bool


def explain(error: BaseException) -> str:
    """Say in one line what went wrong."""
    text = f"{type(error).__name__}: {error}"
    if any(sign in text.lower() for sign in ("out of memory", "memoryerror", "can't allocate memory")):
        return OUT_OF_MEMORY
    return redact(
        " ".join((str(error) if isinstance(error, BadInput | StorageError) else text).split())[:1000]
    )
