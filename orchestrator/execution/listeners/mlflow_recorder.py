"""Keeping MLflow up to date from a thread of the driver, so that training never waits for it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from orchestrator.execution.events import Event, TrialFinished, TrialStarted, TrialStopped
from orchestrator.execution.jobs import explain_error
from orchestrator.terminal import progress_bar
from storage.fs.paths import DamagedFile
from storage.progress import ProgressCallback
from storage.tracking.mirror import Mirror
from storage.tracking.store import Tracking, status_of_refusal
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.mlflow")

COPY_SECONDS = 2.0
QUIET_SECONDS = 3.0
LONGEST_WAIT_AFTER_ERROR = 2.0


class MlflowRecorder:
    """Mirrors a study. Whatever fails to be copied is tried again, now or by the next `run` or `report`."""

    def __init__(self, tracking: Tracking, study_name: str, folder: StudyFolder) -> None:
        self._tracking = tracking
        self._study_name = study_name
        self._folder = folder
        self._workspace = folder.workspace
        self._mirror: Mirror | None = None
        self._trouble = ""
        self._running: set[str] = set()
        self._begun: set[str] = set()
        self._out_of_date: set[str] = set()

    def _own_trials(self) -> set[str]:
        """Name the workspace's trials, but for those that only other studies have run."""
        others: set[str] = set()
        with suppress(DamagedFile):
            others = self._folder.trials_of_others() - self._folder.trials()
        return set(self._workspace.trial_ids()) - others

    def __call__(self, event: Event) -> None:
        if isinstance(event, TrialStarted):
            self._running.add(event.trial.id)
            self._begun.add(event.trial.id)
        elif isinstance(event, TrialFinished | TrialStopped):
            self._running.discard(event.trial.id)
            self._out_of_date.add(event.trial.id)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Copy the trials' curves and results as they come."""
        stopped = threading.Event()
        self._out_of_date = self._own_trials()

        def keep_copying() -> None:
            while not stopped.is_set():
                self._attempt(lambda mirror: self._copy_trials(mirror, stopped))
                stopped.wait(COPY_SECONDS)

        thread = threading.Thread(target=keep_copying, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            stopped.set()
            thread.join(LONGEST_WAIT_AFTER_ERROR)
            raise
        stopped.set()
        thread.join()

    def catch_up(self, collection_id: str) -> str | None:
        """Copy all that is missing. Return a sentence on what is still unrecorded, if anything."""
        self._running.clear()
        self._out_of_date = self._own_trials()

        def copy_everything(mirror: Mirror) -> None:
            mirror.trials.read_last_run()
            with _progress_if_slow("Recording trials in MLflow") as progress:
                self._copy_trials(mirror, progress=progress)
            mirror.trials.mirror_searches()
            with _progress_if_slow("Recording cells in MLflow") as progress:
                mirror.cells.copy(collection_id, progress)
            mirror.copy_report(collection_id)

        was_connected = self._mirror is not None
        cause = self._attempt(copy_everything)
        if cause and was_connected:  # the server may have been restarted since
            cause = self._attempt(copy_everything)
        if cause is None:
            return None
        if self._tracking.folder:
            return (
                f"MLflow's database cannot be written ({cause[:200]}). The workspace has every result. If "
                f"{self._tracking.folder / 'mlflow.db'} is damaged, delete it, and `longtail report` rebuilds it."
            )
        trials = f"up to {len(self._out_of_date):,} trials, " if self._out_of_date else ""
        return (
            f"MLflow at {self._tracking} {self._trouble} ({cause[:200]}). Unrecorded there: {trials}the cells and "
            "the report. The workspace has them all, and the next `longtail run` or `longtail report` fills them in."
        )

    def _copy_trials(
        self, mirror: Mirror, stopped: threading.Event | None = None, progress: ProgressCallback | None = None
    ) -> None:
        trial_ids = sorted(self._out_of_date | self._running)
        for done, trial_id in enumerate(trial_ids, start=1):
            if stopped and stopped.is_set():
                return
            if stopped and trial_id in self._begun and not mirror.trials.is_known(trial_id):
                continue  # a search has only just proposed it
            # First, so that an event during the copy marks it again.
            self._out_of_date.discard(trial_id)
            try:
                mirror.trials.copy(self._workspace.trial(trial_id), is_running=trial_id in self._running)
            except DamagedFile as damage:
                log.debug("Not copied to MLflow: %s", damage.finding)
            except Exception:
                self._out_of_date.add(trial_id)
                raise
            if progress:
                progress(done, len(trial_ids))

    def _attempt(self, copy: Callable[[Mirror], None]) -> str | None:
        """Run a copy, connecting first if need be. Return the cause if it failed."""
        try:
            self._mirror = self._mirror or Mirror(self._tracking, self._study_name, self._folder)
            copy(self._mirror)
        except Exception as error:
            self._mirror = None
            self._trouble = "refused a request" if status_of_refusal(error) else "did not answer"
            log.debug("MLflow %s: %s", self._trouble, error)
            return explain_error(error)
        return None


@contextmanager
def _progress_if_slow(title: str) -> Iterator[ProgressCallback]:
    began = time.monotonic()
    with progress_bar(title) as progress:
        yield lambda done, total: progress(done, total) if time.monotonic() - began > QUIET_SECONDS else None
