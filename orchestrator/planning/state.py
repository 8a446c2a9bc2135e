"""How far a plan has come: the workspace's results, failures and search candidates, seen cell by cell."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.planning.cells import Cell, Trial, trials_of
from orchestrator.planning.damage import Damage, DamageFinder
from orchestrator.planning.plan import Plan
from orchestrator.planning.search_state import SearchState
from orchestrator.planning.searches import PlannedSearch, SearchedPoint
from search_spaces.hashing import fingerprint
from search_spaces.trials import dotted_settings
from storage.fs.paths import DamagedFile
from storage.workspace.records import (
    WORST_STATUS_FIRST,
    CellRecord,
    CellStatus,
    RunRecord,
    SearchProgress,
    SearchRecord,
    TrialResult,
)

CHECKING_THREADS = 4


class Status(NamedTuple):
    """A cell's status, with the reason if it is `failed` or `short`."""

    name: CellStatus
    reason: str | None = None


class StudyState:
    """Read from the workspace once. During a run, the scheduler keeps it current."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.workspace = plan.workspace
        self._read_trials()
        # By id, since two points can come to the same search.
        self.search_records = {search.id: self.workspace.search(search.id) for search in plan.searches}
        self._searches = {search: SearchState(search, self) for search in plan.searches}
        self._deciding: dict[SearchedPoint, SearchState] = {
            point: state for search, state in self._searches.items() for point in (search, *search.followers)
        }
        self._fold_entries: dict[int, list[Cell | SearchedPoint]] = defaultdict(list)  # by their point
        for entry in plan.entries:
            if entry.fold:
                self._fold_entries[id(entry.point)].append(entry)

    def _read_trials(self) -> None:
        """Read which trials have finished or failed."""
        found = self.workspace.read_results()
        self.results = {
            trial_id: result for trial_id, result in found.items() if isinstance(result, TrialResult)
        }
        causes = {
            trial_id: self.workspace.trial(trial_id).failure() for trial_id in found if not found[trial_id]
        }
        self.failures = {trial_id: cause for trial_id, cause in causes.items() if cause}
        # Apart from failures, since a search must not settle on another winner for lack of a damaged candidate.
        self.damage = {
            trial_id: Damage("outputs", error.finding)
            for trial_id, error in found.items()
            if isinstance(error, DamagedFile)
        }

    def find_damage(self, with_models: bool) -> dict[Trial, Damage]:
        """Check the files of the study's finished trials. The cells of a damaged one then count as failed."""
        trials = trials_of(self.cells_and_folds() + self.candidates())
        finished = [trial.id for trial in trials if trial.id in self.results]
        finder = DamageFinder(with_models)
        with ThreadPoolExecutor(CHECKING_THREADS) as pool:
            findings = pool.map(
                lambda name: finder.find(self.workspace.trial(name), self.results[name]), finished
            )
            self.damage |= {name: damage for name, damage in zip(finished, findings, strict=True) if damage}
        return {trial: self.damage[trial.id] for trial in trials if trial.id in self.damage}

    def write_search(self, search_id: str, record: SearchRecord) -> None:
        self.workspace.write_search(search_id, record)
        self.search_records[search_id] = record

    def searches(self, only: Sequence[str] = ()) -> list[SearchState]:
        """List the searches, of all experiments, or those that `only` some of them wait for."""
        deciding = [
            state for point, state in self._deciding.items() if not only or point.point.experiment in only
        ]
        return list(dict.fromkeys(deciding))

    def _searched_points(self, only: Sequence[str]) -> list[SearchedPoint]:
        return [point for point in self._deciding if not only or point.point.experiment in only]

    def cells_of_winners(self, search: SearchState, only: Sequence[str]) -> list[Cell]:
        """List the cells that take a search's values: its own point's, and its followers'."""
        return self._cells_of(
            [point for point in self._searched_points(only) if self._deciding[point] is search]
        )

    def cells_and_folds(self, only: Sequence[str] = ()) -> list[Cell]:
        """List all that asks for a trial, in the study's order, of all experiments or `only` of some."""
        return [cell for cell in self._cells_of(self.plan.entries) if not only or cell.experiment in only]

    def cells(self, only: Sequence[str] = ()) -> list[Cell]:
        """List the cells that are rows of the results."""
        return [cell for cell in self.cells_and_folds(only) if not cell.fold]

    def folds_of(self, cell: Cell) -> list[Cell]:
        """List a cell's folds, if the study has any."""
        entries = self._fold_entries.get(id(cell.point), [])
        return [fold for fold in self._cells_of(entries) if fold.seed == cell.seed]

    def _cells_of(self, entries: Sequence[Cell | SearchedPoint]) -> list[Cell]:
        cells: list[Cell] = []
        for entry in entries:
            cells += [entry] if isinstance(entry, Cell) else entry.cells_with(self._deciding[entry].winner())
        return cells

    def runnable(self, only: Sequence[str] = ()) -> list[Cell]:
        """List the cells and folds that are worth running: none of a cell of which any part is short."""
        parts = self.cells_and_folds(only)
        short = {(id(part.point), part.seed) for part in parts if part.short}
        return [part for part in parts if (id(part.point), part.seed) not in short]

    def candidates(self, only: Sequence[str] = ()) -> list[Cell]:
        return [candidate for search in self.searches(only) for candidate in search.candidates]

    def result(self, cell: Cell) -> TrialResult | None:
        """Return the result of a cell's trial. A pruned one serves only its own search."""
        result = self.results.get(cell.trial.id) if cell.trial else None
        return result if result and result.outcome != "pruned" else None

    def failure(self, cell: Cell) -> str | None:
        return self.failures.get(cell.trial.id) if cell.trial else None

    def lacks_remedy(self, cell: Cell) -> bool:
        """Say whether a cell's trial has a model to which its remedy has not been fitted."""
        result = self.result(cell)
        if not (cell.trial and result and result.has_model):
            return False
        return not self.workspace.trial(cell.trial.id).has_remedy(cell.settings.remedy)

    def status(self, cell: Cell) -> Status:
        """Return the worst status among a cell's own trial and its folds."""
        statuses = [self._own_status(part) for part in (cell, *self.folds_of(cell))]
        return min(statuses, key=lambda status: WORST_STATUS_FIRST.index(status.name))

    def _own_status(self, cell: Cell) -> Status:
        if cell.short:
            return Status("short", cell.short)
        if cell.trial and cell.trial.id in self.damage:
            return Status("failed", str(self.damage[cell.trial.id]))
        if cell.trial is None:
            cause = self._search_of(cell).failure()
        elif not self.result(cell):
            cause = self.failure(cell)
        elif self.lacks_remedy(cell):
            cause = self.workspace.trial(cell.trial.id).failure()
        else:
            return Status("done")
        return Status("failed", cause) if cause else Status("todo")

    def _search_of(self, cell: Cell) -> SearchState:
        return next(
            state
            for point, state in self._deciding.items()
            if point.point is cell.point and point.fold == cell.fold
        )

    def remaining_trials(self, only: Sequence[str] = (), with_leaders: bool = True) -> list[Trial]:
        """List the trials still to run. Those that a search has yet to name have stand-ins without an id.

        `with_leaders` adds the searches of other experiments that these wait for.
        """
        known = [cell for cell in self.runnable(only) if not self.result(cell)]
        stand_ins: list[Trial] = []
        for search in self.searches(only):
            if not (with_leaders or search.point.experiment in only):
                continue
            known += [candidate for candidate in search.candidates if not search.result(candidate)]
            stand_ins += search.planned.stand_ins(search.to_propose)
        for point in self._searched_points(only):
            if not self._deciding[point].winner():
                # A search's winner has already run at its own point's first seed.
                stand_ins += point.stand_ins(len(point.point.seeds) - isinstance(point, PlannedSearch))
        return trials_of(known) + stand_ins

    def possible_trials(self, only: Sequence[str] = ()) -> list[Trial]:
        """List the remaining trials, plus each unfinished search's extremes."""
        points = [*(search.planned for search in self.searches(only)), *self._searched_points(only)]
        extreme_cells = [
            cell for point in points if self._deciding[point].to_propose for cell in point.extremes
        ]
        return self.remaining_trials(only) + trials_of(extreme_cells)

    def to_record(self) -> RunRecord:
        """Describe the cells and searches, as `cells.json` and `plan --json` do."""
        cells = tuple(self._cell_record(cell) for cell in self.cells())
        searches = tuple(
            SearchProgress(
                experiment=search.point.experiment,
                trials=tuple(candidate.trial.id for candidate in search.candidates if candidate.trial),
                to_propose=search.to_propose,
                name=search.name,
                places=tuple(candidate.searched_at for candidate in search.candidates if candidate.trial),
                winner=winner.trial.id if (winner := search.winner()) and winner.trial else None,
            )
            for search in self.searches()
        )
        trials = {trial_id for cell in cells for trial_id in (cell.trial, *cell.folds) if trial_id}
        return RunRecord(
            trials=len(trials), cells=cells, searches=searches, collection=self.plan.collection.id
        )

    def _cell_record(self, cell: Cell) -> CellRecord:
        settings = dotted_settings(cell.settings)
        if not cell.trial and not cell.short:
            settings |= dict.fromkeys(self._search_of(cell).planned.settings.space)
        fold_trials = [self._trial_name(fold) for fold in self.folds_of(cell)]
        status = self.status(cell)
        return CellRecord(
            experiment=cell.experiment,
            seed=cell.seed,
            at=cell.at,
            settings=settings,
            classes=cell.subset.classes if cell.subset else None,
            train_images=cell.subset.train_images if cell.subset else None,
            trial=None if status.name == "short" else self._trial_name(cell),
            status=status.name,
            reason=status.reason,
            folds=() if status.name == "short" else tuple(name for name in fold_trials if name),
        )

    def _trial_name(self, cell: Cell) -> str | None:
        """Return the id of a cell's trial, or a name for the one that its search has yet to choose."""
        if cell.trial:
            return cell.trial.id
        return None if cell.short else self._name_of_unknown_trial(cell)

    def _name_of_unknown_trial(self, cell: Cell) -> str:
        search = self._search_of(cell)
        follower = "" if search.point is cell.point else f"-{fingerprint(cell.point_name)[:4]}"
        return f"search-{search.id[:8]}{follower}-{cell.seed}"
