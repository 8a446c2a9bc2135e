"""What a run needs of whatever computes for it: Ray, or this process."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.scheduler import Scheduler
from orchestrator.execution.tasks import Task

AnyTask = TypeVar("AnyTask", bound=Task)


class Executor(Protocol):
    """Runs tasks and trials. It decides where, but never what or in which order."""

    capacity: Capacity
    # Where the work runs, to complete the sentence "12 trials to run ...".
    description: str

    def run_tasks(self, tasks: Sequence[AnyTask], deadline: float) -> Iterator[tuple[AnyTask, str | None]]:
        """Run tasks of one kind until the deadline. Yield each as it ends, with the cause if it failed."""

    def run_trials(self, scheduler: Scheduler) -> None:
        """Run the scheduler's jobs until it has none left."""
