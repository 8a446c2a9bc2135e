"""A study's results, read from the workspace alone."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult, read_cell_results
from orchestrator.analysis.results.further_tests import CellOnTestSet
from orchestrator.analysis.results.model_selection import ModelSelection
from orchestrator.analysis.results.recipes import RecipeGroup, group_by_recipe
from orchestrator.analysis.statistics.intervals import HeldOutGroups
from orchestrator.analysis.triage.fitting import ModelTriage
from orchestrator.planning.cells import Cell
from orchestrator.planning.further_tests import TestSet
from orchestrator.planning.recorded import recorded_plan
from orchestrator.planning.state import StudyState
from orchestrator.planning.superseded import find_superseded
from search_spaces.config.study import Study

log = logging.getLogger("longtail.report")


class StudyResults:
    """All that the report, `export` and `results()` draw on."""

    def __init__(self, state: StudyState, superseded: Sequence[Cell] = ()) -> None:
        self.state = state
        self.plan = state.plan
        self.study = state.plan.study
        self.collection = state.plan.collection
        self.cells = read_cell_results(state, superseded)
        self._triages: dict[CellResult, ModelTriage] = {}
        self._related_triages: dict[CellResult, ModelTriage | None] = {}

    @cached_property
    def superseded(self) -> list["StudyResults"]:
        """The earlier runs that have a result for a cell which is not done. They are never pooled with this one."""
        found = find_superseded(self.state) if self.plan.folder.ran_last(self.study) else []
        for run in found:
            run.state.find_damage(with_models=False)
        sound = [
            (run, [cell for cell, _ in run.cells if run.state.status(cell).name == "done"]) for run in found
        ]
        return [StudyResults(run.state, cells) for run, cells in sound if cells]

    @property
    def reported_cells(self) -> list[CellResult]:
        """The rows of `results.csv`: its own cells, and then the superseded ones."""
        return [run for results in (self, *self.superseded) for run in results.cells]

    def triage(self, run: CellResult) -> ModelTriage | None:
        """Fit a cell's triage, if it has the held-out images for that."""
        if run not in self._triages and ModelTriage.is_possible(run):
            self._triages[run] = ModelTriage.by_groups(run, self.collection, self.groups, self.study.trust)
        return self._triages.get(run)

    def related_triage(self, run: CellResult) -> ModelTriage | None:
        """Fit a second one, for new images whose relatives the model has trained on."""
        if run not in self._related_triages and ModelTriage.is_possible(run):
            self._related_triages[run] = ModelTriage.by_random_folds(run, self.collection, self.study.trust)
        return self._related_triages.get(run)

    @cached_property
    def groups(self) -> HeldOutGroups:
        return HeldOutGroups(self.collection.table, self.collection.index.is_tested)

    @cached_property
    def points(self) -> list[SeedAggregate]:
        """The grid points that have been measured at any seed."""
        return _aggregated(self.cells, self.groups)

    @cached_property
    def cells_on(self) -> dict[TestSet, list[CellOnTestSet]]:
        """For each further test set, the cells that have been scored on it."""
        return {
            test_set: [
                CellOnTestSet.of(run, test_set)
                for run in self.cells
                if run.has_model and not self.state.lacks_scores(run.cell, test_set)
            ]
            for test_set in self.plan.test_sets
        }

    def points_on(self, test_set: TestSet) -> list[SeedAggregate]:
        return _aggregated(self.cells_on[test_set], HeldOutGroups(test_set.listed, ~test_set.is_copy))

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


def _aggregated(runs: Sequence[CellResult], groups: HeldOutGroups) -> list[SeedAggregate]:
    measured: dict[int, list[CellResult]] = defaultdict(list)
    unmeasured: dict[int, list[CellResult]] = defaultdict(list)
    for run in runs:
        (measured if run.is_measured else unmeasured)[run.cell.point.number].append(run)
    return [SeedAggregate(own, groups, unmeasured[point]) for point, own in measured.items()]


def read_results(study: Study) -> StudyResults:
    """Read what has been run of a study. Neither the photographs nor the collection need still be there."""
    state = StudyState(recorded_plan(study))
    for damage in state.find_damage(with_models=False).values():
        log.warning("Note: %s Until then, its trial is left out.", damage)
    return StudyResults(state)
