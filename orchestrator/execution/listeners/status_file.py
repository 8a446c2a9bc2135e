"""Keeping `cells.json` and the list of running trials current, for `longtail status`."""

from dataclasses import dataclass, field

from orchestrator.execution.events import Event, TrialFinished, TrialStarted, TrialStopped, WorkChanged
from storage.workspace.layout import Workspace


@dataclass(frozen=True)
class StatusFileWriter:
    """Writes the cells whenever they change. `status` reads the rest from the trials' own folders."""

    workspace: Workspace
    running: set[str] = field(default_factory=set)

    def __call__(self, event: Event) -> None:
        if isinstance(event, WorkChanged):
            self.workspace.write_latest_run(event.record)
        elif isinstance(event, TrialStarted):
            self.running.add(event.trial.id)
        elif isinstance(event, TrialFinished | TrialStopped):
            self.running.discard(event.trial.id)
        else:
            return
        self.workspace.write_running_trials(self.running)
