"""How far a plan has come: the workspace's results, failures and search candidates, seen cell by cell."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from orchestrator.planning.cells import Cell, Trial, trials_of
from orchestrator.planning.damage import Damage, DamageFinder
from orchestrator.planning.plan import Plan
from orchestrator.planning.searches import PlannedSearch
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
        self._fold_entries: dict[int, list[Cell | PlannedSearch]] = defaultdict(list)  # by their point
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

    def searches(self, only: Sequence[str] = ()) -> list["SearchState"]:
        """List the searches, of all experiments or `only` of some."""
        return [search for search in self._searches.values() if not only or search.point.experiment in only]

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

    def _cells_of(self, entries: Sequence[Cell | PlannedSearch]) -> list[Cell]:
        cells: list[Cell] = []
        for entry in entries:
            cells += [entry] if isinstance(entry, Cell) else self._searches[entry].cells()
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

    def _search_of(self, cell: Cell) -> "SearchState":
        return next(
            search
            for search in self.searches()
            if search.point is cell.point and search.planned.fold == cell.fold
        )

    def remaining_trials(self, only: Sequence[str] = ()) -> list[Trial]:
        """List the trials still to run. Those that a search has yet to name have stand-ins without an id."""
        known = [cell for cell in self.runnable(only) if not self.result(cell)]
        stand_ins: list[Trial] = []
        for search in self.searches(only):
            known += [candidate for candidate in search.candidates if not search.result(candidate)]
            stand_ins += search.stand_ins()
        return trials_of(known) + stand_ins

    def possible_trials(self, only: Sequence[str] = ()) -> list[Trial]:
        """List trials that between them ask for all that the remaining ones can."""
        unfinished_searches = [search for search in self.searches(only) if search.to_propose]
        extreme_cells = [cell for search in unfinished_searches for cell in search.planned.extremes]
        return self.remaining_trials(only) + trials_of(extreme_cells)

    def to_record(self) -> RunRecord:
        """Describe the cells and searches, as `cells.json` and `plan --json` do."""
        cells = tuple(self._cell_record(cell) for cell in self.cells())
        searches = tuple(
            SearchProgress(
                experiment=search.point.experiment,
                trials=tuple(candidate.trial.id for candidate in search.candidates if candidate.trial),
                to_propose=search.to_propose,
            )
            for search in self.searches()
        )
        trials = {trial_id for cell in cells for trial_id in (cell.trial, *cell.folds) if trial_id}
        return RunRecord(
            trials=len(trials), cells=cells, searches=searches, collection=self.plan.collection.id
        )

    def _cell_record(self, cell: Cell) -> CellRecord:
        settings = dotted_settings(cell.settings)
        if cell.point.search and not cell.trial and not cell.short:
            settings |= dict.fromkeys(cell.point.search.space)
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
        return None if cell.short else f"search-{self._search_of(cell).id[:8]}-{cell.seed}"


class SearchState:
    """A search's candidates so far. They are written down before they run, so a search can stop at any moment."""

    def __init__(self, planned: PlannedSearch, study_state: StudyState) -> None:
        self.planned = planned
        self.id = planned.id
        self.point = planned.point
        self._study_state = study_state
        self._candidates: list[Cell] = []

    @property
    def record(self) -> SearchRecord:
        return self._study_state.search_records[self.id]

    @property
    def candidates(self) -> list[Cell]:
        proposed = self.record.candidates[: self.planned.settings.trials]
        not_made_yet = proposed[len(self._candidates) :]
        self._candidates += [self.planned.candidate(values) for values in not_made_yet]
        return list(self._candidates)

    @property
    def to_propose(self) -> int:
        """The number of candidates that are still to be proposed."""
        if self.record.exhausted or self.planned.sample.short:
            return 0
        return max(0, self.planned.settings.trials - len(self.record.candidates))

    def result(self, candidate: Cell) -> TrialResult | None:
        """Return a candidate's result. One that another search pruned does not count."""
        result = self._study_state.results.get(candidate.trial.id) if candidate.trial else None
        return result if result and result.search in (None, self.id) else None

    def is_settled(self, candidate: Cell) -> bool:
        """Say whether a candidate has a result, has failed, or cannot run."""
        return bool(not candidate.trial or self.result(candidate) or self._study_state.failure(candidate))

    def failure(self) -> str | None:
        """Return the first candidate's failure, if all candidates have failed."""
        causes = [self._study_state.failure(candidate) for candidate in self.candidates if candidate.trial]
        return causes[0] if causes and all(causes) else None

    def best_so_far(self) -> Cell | None:
        """Return the best candidate on validation, among those that ran to their end."""
        accuracies = {}
        for candidate in self.candidates:
            result = self.result(candidate)
            if result and result.outcome != "pruned":
                # One that diverged at once has no accuracy, and loses even to an accuracy of 0.
                accuracies[candidate] = -math.inf if result.val_accuracy is None else result.val_accuracy
        return max(accuracies, key=lambda candidate: accuracies[candidate], default=None)

    def winner(self) -> Cell | None:
        """Return the best candidate, once the search is over."""
        is_over = not self.to_propose and all(self.is_settled(candidate) for candidate in self.candidates)
        return self.best_so_far() if is_over else None

    def cells(self) -> list[Cell]:
        """List the point's cells, which have no trial until there is a winner."""
        winner = self.winner()
        return self.planned.cells_with(winner.searched) if winner else self.planned.waiting_cells()

    def stand_ins(self) -> list[Trial]:
        """List a typical trial for each unproposed candidate, and for each later seed of an unknown winner."""
        sample = self.planned.sample.trial
        if sample is None:
            return []
        later_seeds = 0 if self.winner() else len(self.point.seeds) - 1
        return [replace(sample, spec=replace(sample.spec, id=""))] * (self.to_propose + later_seeds)
