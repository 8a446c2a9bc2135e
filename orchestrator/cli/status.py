"""`longtail status`: progress, from the workspace alone."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from orchestrator.terminal import show, show_table
from orchestrator.workflows.status import read_status
from search_spaces.config.study import Study
from storage.workspace.records import CellRecord
from storage.workspace.study_folder import StudyFolder


def show_status(study: Study, as_json: bool) -> None:
    """Print the progress."""
    status = read_status(StudyFolder.of(study))
    if as_json:
        show(json.dumps(asdict(status)))
        return
    if not status.cells and not status.running:
        show(f"Nothing has run in {study.workspace} yet for {study.name}.")
        return
    rows = [
        [cell.experiment, cell.at, cell.seed, cell.trial, cell.status, cell.epochs, cell.val_accuracy]
        for cell in status.cells
    ]
    show_table(["experiment", "grid", "seed", "trial", "status", "epochs", "validation"], rows)
    show_reasons(status.cells)
    for search in status.searches:
        candidates = len(search.trials) + search.to_propose
        show(f"Search in {search.experiment}: {search.done} of {candidates} candidates done.")
    if status.cells:
        running = sum(cell.status == "running" for cell in status.cells)
        busy = f"{running} running, " if running else ""
        counts = f"{status.done} done, {busy}{status.todo - running} to do, {status.failed} failed, "
        counts += f"{status.short} short"
        show(f"\nCells of the latest run: {counts}.")
    show(f"A run is going on: {status.running}." if status.running else "No run is going on.")


def show_reasons(cells: Iterable[CellRecord]) -> None:
    """Say why cells are short or have failed, once for all seeds."""
    lines = [f"{cell.name} is {cell.status}: {cell.reason}" for cell in cells if cell.reason]
    for line in dict.fromkeys(lines):
        show(line)
