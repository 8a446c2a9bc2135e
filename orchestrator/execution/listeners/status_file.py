"""Keeping `cells.json` and the list of running trials current, for `longtail status`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from orchestrator.execution.events import Event, TrialFinished, TrialStarted, TrialStopped, WorkChanged
from orchestrator.execution.listeners.pacing import ticks
from orchestrator.planning.cells import Key
from orchestrator.planning.state import StudyState
from storage.workspace.records import RunningTrial, RunRecord

WRITE_SECONDS = 1.0


class StatusFileWriter:
    """Updates the records of the cells that a search changes. `status` reads the rest from the trials' folders."""

    def __init__(self, state: StudyState) -> None:
        self._state = state
        self._folder = state.plan.folder
        self._cells = {cell.key: state.cell_record(cell) for cell in state.cells()}
        self._searches = {search: search.to_record() for search in state.searches()}
        self._running: dict[str, RunningTrial] = {}
        self._has_changed = False

    def __call__(self, event: Event) -> None:
        match event:
            case WorkChanged():
                for search in event.searches:
                    self._searches[search] = search.to_record()
                    for key in {
                        Key(row.point.number, row.seed) for row in self._state.cells_decided_by(search)
                    }:
                        self._cells[key] = self._state.cell_record(self._state.rows[key])
                    self._has_changed = True
            case TrialStarted(trial, reuse):
                self._running[trial.id] = RunningTrial(
                    trial=trial.id,
                    name=trial.name,
                    started=time.time(),
                    first_epochs=reuse.epochs,
                    most_epochs=trial.spec.training.all_epochs if trial.method.trains_on_images else None,
                )
                self._folder.write_running_trials(self._running.values())
            case TrialFinished(trial) | TrialStopped(trial):
                self._running.pop(trial.id, None)
                self._folder.write_running_trials(self._running.values())

    def write_changes(self) -> None:
        if self._has_changed:
            self._has_changed = False
            try:
                cells, searches = list(self._cells.values()), list(self._searches.values())
                self._folder.write_last_run(RunRecord.of(cells, searches, self._state.plan.collection.id))
            except OSError:
                self._has_changed = True
                raise

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write the changes from a thread, at intervals, since the file grows with the whole study."""
        closed = threading.Event()

        def keep_writing() -> None:
            for _ in chain(ticks(closed, WRITE_SECONDS), ["once more, at the end"]):
                with suppress(OSError):  # if the store is away, the trials will say so
                    self.write_changes()

        thread = threading.Thread(target=keep_writing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join()
