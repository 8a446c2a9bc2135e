"""Hyperparameter searches: what is known before any candidate has run, and how far each has come."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from orchestrator.planning.cells import Cell, CellFactory, Key, Trial
from orchestrator.planning.status import TrialStates
from search_spaces.config.study import GridPoint, Search
from search_spaces.hashing import fingerprint
from search_spaces.search import extremes, is_at_an_edge, lies_in
from storage.workspace.records import SearchProgress, SearchRecord, TrialResult


class SearchedPoint:
    """Gives a point's cell for any values that a search may propose. Candidates all run at the point's first seed."""

    def __init__(self, point: GridPoint, settings: Search, factory: CellFactory, fold: int | None) -> None:
        self.point = point
        self.fold = fold
        self.settings = settings
        self._factory = factory
        self._cells: dict[str, Cell] = {}
        # Making a cell at each end of each range finds a bad model or loss before anything runs.
        self.extremes = [self.candidate(values) for values in extremes(settings)]
        self.sample = next((cell for cell in self.extremes if cell.trial), self.extremes[0])
        trial = self.sample.trial
        # A typical trial without an id, for the time estimates of those that are not known yet
        self.placeholder: Trial | None = replace(trial, spec=replace(trial.spec, id="")) if trial else None

    def candidate(self, values: dict[str, Any]) -> Cell:
        return self._cell(values, self.point.seeds[0])

    def cells_with(self, winner: Cell | None) -> list[Cell]:
        """List the point's cells under the winner's values. Until there is a winner, they have no trial."""
        if winner:
            return [self._cell(winner.searched, seed) for seed in self.point.seeds]
        return [replace(self.sample, seed=seed, trial=None, searched={}) for seed in self.point.seeds]

    def _cell(self, values: dict[str, Any], seed: int) -> Cell:
        key = fingerprint([values, seed])
        if key not in self._cells:
            self._cells[key] = self._factory.make(self.point, seed, values, self.fold)
        return self._cells[key]


class PlannedSearch(SearchedPoint):
    """A point that runs a search of its own. Its `followers` are the points that use its winner."""

    def __init__(self, point: GridPoint, factory: CellFactory, fold: int | None = None) -> None:
        assert point.search
        super().__init__(point, point.search, factory, fold)
        self.followers: list[SearchedPoint] = []
        # The id leaves out `trials`, so that raising it continues the same search.
        space = {key: asdict(values) for key, values in self.settings.space.items()}
        trial_ids = [cell.trial.id if cell.trial else None for cell in self.extremes]
        self.id = fingerprint([trial_ids, space, self.settings.prune])

    @property
    def candidates_at_once(self) -> int:
        return max(2, self.settings.trials // 3)

    def inherit(self, earlier: SearchRecord) -> SearchRecord:
        """Begin with those of an earlier search's candidates that lie in this one's space."""
        space = self.settings.space
        inside = (
            values
            for values in earlier.candidates
            if values.keys() == space.keys()
            and all(lies_in(space[key], value) for key, value in values.items())
        )
        by_trial = {trial.id: values for values in inside if (trial := self.candidate(values).trial)}
        return SearchRecord(candidates=tuple(by_trial.values()))

    @property
    def name(self) -> str:
        """Its point, and its fold if it has one."""
        return replace(self.sample, searched={}).point_name + (f" fold={self.fold}" if self.fold else "")

    def key_of(self, candidate: int) -> Key:
        return Key(self.point.number, self.point.seeds[0], self.fold, candidate)


class SearchState:
    """A search's candidates so far. They are written down before they run, so a search can stop at any moment."""

    def __init__(
        self, planned: PlannedSearch, trials: TrialStates, records: Mapping[str, SearchRecord]
    ) -> None:
        self.planned = planned
        self.id = planned.id
        self.point = planned.point
        self._trials = trials
        self._records = records
        self._candidates: list[Cell] = []

    @property
    def record(self) -> SearchRecord:
        return self._records[self.id]

    @property
    def candidates(self) -> list[Cell]:
        proposed = self.record.candidates[: self.planned.settings.trials]
        for number in range(len(self._candidates), len(proposed)):
            self._candidates.append(replace(self.planned.candidate(proposed[number]), candidate=number))
        return list(self._candidates)

    @property
    def to_propose(self) -> int:
        """The number of candidates that are still to be proposed."""
        if self.record.exhausted or self.planned.sample.short:
            return 0
        return max(0, self.planned.settings.trials - len(self.record.candidates))

    def result(self, candidate: Cell) -> TrialResult | None:
        """Return a candidate's result. One that another search pruned does not count."""
        result = self._trials.results.get(candidate.trial.id) if candidate.trial else None
        return result if result and result.search in (None, self.id) else None

    def is_settled(self, candidate: Cell) -> bool:
        """Say whether a candidate has a result, has failed or been stopped, or cannot run."""
        return bool(
            not candidate.trial
            or self.result(candidate)
            or self._trials.has_no_result_to_come(candidate.trial.id)
        )

    def failure(self) -> str | None:
        """Return the first candidate's failure, if all candidates have failed."""
        causes = [self._trials.failures.get(each.trial.id) for each in self.candidates if each.trial]
        return causes[0] if causes and all(causes) else None

    def best_so_far(self) -> Cell | None:
        """Return the best candidate on validation, among those that ran to their end."""
        results = {candidate: self.result(candidate) for candidate in self.candidates}
        merits = {
            each: result.merit for each, result in results.items() if result and result.outcome != "pruned"
        }
        return max(merits, key=merits.__getitem__, default=None)

    def winner(self) -> Cell | None:
        """Return the best candidate, once the search is over."""
        is_over = not self.to_propose and all(self.is_settled(candidate) for candidate in self.candidates)
        return self.best_so_far() if is_over else None

    @property
    def name(self) -> str:
        return self.planned.name

    def keys_at_an_edge(self) -> list[str]:
        """Name the keys whose winning value is the outermost that was tried, and near an end of its range."""
        winner = self.winner()
        space = self.planned.settings.space
        return [
            key
            for key, value in (winner.searched if winner else {}).items()
            if is_at_an_edge(value, [candidate.searched[key] for candidate in self.candidates], space[key])
        ]

    def to_record(self) -> SearchProgress:
        winner = self.winner()
        return SearchProgress(
            experiment=self.point.experiment,
            trials=tuple(candidate.trial.id for candidate in self.candidates if candidate.trial),
            to_propose=self.to_propose,
            name=self.name,
            places=tuple(candidate.searched_at for candidate in self.candidates if candidate.trial),
            id=self.id,
            winner=winner.trial.id if winner and winner.trial else None,
        )
