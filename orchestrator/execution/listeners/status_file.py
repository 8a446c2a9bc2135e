"""Keeping `cells.json` current as searches move on, for `longtail status`."""

from dataclasses import dataclass

from orchestrator.execution.events import Event, WorkChanged
from storage.workspace.layout import Workspace


@dataclass(frozen=True)
class StatusFileWriter:
    """Writes the cells whenever they change. `status` reads the rest from the trials' own folders."""

    workspace: Workspace

    def __call__(self, event: Event) -> None:
        if isinstance(event, WorkChanged):
            self.workspace.write_latest_run(event.record)
