"""Hyperparameter searches, as far as they are known before any candidate has run."""

import math
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from orchestrator.planning.cells import Cell, CellFactory, Key, Trial, trials_of
from search_spaces.config.study import GridPoint, PointSearch, Range
from search_spaces.halving import first_rung
from search_spaces.hashing import fingerprint
from search_spaces.search import extremes, with_float_bounds


class SearchedPoint:
    """Gives a point's cell for any values that a search may propose. Candidates all run at the point's first seed."""

    def __init__(
        self, point: GridPoint, settings: PointSearch, factory: CellFactory, fold: int | None
    ) -> None:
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
        return [replace(self.undecided, seed=seed) for seed in self.point.seeds]

    @cached_property
    def undecided(self) -> Cell:
        settings = self.sample.settings
        if "variant" in self.settings.space:
            settings = replace(settings, variant=None)
        return replace(self.sample, settings=settings, trial=None, searched={})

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
        floats = with_float_bounds(self.settings)
        trial_ids = [cell.trial.id if cell.trial else None for cell in self.extremes]
        by_variant = [{name: _plain(own) for name, own in floats.by_variant.items()}] * bool(
            floats.by_variant
        )
        self.id = fingerprint([trial_ids, _plain(floats.space), self.settings.prune, *by_variant])

    @property
    def candidates_at_once(self) -> int:
        return max(2, self.settings.trials // 3)

    @property
    def name(self) -> str:
        """Its point, and its fold if it has one."""
        return self.undecided.point_name + (f" fold={self.fold}" if self.fold else "")

    @cached_property
    def epochs(self) -> tuple[int, int]:
        """The epoch of its first rung, and the most that a candidate may have."""
        rungs, lengths = [1], [0]
        for trial in trials_of(self.extremes):
            if trial.method.trains_on_images:
                training = trial.spec.training
                rungs.append(first_rung(training, math.ceil(trial.subset.train_images / training.batch_size)))
                lengths.append(training.all_epochs)
        return max(rungs), max(lengths)

    def key_of(self, candidate: int) -> Key:
        return Key(self.point.number, self.point.seeds[0], self.fold, candidate)


def _plain(space: dict[str, Range]) -> dict[str, Any]:
    return {key: asdict(values) for key, values in space.items()}
