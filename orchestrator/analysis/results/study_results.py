"""A study's results, read from the workspace alone."""

import logging
from collections import defaultdict
from functools import cached_property

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult, read_cell_results
from orchestrator.analysis.results.model_selection import ModelSelection
from orchestrator.analysis.results.recipes import RecipeGroup, group_by_recipe
from orchestrator.analysis.statistics.intervals import HeldOutGroups
from orchestrator.analysis.triage.fitting import ModelTriage
from orchestrator.planning.recorded import recorded_plan
from orchestrator.planning.state import StudyState
from search_spaces.config.study import Study

log = logging.getLogger("longtail.report")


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
    def recipes(self) -> list[RecipeGroup]:
        return group_by_recipe(self.points)

    @cached_property
    def selection(self) -> ModelSelection | None:
        """The choice among the points with the most classes and images."""

        def size(point: SeedAggregate) -> tuple[int, int]:
            return point.subset.classes, point.subset.train_images

        if not self.points:
            return None
        largest = max(map(size, self.points))
        return ModelSelection([point for point in self.points if size(point) == largest])

    @property
    def featured(self) -> SeedAggregate | None:
        """The model that one would use."""
        return self.selection.winner if self.selection else None


def read_results(study: Study) -> StudyResults:
    """Read what has been run of a study. Neither the photographs nor the collection need still be there."""
    state = StudyState(recorded_plan(study))
    for damage in state.find_damage(with_models=False).values():
        log.warning("Note: %s Until then, its trial is left out.", damage)
    return StudyResults(state)
