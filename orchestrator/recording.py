"""Keeping MLflow up to date from a thread of the driver, so that training never waits for it."""

import threading
from collections.abc import Callable

from orchestrator.jobs import explain
from storage.tracking.mirror import Mirror
from storage.tracking.store import Tracking
from storage.workspace.layout import Workspace

LOOK_SECONDS = 2.0


class Recorder:
    """Mirrors a workspace. Whatever fails to be copied is tried again, now or by the next `run` or `report`."""

    def __init__(self, tracking: Tracking, study_name: str, workspace: Workspace) -> None:
        self.tracking, self._name, self._workspace = tracking, study_name, workspace
        self._mirror: Mirror | None = None
        self._behind: set[str] = set(workspace.trial_ids())
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def follow(self, running: Callable[[], set[str]], touched: set[str]) -> None:
        """Mirror live. The caller adds to `touched` each trial that starts or ends."""

        def loop() -> None:
            while True:
                while touched:
                    self._behind.add(touched.pop())
                self._behind |= running()
                self._try(lambda mirror: self._trials(mirror, running, self._stop))
                if self._stop.wait(LOOK_SECONDS):
                    return

        self._thread = threading.Thread(target=loop, daemon=True)
        self._thread.start()

    def stop(self, patience: float | None = None) -> bool:
        """Stop following, and say whether the thread has ended."""
        self._stop.set()
        if self._thread:
            self._thread.join(patience)
        return not (self._thread and self._thread.is_alive())

    def finish(self) -> str | None:
        """Copy all that is missing. Return a sentence on what is still unrecorded, if anything."""
        self.stop()
        self._behind = set(self._workspace.trial_ids())
        collection = (self._workspace.cells.read_json() or {}).get("collection", "")

        def everything(mirror: Mirror) -> None:
            self._trials(mirror, set, threading.Event())
            mirror.cells(collection)
            mirror.report(collection)

        was_connected = self._mirror is not None
        cause = self._try(everything)
        if cause and was_connected:  # the server may have been restarted since
            cause = self._try(everything)
        trials = f"up to {len(self._behind):,} trials, " if self._behind else ""
        return cause and (
            f"MLflow at {self.tracking} did not answer ({cause[:200]}). Unrecorded there: {trials}the cells and the "
            "report. The workspace has them all, and the next `longtail run` or `longtail report` fills them in."
        )

    def _trials(self, mirror: Mirror, running: Callable[[], set[str]], stop: threading.Event) -> None:
        for id in sorted(self._behind):
            if stop.is_set():
                return
            mirror.trial(self._workspace.trial(id), id in running())
            self._behind.discard(id)

    def _try(self, copy: Callable[[Mirror], None]) -> str | None:
        try:
            self._mirror = self._mirror or Mirror(self.tracking, self._name, self._workspace)
            copy(self._mirror)
        except Exception as error:
            self._mirror = None
            return explain(error)
        return None
