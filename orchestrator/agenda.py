"""Which trial goes next, and what follows when one ends. It knows nothing of Ray."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.capacity import Capacity, check_workers
from orchestrator.cells import Cell, one_per_trial
from orchestrator.costs import work
from orchestrator.jobs import Job
from orchestrator.planning import Plan
from orchestrator.progress import Board
from orchestrator.searches import PointSearch
from search_spaces.trials import StopConditions
from storage.fs.paths import StorageError

ATTEMPTS = 4  # in a row without finishing an epoch; spot nodes may be lost any number of times otherwise


@dataclass(frozen=True)
class _Wanted:
    cell: Cell
    search: PointSearch | None = None

    @property
    def id(self) -> str:
        return self.cell.spec.id if self.cell.spec else ""

    @property
    def workers(self) -> int:
        return self.cell.workers


class Agenda:
    """Hands out the trials that have no result, longest first, as slots come free."""

    def __init__(
        self, plan: Plan, capacity: Capacity, board: Board, deadline: float, lock_lost: threading.Event
    ) -> None:
        self._lock_lost = lock_lost
        self.plan, self.capacity, self.board, self.deadline = plan, capacity, board, deadline
        self.running: dict[str, _Wanted] = {}
        self._attempts: Counter[tuple[str, int]] = Counter()
        plan.failures.clear()  # each run gives them a new chance
        cells = one_per_trial(cell for cell in plan.cells if not plan.result(cell))
        self._queue = {wanted.id: wanted for wanted in map(_Wanted, sorted(cells, key=work, reverse=True))}

    @property
    def out_of_time(self) -> bool:
        return time.time() > self.deadline

    def _ready(self) -> Iterator[_Wanted]:
        """Yield what could start. A search is asked for a candidate only when one is really wanted."""
        plan = self.plan
        for index, search in plan.searches.items():  # first, since their candidates must follow one another
            mine = [
                _Wanted(one, search)
                for one in search.candidates
                if one.spec and not search.result(one, plan.results)
            ]
            mine = [wanted for wanted in mine if wanted.id not in plan.failures]
            yield from (wanted for wanted in mine if wanted.id not in self._queue)
            if len(mine) < max(2, search.search.trials // 3) and search.to_propose:
                candidate = search.propose(plan.results)
                self.board.replan()
                if candidate and candidate.spec and search.result(candidate, plan.results):
                    yield from self._ready()
                elif candidate and candidate.spec and candidate.spec.id not in self._queue:
                    yield _Wanted(candidate, search)
            yield from (_Wanted(cell) for cell in plan.cells_of(index) if cell.spec and not plan.result(cell))
        yield from self._queue.values()

    def _next(self, several_workers: bool) -> _Wanted | None:
        free = (
            one for one in self._ready() if one.id not in self.running and one.id not in self.plan.failures
        )
        return (
            None
            if self.out_of_time
            else next((one for one in free if (one.workers > 1) == several_workers), None)
        )

    def has_work(self, several_workers: bool) -> bool:
        """Say whether any trial of this kind could start."""
        return self._next(several_workers) is not None

    def start_next(self, several_workers: bool) -> Job | None:
        """Prepare the next trial that fits, or return nothing."""
        if self._lock_lost.is_set():
            raise StorageError(
                "This run lost touch with its workspace for too long, and another run has taken it."
            )
        taken = sum(self.capacity.taken_by(one.workers) for one in self.running.values())
        if taken >= self.capacity.slots or not (wanted := self._next(several_workers)):
            return None
        check_workers(wanted.workers, self.capacity)  # else it would wait for ever
        if taken + self.capacity.taken_by(wanted.workers) > self.capacity.slots:
            return None
        cell, folder = wanted.cell, self.plan.workspace.trial(wanted.id)
        limits = self._limits(wanted)
        self.plan.results.pop(wanted.id, None)
        folder.reopen()
        self.plan.write_inputs(cell)
        self.running[wanted.id] = wanted
        self.board.submitted(cell)
        return Job(
            folder, limits, wanted.workers, self.capacity.resources(wanted.workers), self.capacity.cuda_graphs
        )

    def _limits(self, wanted: _Wanted) -> StopConditions:
        search, results = wanted.search, self.plan.results
        # What one search pruned, another runs to the end: else the two would undo each other for ever.
        if not search or not search.search.prune or wanted.id in results:
            return StopConditions(deadline=self.deadline)
        finished = [
            one.spec.id
            for one in search.candidates
            if one.spec and self.plan.result(one) and one.spec.method != "svm"
        ]
        curves = [
            self.plan.workspace.trial(id).history() for id in finished if results[id]["outcome"] == "complete"
        ]
        completed_curves = tuple(tuple(epoch["val_accuracy"] for epoch in curve) for curve in curves)
        return StopConditions(deadline=self.deadline, search=search.id, completed_curves=completed_curves)

    def ended(self, id: str, cause: str | None, retryable: bool) -> None:
        """Judge an attempt by the workspace, whatever Ray says of it."""
        folder, wanted = self.plan.workspace.trial(id), self.running.pop(id)
        if result := folder.result():
            self.plan.results[id] = result
            self._queue.pop(id, None)
            self.board.ended(id, None)
            return
        self._attempts[stuck_at := (id, len(folder.history()))] += 1
        if cause is None and self.out_of_time:
            self.board.ended(id, "paused at a checkpoint")
        elif retryable and self._attempts[stuck_at] < ATTEMPTS:
            self.board.ended(id, f"was lost, and will resume. {cause}")
        else:
            self.plan.failures[id] = cause = cause or "It ended without a result."
            self._queue.pop(wanted.id, None)
            with suppress(StorageError):
                if folder.failure() != cause:
                    folder.fail(cause)
            self.board.ended(id, f"failed: {cause}")
