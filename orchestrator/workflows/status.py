"""The progress of a study's last run, from the workspace alone."""

from collections import Counter
from dataclasses import dataclass, replace

from orchestrator.planning.damage import Damage
from orchestrator.planning.status import TrialStates
from storage.fs.lock import lock_holder
from storage.fs.paths import DamagedFile
from storage.workspace.layout import Workspace
from storage.workspace.records import CellRecord, RunRecord, SearchProgress
from storage.workspace.study_folder import StudyFolder


@dataclass(frozen=True, kw_only=True)
class CellProgress(CellRecord):
    """A cell of the last run as it stands now."""

    epochs: int | None = None
    val_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class SearchStatus(SearchProgress):
    """A search of the last run, with the number of its candidates that have a result."""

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


def read_status(folder: StudyFolder) -> WorkspaceStatus:
    """Bring the cells of a study's last run up to date from their trials' folders."""
    workspace = folder.workspace
    last_run = folder.require_last_run() or RunRecord()
    trials = TrialStates(workspace)
    results = trials.results
    begun = set(workspace.trial_ids())
    cells = [_read_progress(cell, workspace, trials, begun) for cell in last_run.cells]
    holder = lock_holder(workspace.path)
    running = set(folder.running_trials() if holder else ())
    cells = [
        replace(cell, status="running", reason=None) if _is_running(cell, last_run, running) else cell
        for cell in cells
    ]
    counts = Counter(cell.status for cell in cells)
    searches = [
        SearchStatus(**vars(search), done=sum(trial_id in results for trial_id in search.trials))
        for search in last_run.searches
    ]
    return WorkspaceStatus(
        running=holder,
        done=counts["done"],
        todo=counts["todo"] + counts["running"],
        failed=counts["failed"],
        short=counts["short"],
        trials=last_run.trials,
        cells=tuple(cells),
        searches=tuple(searches),
        collection=last_run.collection,
    )


def _is_running(cell: CellRecord, last_run: RunRecord, running: set[str]) -> bool:
    """A cell that waits for its own search runs while any candidate does."""
    own = [search for search in last_run.searches if search.name == cell.name and not search.winner]
    trials = [cell.trial, *cell.folds, *(trial_id for search in own for trial_id in search.trials)]
    return cell.status != "done" and not running.isdisjoint(trials)


def _read_progress(
    cell: CellRecord, workspace: Workspace, trials: TrialStates, begun: set[str]
) -> CellProgress:
    """Show a cell as its own trial stands, unless one of its folds is further from done."""
    if not cell.trial:
        return CellProgress(**vars(cell))
    remedy = cell.settings["remedy"]
    statuses = {name: trials.status(name, remedy) for name in (cell.trial, *cell.folds)}
    name, status = min(statuses.items(), key=lambda pair: pair[1].rank)
    progress = CellProgress(**vars(replace(cell, status=status.name, reason=status.reason)))
    folder = workspace.trial(name)
    result = trials.results.get(name)
    if result is None:
        return replace(progress, epochs=len(folder.history())) if name in begun else progress
    try:
        val_accuracy = folder.val_accuracy(result, remedy) if status.name == "done" else None
    except DamagedFile as error:
        return replace(progress, status="failed", reason=str(Damage("remedies", error.finding)))
    return replace(progress, epochs=result.epochs, val_accuracy=val_accuracy)
