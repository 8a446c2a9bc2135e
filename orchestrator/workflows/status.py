"""The progress of a study's last run, from the workspace alone."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.planning.damage import Damage
from orchestrator.planning.status import TrialStates
from storage.fs.lock import lock_holder
from storage.fs.paths import DamagedFile
from storage.workspace.layout import Workspace
from storage.workspace.records import CellRecord, HistoryRow, RunningTrial, RunRecord, SearchProgress
from storage.workspace.study_folder import StudyFolder
from storage.workspace.trial_folder import TrialFolder
from trainables.early_stopping import select_step


@dataclass(frozen=True, kw_only=True)
class CellProgress(CellRecord):
    """A cell of the last run as it stands now."""

    epochs: int | None = None
    val_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class SearchStatus(SearchProgress):
    """A search of the last run, with the number of its candidates that have a result, and the best one so far."""

    done: int
    best: str | None = None  # its values
    best_trial: str | None = None
    best_val_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrialProgress:
    """A trial that is running. `seconds_left` is by its own pace, if it runs all its epochs."""

    trial: str
    name: str
    epochs: int
    most_epochs: int | None
    val_accuracy: float | None  # of its last epoch
    best_val_accuracy: float | None  # of the one that it would keep
    seconds_left: float | None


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
    running_trials: tuple[TrialProgress, ...]  # the best first
    collection: str


def read_status(folder: StudyFolder) -> WorkspaceStatus:
    """Bring the cells of a study's last run up to date from their trials' folders."""
    workspace = folder.workspace
    last_run = folder.require_last_run() or RunRecord()
    trials = TrialStates(workspace)
    begun = set(workspace.trial_ids())
    cells = [_read_progress(cell, workspace, trials, begun) for cell in last_run.cells]
    holder = lock_holder(workspace.path)
    on_machines = folder.running_trials() if holder else ()
    running = {each.trial for each in on_machines}
    cells = [
        replace(cell, status="running", reason=None) if _is_running(cell, last_run, running) else cell
        for cell in cells
    ]
    counts = Counter(cell.status for cell in cells)
    searches = [_search_status(search, workspace, trials) for search in last_run.searches]
    progress = [_trial_progress(each, workspace.trial(each.trial)) for each in on_machines]
    return WorkspaceStatus(
        running=holder,
        done=counts["done"],
        todo=counts["todo"] + counts["running"],
        failed=counts["failed"],
        short=counts["short"],
        trials=last_run.trials,
        cells=tuple(cells),
        searches=tuple(searches),
        running_trials=tuple(sorted(progress, key=lambda each: -(each.best_val_accuracy or 0))),
        collection=last_run.collection,
    )


def _best_row(history: list[HistoryRow]) -> HistoryRow:
    return history[select_step(history) or 0] if history else HistoryRow()


def _search_status(search: SearchProgress, workspace: Workspace, trials: TrialStates) -> SearchStatus:
    """A candidate that has not ended counts with its best epoch so far."""
    status = SearchStatus(**vars(search), done=sum(name in trials.results for name in search.trials))
    so_far = {
        name: trials.results.get(name) or _best_row(workspace.trial(name).history()) for name in search.trials
    }
    scored = [name for name in so_far if so_far[name].val_accuracy is not None]
    best = search.winner or max(scored, key=lambda name: so_far[name].merit, default=None)
    if best not in so_far:
        return status
    place = dict(zip(search.trials, search.places, strict=False)).get(best)
    return replace(status, best=place, best_trial=best, best_val_accuracy=so_far[best].val_accuracy)


def _trial_progress(running: RunningTrial, folder: TrialFolder) -> TrialProgress:
    history = folder.history()
    seconds_left = None
    if running.most_epochs and (epochs_since := len(history) - running.first_epochs) > 0:
        with suppress(OSError), folder.path.trying("reach"):
            last_ended = folder.path.fs.modified((folder.path / "history.csv").path).timestamp()
            pace = max(0, last_ended - running.started) / epochs_since
            seconds_left = max(
                0, pace * (running.most_epochs - len(history)) - min(pace, time.time() - last_ended)
            )
    return TrialProgress(
        trial=running.trial,
        name=running.name,
        epochs=len(history),
        most_epochs=running.most_epochs,
        val_accuracy=history[-1].val_accuracy if history else None,
        best_val_accuracy=_best_row(history).val_accuracy,
        seconds_left=seconds_left,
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
        history = folder.history() if name in begun else []
        so_far = replace(progress, epochs=len(history), val_accuracy=_best_row(history).val_accuracy)
        return so_far if name in begun else progress
    try:
        val_accuracy = folder.val_accuracy(result, remedy) if status.name == "done" else None
    except DamagedFile as error:
        return replace(progress, status="failed", reason=str(Damage("remedies", error.finding)))
    return replace(progress, epochs=result.epochs, val_accuracy=val_accuracy)
