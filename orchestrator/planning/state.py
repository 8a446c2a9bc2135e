"""How far a plan has come: one table of its cells, folds and search candidates, and their trials' states."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from orchestrator.planning.cells import Cell, Key, Trial, distinct_trials, trials_of
from orchestrator.planning.damage import Damage
from orchestrator.planning.further_tests import TestSet
from orchestrator.planning.inheriting import Inheritance
from orchestrator.planning.plan import Plan
from orchestrator.planning.reuse import ReuseFinder
from orchestrator.planning.search_state import SearchState
from orchestrator.planning.searches import SearchedPoint
from orchestrator.planning.status import Status, TrialStates
from search_spaces.config.references import experiments_needed
from search_spaces.hashing import fingerprint
from search_spaces.trials import dotted_settings
from storage.fs.checksums import check_files
from storage.fs.paths import DamagedFile
from storage.workspace.records import CellRecord, RunRecord, SearchRecord, TrialResult


class StudyState:
    """Read from the workspace once. During a run, the scheduler keeps it current.

    Only a search changes `rows`: it adds its candidates, and gives a trial to the rows that wait for its winner.
    """

    def __init__(self, plan: Plan, trials: TrialStates | None = None) -> None:
        self.plan = plan
        self.workspace = plan.workspace
        self.experiments = frozenset(plan.study.experiments)
        self.trials = trials or TrialStates(plan.workspace)
        self.rows = {cell.key: cell for cell in plan.cells}
        last_run = RunRecord()
        with suppress(DamagedFile):
            last_run = plan.folder.last_run() or last_run
        deleted = {
            name
            for cell in last_run.cells
            if cell.status == "done"
            for name in (cell.trial, *cell.folds)
            if name
        }
        self.reuse = ReuseFinder(self.workspace, self.trials, train_again=deleted - set(self.trials.stored))
        # By id, since two points can come to the same search.
        self._search_records = {search.id: self.workspace.search(search.id) for search in plan.searches}
        inheritance = Inheritance(plan, last_run, self.trials, self.reuse)
        new = (search for search in plan.searches if not self._search_records[search.id].candidates)
        self.inherited_searches = {
            search.id: record for search in new if (record := inheritance.first_record(search)).candidates
        }
        self._search_records |= self.inherited_searches
        self._searches: dict[
            tuple[int, int | None], tuple[SearchedPoint, SearchState]
        ] = {}  # by point and fold
        self._searches_using: dict[str, dict[SearchState, None]] = defaultdict(dict)  # by trial or search id
        for planned in plan.searches:
            search = SearchState(planned, self.trials, self._search_records)
            self._searches_using[search.id][search] = None
            for searched in (planned, *planned.followers):
                self._searches[searched.point.number, searched.fold] = searched, search
            self._update_rows(search)

    def only(self, experiments: Iterable[str]) -> "StudyState":
        """View the same table, with the rows of these experiments, their searches and the models that they need.

        With none, view all.
        """
        view = copy.copy(self)
        view.experiments = frozenset(experiments or self.plan.study.experiments)
        points = (point for point in self.plan.study.points if point.experiment in view.experiments)
        needed = {name for point in points for name in experiments_needed(point.settings)}
        return view if needed <= view.experiments else self.only(needed | view.experiments)

    # Selecting rows

    def cells_and_folds(self) -> list[Cell]:
        return [
            row for row in self.rows.values() if row.candidate is None and row.experiment in self.experiments
        ]

    def cells(self) -> list[Cell]:
        """List the cells that are rows of the results, in the study's order."""
        return [cell for cell in self.cells_and_folds() if not cell.fold]

    def folds_of(self, cell: Cell) -> list[Cell]:
        return [
            self.rows[Key(cell.point.number, cell.seed, fold)] for fold in self.plan.folds[cell.point.number]
        ]

    def can_run(self, cell: Cell) -> bool:
        """Say whether a cell or a fold is worth running: none is, of a cell of which any part is short."""
        whole = self.rows[Key(cell.point.number, cell.seed)]
        return not any(part.short for part in (whole, *self.folds_of(whole)))

    def runnable(self) -> list[Cell]:
        return [cell for cell in self.cells_and_folds() if self.can_run(cell)]

    def searches(self) -> list[SearchState]:
        """List the searches that the cells wait for, or took their values from."""
        pairs = [self._searches.get((cell.point.number, cell.fold)) for cell in self.cells_and_folds()]
        return list(dict.fromkeys(pair[1] for pair in pairs if pair))

    def candidates(self) -> list[Cell]:
        return [candidate for search in self.searches() for candidate in search.candidates]

    def cells_decided_by(self, search: SearchState) -> list[Cell]:
        """List the cells or folds that take a search's values: its own point's, and its followers'."""
        points = sorted((search.planned, *search.planned.followers), key=lambda each: each.point.number)
        return [
            self.rows[Key(each.point.number, seed, each.fold)]
            for each in points
            if each.point.experiment in self.experiments
            for seed in each.point.seeds
        ]

    def all_trials(self) -> list[Trial]:
        """List the trials of all rows, finished or not."""
        return trials_of(self.cells_and_folds() + self.candidates())

    # A row's status

    def result(self, cell: Cell) -> TrialResult | None:
        return self.trials.result(cell.trial.id) if cell.trial else None

    def failure(self, cell: Cell) -> str | None:
        return self.trials.failures.get(cell.trial.id) if cell.trial else None

    def lacks_remedy(self, cell: Cell) -> bool:
        return bool(cell.trial and self.trials.lacks_remedy(cell.trial.id, cell.settings.remedy))

    def lacks_scores(self, cell: Cell, test_set: TestSet) -> bool:
        """Say whether a cell that has its model is yet to be scored on a further test set."""
        result = self.result(cell)
        if not (cell.trial and result and result.has_model) or self.lacks_remedy(cell):
            return False
        folder = self.workspace.trial(cell.trial.id)
        with suppress(DamagedFile):
            file = folder.test_scores_file(test_set.id, folder.applied_remedy(cell.settings.remedy))
            return not (file.exists() and check_files(file.parent, [file.name]))
        return True

    def lacking_scores(self) -> list[tuple[Cell, TestSet]]:
        return [
            (cell, each)
            for each in self.plan.test_sets
            for cell in self.cells()
            if self.lacks_scores(cell, each)
        ]

    def status(self, cell: Cell) -> Status:
        """Return the worst status among a cell's own trial and its folds."""
        return min(map(self._own_status, (cell, *self.folds_of(cell))), key=lambda status: status.rank)

    def _own_status(self, cell: Cell) -> Status:
        if cell.short:
            return Status("short", cell.short)
        if cell.trial:
            return self.trials.status(cell.trial.id, cell.settings.remedy)
        cause = self._search_of(cell).failure()
        return Status("failed", cause) if cause else Status("todo")

    def _search_of(self, cell: Cell) -> SearchState:
        return self._searches[cell.point.number, cell.fold][1]

    def find_damage(self, with_models: bool) -> dict[Trial, Damage]:
        """Check the files of the finished trials. The cells of a damaged one then count as failed."""
        trials = self.all_trials()
        self.trials.check_files([trial.id for trial in trials], with_models)
        return {trial: self.trials.damage[trial.id] for trial in trials if trial.id in self.trials.damage}

    # What is left to do

    def pending(self, searches: Sequence[SearchState] | None = None) -> dict[Key, Trial | None]:
        """Give the trial that each row still needs, for all rows or for those of some searches.

        A trial that a search has yet to choose is a placeholder without an id.
        """
        if searches is None:
            cells, searches = self.cells_and_folds(), self.searches()
        else:
            cells = [cell for search in searches for cell in self.cells_decided_by(search)]
        pending = {cell.key: self._trial_needed_by(cell) for cell in cells}
        for search in searches:
            planned = search.planned
            needed = [None if search.result(each) else each.trial for each in search.candidates]
            needed += [planned.placeholder] * search.to_propose
            needed += [None] * (planned.settings.trials - len(needed))
            pending |= {planned.key_of(number): trial for number, trial in enumerate(needed)}
        return pending

    def _trial_needed_by(self, cell: Cell) -> Trial | None:
        if cell.trial or cell.short:
            return cell.trial if self.can_run(cell) and not self.result(cell) else None
        searched, search = self._searches[cell.point.number, cell.fold]
        is_a_candidate = searched is search.planned and cell.seed == cell.point.seeds[0]
        return None if is_a_candidate else searched.placeholder

    def remaining_trials(self) -> list[Trial]:
        """List the trials still to run, each once, and then the placeholders."""
        return distinct_trials(self.pending().values())

    def possible_trials(self) -> list[Trial]:
        """List the remaining trials, plus each unfinished search's extremes."""
        points = [
            searched
            for search in self.searches()
            for searched in (search.planned, *search.planned.followers)
            if search.to_propose
            and (searched is search.planned or searched.point.experiment in self.experiments)
        ]
        return self.remaining_trials() + trials_of(cell for point in points for cell in point.extremes)

    # Changes. Each returns the searches whose rows it may have changed.

    def set_outcome(
        self,
        trial_id: str,
        result: TrialResult | None = None,
        failure: str | None = None,
        is_stopped: bool = False,
    ) -> list[SearchState]:
        """Note that a trial has finished, failed or been stopped. With none of these, it is to run again."""
        self.trials.set_outcome(trial_id, result, failure, is_stopped)
        return self._update_searches_using(trial_id)

    def write_search(self, search_id: str, record: SearchRecord) -> list[SearchState]:
        self.workspace.write_search(search_id, record)
        self._search_records[search_id] = record
        return self._update_searches_using(search_id)

    def _update_searches_using(self, name: str) -> list[SearchState]:
        searches = list(self._searches_using.get(name, ()))
        for search in searches:
            self._update_rows(search)
        return searches

    def _update_rows(self, search: SearchState) -> None:
        search.refresh()
        winner = search.winner()
        cells = [
            cell for each in (search.planned, *search.planned.followers) for cell in each.cells_with(winner)
        ]
        self.rows.update((row.key, row) for row in cells + search.candidates)
        for trial in trials_of(search.candidates):
            self._searches_using[trial.id][search] = None

    # Records

    def to_record(self) -> RunRecord:
        """Describe the cells and searches, as `cells.json` and `plan --json` do."""
        return RunRecord.of(
            map(self.cell_record, self.cells()),
            (search.to_record() for search in self.searches()),
            self.plan.collection.id,
        )

    def cell_record(self, cell: Cell) -> CellRecord:
        settings = dotted_settings(cell.settings)
        if not cell.trial and not cell.short:
            settings |= dict.fromkeys(self._search_of(cell).planned.settings.keys)
        status = self.status(cell)
        is_short = status.name == "short"
        return CellRecord(
            experiment=cell.experiment,
            seed=cell.seed,
            at=cell.at,
            settings=settings,
            classes=cell.subset.classes if cell.subset else None,
            train_images=cell.subset.train_images if cell.subset else None,
            trial=None if is_short else self._trial_name(cell),
            status=status.name,
            reason=status.reason,
            folds=() if is_short else tuple(map(self._trial_name, self.folds_of(cell))),
        )

    def _trial_name(self, cell: Cell) -> str:
        """Return the id of a cell's trial, or a name for the one that its search has yet to choose."""
        if cell.trial:
            return cell.trial.id
        search = self._search_of(cell)
        follower = "" if search.point is cell.point else f"-{fingerprint(cell.point_name)[:4]}"
        return f"search-{search.id[:8]}{follower}-{cell.seed}"
