"""A study's results, read from the workspace alone."""

import logging
from collections import defaultdict
from functools import cached_property

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult, read_cell_results
from orchestrator.analysis.results.contest import Contest
from orchestrator.analysis.results.learning import Caveat
from orchestrator.analysis.results.recipes import RecipeGroup, group_by_recipe
from orchestrator.analysis.statistics.intervals import HeldOutGroups
from orchestrator.analysis.triage.fitting import ModelTriage
from orchestrator.planning.recorded import recorded_plan
from orchestrator.planning.state import StudyState
from search_spaces.config.study import Study
from search_spaces.wording import name_some

log = logging.getLogger("longtail.report")

MOST_NAMED = 6


class StudyResults:
    """All that the report, `export` and `results()` draw on."""

    def __init__(self, state: StudyState) -> None:
        self.state = state
        self.plan = state.plan
        self.study = state.plan.study
        self.collection = state.plan.collection
        self.cells = read_cell_results(state)
        self._triages: dict[CellResult, ModelTriage] = {}

    def triage(self, run: CellResult) -> ModelTriage | None:
        """Fit a cell's triage, if it has the held-out images for that."""
        if run not in self._triages and ModelTriage.is_possible(run):
            self._triages[run] = ModelTriage(run, self.collection, self.groups, self.study.trust)
        return self._triages.get(run)

    @cached_property
    def groups(self) -> HeldOutGroups:
        return HeldOutGroups(self.collection.table, self.collection.index.is_tested)

    @cached_property
    def points(self) -> list[SeedAggregate]:
        """The grid points that have been measured at any seed."""
        measured: dict[int, list[CellResult]] = defaultdict(list)
        unmeasured: dict[int, list[CellResult]] = defaultdict(list)
        for run in self.cells:
            (measured if run.is_measured else unmeasured)[run.cell.point.number].append(run)
        return [SeedAggregate(runs, self.groups, unmeasured[point]) for point, runs in measured.items()]

    @cached_property
    def caveats(self) -> list[str]:
        """Say which cells are marked, why, and what to change. Cells with the same words share a sentence."""
        cells: dict[Caveat, list[str]] = defaultdict(list)
        for run in self.cells:
            for caveat in run.caveats:
                cells[caveat].append(str(run.cell))
        return [
            f"[{word}] {name_some(names, MOST_NAMED)}: {advice}" for (word, advice), names in cells.items()
        ]

    @cached_property
    def winners_at_an_edge(self) -> list[str]:
        """Name the searches that might have found a better value in a wider range."""
        return [
            f"The winner of the search in {search.name} is at an edge of the range of {key}. Widen it."
            for search in self.state.searches()
            for key in search.keys_at_an_edge()
        ]

    @cached_property
    def recipes(self) -> list[RecipeGroup]:
        return group_by_recipe(self.points)

    @cached_property
    def contest(self) -> Contest | None:
        """The choice among the points with the most classes and images."""

        def size(point: SeedAggregate) -> tuple[int, int]:
            return point.subset.classes, point.subset.train_images

        if not self.points:
            return None
        largest = max(map(size, self.points))
        return Contest([point for point in self.points if size(point) == largest])

    @property
    def featured(self) -> SeedAggregate | None:
        """The model that one would use."""
        return self.contest.winner if self.contest else None


def read_results(study: Study) -> StudyResults:
    """Read what has been run of a study. Neither the photographs nor the collection need still be there."""
    state = StudyState(recorded_plan(study))
    for damage in state.find_damage(with_models=False).values():
        log.warning("Note: %s Until then, its trial is left out.", damage)
    return StudyResults(state)
