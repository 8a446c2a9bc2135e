"""What a run needs of whatever computes for it: Ray, or this process."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.tasks import Piece, Result, Work
from orchestrator.execution.watchdog import TimeLimits


class Executor(Protocol):
    """Runs work and trials. It decides where, but never what or in which order."""

    capacity: Capacity
    # Where the work runs, to complete the sentence "12 trials to run ...".
    description: str

    def run_work(
        self, work: Work[Piece, Result], pieces: Sequence[Piece], limits: TimeLimits
    ) -> Iterator[Result | JobFailure]:
        """Yield each piece's result or its failure, in order, until the deadline."""

    def run_trials(self, scheduler: Scheduler) -> None:
        """Run the scheduler's jobs until it has none left."""
