"""What a run tells its listeners. They show or copy what happens, and decide nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.planning.cells import Key, Trial
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.search_state import SearchState
from storage.workspace.records import TrialResult


@dataclass(frozen=True)
class WorkChanged:
    """Gives the trial that each row still needs: all rows at first, and later those of the `searches` that changed."""

    pending: Mapping[Key, Trial | None]
    searches: Sequence[SearchState]
    trials_at_once: int


@dataclass(frozen=True)
class TrialSubmitted:
    """A trial has gone to the executor, and waits for a machine."""

    trial: Trial


@dataclass(frozen=True)
class TrialStarted:
    """A trial has a machine. It starts after the epochs that it can `reuse`."""

    trial: Trial
    reuse: Reuse = field(default_factory=Reuse)


@dataclass(frozen=True)
class TrialFinished:
    """A trial has written its result."""

    trial: Trial
    result: TrialResult


@dataclass(frozen=True)
class TrialStopped:
    """An attempt ended without a result: out of time, stopped by the user, to be tried again, or failed."""

    trial: Trial
    how: Literal["unstarted", "paused", "stopped", "lost", "failed"]
    cause: str = ""


@dataclass(frozen=True)
class TrialsEnded:
    """The executor has run all that it could. Other work may follow, and then more trials."""


Event = WorkChanged | TrialSubmitted | TrialStarted | TrialFinished | TrialStopped | TrialsEnded
Listener = Callable[[Event], None]
