"""The latest run's progress, from the workspace alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.planning.damage import Damage
from storage.fs.lock import lock_holder
from storage.fs.paths import DamagedFile
from storage.workspace.layout import Workspace
from storage.workspace.records import WORST_STATUS_FIRST, CellRecord, RunRecord, SearchProgress, TrialResult
from storage.workspace.trial_folder import TrialFolder


@dataclass(frozen=True, kw_only=True)
class CellProgress(CellRecord):
    """A cell of the latest run as it stands now."""

    epochs: int | None = None
    val_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class SearchStatus(SearchProgress):
    """A search of the latest run, with the number of its candidates that have a result."""

    done: int


@dataclass(frozen=True, kw_only=True)
class WorkspaceStatus:
    """What `longtail status` shows. `running` describes the process that holds the workspace.

    `todo` counts the cells that are running too.
    """

    running: str | None
    done: int
    todo: int
    failed: int
    short: int
    trials: int
    cells: tuple[CellProgress, ...]
    searches: tuple[SearchStatus, ...]
    collection: str


def read_status(workspace: Workspace) -> WorkspaceStatus:
    """Bring the cells of the latest run up to date from their trials' folders."""
    latest_run = workspace.latest_run() or RunRecord()
    if not latest_run.cells and workspace.trial_ids():
        raise DamagedFile.missing(workspace.path / "cells.json")
    results = workspace.results()
    begun = set(workspace.trial_ids())
    cells = []
    for cell in latest_run.cells:
        if cell.trial and begun.intersection([cell.trial, *cell.folds]):
            cells.append(_read_progress_with_folds(cell, cell.trial, workspace, results))
        elif cell.status == "short":
            cells.append(CellProgress(**vars(cell)))
        else:
            cells.append(CellProgress(**vars(replace(cell, status="todo", reason=None))))
    holder = lock_holder(workspace.path)
    running = set(workspace.running_trials() if holder else ())
    cells = [
        replace(cell, status="running", reason=None) if _is_running(cell, latest_run, running) else cell
        for cell in cells
    ]
    counts = Counter(cell.status for cell in cells)
    searches = [
        SearchStatus(**vars(search), done=sum(trial_id in results for trial_id in search.trials))
        for search in latest_run.searches
    ]
    return WorkspaceStatus(
        running=holder,
        done=counts["done"],
        todo=counts["todo"] + counts["running"],
        failed=counts["failed"],
        short=counts["short"],
        trials=latest_run.trials,
        cells=tuple(cells),
        searches=tuple(searches),
        collection=latest_run.collection,
    )


def _is_running(cell: CellRecord, latest_run: RunRecord, running: set[str]) -> bool:
    """A cell that waits for its own search runs while any candidate does."""
    own = [search for search in latest_run.searches if search.name == cell.name and not search.winner]
    trials = [cell.trial, *cell.folds, *(trial_id for search in own for trial_id in search.trials)]
    return cell.status != "done" and not running.isdisjoint(trials)


def _read_progress_with_folds(
    cell: CellRecord, trial_id: str, workspace: Workspace, results: Mapping[str, TrialResult]
) -> CellProgress:
    """Show a cell as its own trial stands, unless one of its folds is further from done."""
    parts = [
        _read_progress(cell, workspace.trial(name), results.get(name)) for name in (trial_id, *cell.folds)
    ]
    return min(parts, key=lambda part: WORST_STATUS_FIRST.index(part.status))


def _read_progress(cell: CellRecord, folder: TrialFolder, result: TrialResult | None) -> CellProgress:
    try:
        return _read_sound_progress(cell, folder, result or folder.result())
    except DamagedFile as error:
        damage = Damage("outputs", error.finding)
        return CellProgress(**vars(replace(cell, status="failed", reason=str(damage))))


def _read_sound_progress(cell: CellRecord, folder: TrialFolder, result: TrialResult | None) -> CellProgress:
    remedy = cell.settings["remedy"]
    if result and result.outcome != "pruned" and (not result.has_model or folder.has_remedy(remedy)):
        done = replace(cell, status="done", reason=None)
        return CellProgress(
            **vars(done), epochs=result.epochs, val_accuracy=folder.val_accuracy(result, remedy)
        )
    cause = folder.failure()
    unfinished = replace(cell, status="failed" if cause else "todo", reason=cause)
    return CellProgress(**vars(unfinished), epochs=result.epochs if result else len(folder.history()))
