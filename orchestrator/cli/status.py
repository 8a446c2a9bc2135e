"""`longtail status`: progress, from the workspace alone."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from orchestrator.terminal import format_duration, show, show_table
from orchestrator.workflows.status import (
    CellProgress,
    SearchStatus,
    TrialProgress,
    WorkspaceStatus,
    read_status,
)
from orchestrator.workflows.stop import stop_trials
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
    # A cell that waits for a search has no trial yet, and the search's own line stands for it.
    cells = [cell for cell in status.cells if not (cell.trial or "").startswith("search-") or cell.reason]
    rows = [
        [cell.experiment, cell.at, cell.seed, cell.trial, cell.status, cell.epochs, cell.val_accuracy]
        for cell in sorted(cells, key=lambda cell: _rank(cell, status))
    ]
    if rows:
        show_table(["experiment", "grid", "seed", "trial", "status", "epochs", "validation"], rows)
    show_reasons(status.cells)
    _show_searches(status.searches)
    _show_running(status.running_trials)
    if status.cells:
        running = sum(cell.status == "running" for cell in status.cells)
        busy = f"{running} running, " if running else ""
        counts = f"{status.done} done, {busy}{status.todo - running} to do, {status.failed} failed, "
        counts += f"{status.short} short"
        show(f"\nCells of the latest run: {counts}.")
    show(f"A run is going on: {status.running}." if status.running else "No run is going on.")


def _rank(cell: CellProgress, status: WorkspaceStatus) -> tuple[int, float]:
    """Keep the experiments' order, and put each one's best cells first."""
    first = next(number for number, other in enumerate(status.cells) if other.experiment == cell.experiment)
    return first, -(cell.val_accuracy or 0)


def _show_searches(searches: Sequence[SearchStatus]) -> None:
    rows = [
        [
            search.name or search.experiment,
            f"{search.done} of {len(search.trials) + search.to_propose}",
            search.best,
            search.best_trial,
            search.best_val_accuracy,
        ]
        for search in searches
    ]
    if rows:
        show()
        show_table(["search", "candidates done", "best so far", "trial", "validation"], rows)


def _show_running(trials: Sequence[TrialProgress]) -> None:
    rows = [
        [
            trial.name,
            trial.trial,
            f"{trial.epochs} of {trial.most_epochs}" if trial.most_epochs else trial.epochs,
            trial.val_accuracy,
            trial.best_val_accuracy,
            None if trial.seconds_left is None else format_duration(trial.seconds_left),
        ]
        for trial in trials
    ]
    if rows:
        show()
        show_table(["running", "trial", "epoch", "validation", "best", "time left, at most"], rows)


def show_stopped(study: Study, names: Sequence[str]) -> None:
    """Stop some trials, and say which."""
    stopped = stop_trials(study, names)
    for trial, name in stopped.items():
        show(f"Stopping {name} (trial {trial}).")
    show("The run goes on, and a later run resumes them." if stopped else "Those have finished already.")


def show_reasons(cells: Iterable[CellRecord]) -> None:
    """Say why cells are short or have failed, once for all seeds."""
    lines = [f"{cell.name} is {cell.status}: {cell.reason}" for cell in cells if cell.reason]
    for line in dict.fromkeys(lines):
        show(line)
