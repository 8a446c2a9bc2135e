"""One grid point's search, as far as it is known before any candidate has run."""

from dataclasses import asdict, replace
from typing import Any

from orchestrator.planning.cells import Cell, CellFactory
from search_spaces.config.study import GridPoint
from search_spaces.hashing import fingerprint
from search_spaces.search import extremes


class PlannedSearch:
    """Gives the cell for any values that the search may propose. Candidates all run at the point's first seed."""

    def __init__(self, point: GridPoint, factory: CellFactory, fold: int | None = None) -> None:
        assert point.search
        self.point = point
        self.fold = fold
        self.settings = point.search
        self._factory = factory
        self._cells: dict[str, Cell] = {}
        # Making a cell at each end of each range finds a bad model or loss before anything runs.
        self.extremes = [self.candidate(values) for values in extremes(self.settings)]
        # It stands in for the candidates that are not known yet.
        self.sample = next((cell for cell in self.extremes if cell.trial), self.extremes[0])
        # The id leaves out `trials`, so that raising it goes on with the same search.
        space = {key: asdict(values) for key, values in self.settings.space.items()}
        trial_ids = [cell.trial.id if cell.trial else None for cell in self.extremes]
        self.id = fingerprint([trial_ids, space, self.settings.prune])

    @property
    def candidates_at_once(self) -> int:
        return max(2, self.settings.trials // 3)

    def candidate(self, values: dict[str, Any]) -> Cell:
        return self._cell(values, self.point.seeds[0])

    def cells_with(self, values: dict[str, Any]) -> list[Cell]:
        """List the point's cells under the winning values."""
        return [self._cell(values, seed) for seed in self.point.seeds]

    def waiting_cells(self) -> list[Cell]:
        """List the point's cells as they are until there is a winner: without a trial."""
        return [replace(self.sample, seed=seed, trial=None, searched={}) for seed in self.point.seeds]

    def _cell(self, values: dict[str, Any], seed: int) -> Cell:
        key = fingerprint([values, seed])
        if key not in self._cells:
            self._cells[key] = self._factory.make(self.point, seed, values, self.fold)
        return self._cells[key]
