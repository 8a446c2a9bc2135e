"""Grid points whose values a search will find, as far as they are known before any candidate has run."""

from dataclasses import asdict, replace
from typing import Any

from orchestrator.planning.cells import Cell, CellFactory, Trial
from search_spaces.config.study import GridPoint, Search
from search_spaces.hashing import fingerprint
from search_spaces.search import extremes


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
        # It stands in for the cells that are not known yet.
        self.sample = next((cell for cell in self.extremes if cell.trial), self.extremes[0])

    def candidate(self, values: dict[str, Any]) -> Cell:
        return self._cell(values, self.point.seeds[0])

    def cells_with(self, winner: Cell | None) -> list[Cell]:
        """List the point's cells under the winner's values. Until there is a winner, they have no trial."""
        if winner:
            return [self._cell(winner.searched, seed) for seed in self.point.seeds]
        return [replace(self.sample, seed=seed, trial=None, searched={}) for seed in self.point.seeds]

    def stand_ins(self, count: int) -> list[Trial]:
        """List typical trials without an id, in place of some that are not known yet."""
        trial = self.sample.trial
        return [replace(trial, spec=replace(trial.spec, id=""))] * count if trial else []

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
        # The id leaves out `trials`, so that raising it goes on with the same search.
        space = {key: asdict(values) for key, values in self.settings.space.items()}
        trial_ids = [cell.trial.id if cell.trial else None for cell in self.extremes]
        self.id = fingerprint([trial_ids, space, self.settings.prune])

    @property
    def candidates_at_once(self) -> int:
        return max(2, self.settings.trials // 3)
