"""The plan: what a study comes to on its collection. It holds no run state, and writes only caches."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.planning.cells import Cell, CellFactory, trials_of
from orchestrator.planning.collection import (
    GroupByFeatures,
    SplitCollection,
    read_and_split,
)
from orchestrator.planning.further_tests import TestSet, read_test_sets
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.searches import PlannedSearch, SearchedPoint
from orchestrator.planning.warnings import backbone_warnings, collection_warnings, unhashed_file_warnings
from search_spaces.config.following import leader_of
from search_spaces.config.study import GridPoint, Study
from search_spaces.errors import BadInput
from search_spaces.search import takes_whole_numbers, with_float_bounds
from storage.workspace.layout import Workspace
from storage.workspace.records import ResolvedInputs
from storage.workspace.study_folder import StudyFolder


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A study's cells and searches, with those of their folds, in the study's order."""

    study: Study
    folder: StudyFolder
    collection: SplitCollection
    inputs: InputResolver
    cells: tuple[Cell, ...]
    folds: tuple[list[int], ...]  # of each grid point
    searches: tuple[PlannedSearch, ...]
    test_sets: tuple[TestSet, ...]
    # Set if `collection` is the workspace's record of one that has changed since.
    change_notice: str | None = None

    @property
    def workspace(self) -> Workspace:
        return self.folder.workspace

    @property
    def grid_cells(self) -> list[Cell]:
        """The cells and folds that wait for no search."""
        return [cell for cell in self.cells if cell.trial or cell.short]

    @cached_property
    def warnings(self) -> list[str]:
        """What the user should know before trusting the numbers."""
        trials = trials_of([*self.grid_cells, *(search.sample for search in self.searches)])
        return [
            *collection_warnings(self.collection),
            *backbone_warnings(trials),
            *unhashed_file_warnings(trials, self.study.folder),
            *self._ratio_warnings(),
        ]

    def recorded_inputs(self) -> ResolvedInputs:
        """Add what this plan has resolved to the study's record."""
        inputs = self.inputs.to_record()
        return replace(
            inputs, tests=inputs.tests | {test_set.key: test_set.id for test_set in self.test_sets}
        )

    def _ratio_warnings(self) -> list[str]:
        ratios = [
            cell.shown("dataset.ratio", cell.settings.dataset.ratio)
            for cell in self.grid_cells
            if cell.settings.dataset.shape == "exponential" and not cell.fold and cell.misses_ratio
        ]
        return [f"In whole images, dataset.ratio is {ratio}." for ratio in dict.fromkeys(ratios)]


def make_plan(
    study: Study,
    annotations_only: bool = False,
    may_be_offline: bool = False,
    group_by_features: GroupByFeatures | None = None,
    resplit: bool = False,
) -> Plan:
    """Plan a study on its collection as it is now. This starts no Ray and trains nothing.

    With `may_be_offline`, a cell whose backbone cannot be looked up is short, rather than an error.
    """
    folder = StudyFolder.of(study)
    collection = read_and_split(study, annotations_only, folder, group_by_features, resplit)
    inputs = InputResolver(
        study.folder,
        folder.resolved_inputs(),
        may_be_offline=may_be_offline,
        pixel_range=collection.pixel_range,
    )
    return plan_on(collection, study, folder, inputs)


def plan_on(collection: SplitCollection, study: Study, folder: StudyFolder, inputs: InputResolver) -> Plan:
    """Expand a study's points on a collection that has been read."""
    factory = CellFactory(collection, inputs, study, study.select_by or folder.workspace.select_by())
    folds = tuple(map(factory.folds_of, study.points))
    # Each fold searches for itself, so that its test images decide nothing.
    searches = {
        (point.number, fold): _search_as_it_ran(point, factory, fold, folder.workspace)
        for point in study.points
        if point.search
        for fold in (None, *folds[point.number])
    }
    cells: list[Cell] = []
    for point in study.points:
        leader = leader_of(point, study.points)
        if leader and not set(folds[point.number]) <= set(folds[leader.number]):
            raise BadInput(
                f"Experiment {point.experiment} tests folds in which {leader.experiment} does not search."
            )
        for fold in (None, *folds[point.number]):
            if point.search:
                cells += searches[point.number, fold].cells_with(None)
            elif leader:
                search = searches[leader.number, fold]
                search.followers.append(SearchedPoint(point, search.settings, factory, fold))
                cells += search.followers[-1].cells_with(None)
            else:
                cells += [factory.make(point, seed, fold=fold) for seed in point.seeds]
    return Plan(
        study=study,
        folder=folder,
        collection=collection,
        inputs=inputs,
        cells=tuple(cells),
        folds=folds,
        searches=tuple(searches.values()),
        test_sets=read_test_sets(
            study, collection, folder.workspace, inputs.earlier if inputs.as_recorded else None
        ),
    )


def _search_as_it_ran(
    point: GridPoint, factory: CellFactory, fold: int | None, workspace: Workspace
) -> PlannedSearch:
    """Release 0.3 gave a user's argument floats between whole bounds. A search that it began goes on so."""
    assert point.search
    if any(
        ".args." in key and takes_whole_numbers(key, values) for key, values in point.search.space.items()
    ):
        with suppress(BadInput):
            floats = PlannedSearch(replace(point, search=with_float_bounds(point.search)), factory, fold)
            if (record := workspace.search(floats.id)).candidates and record.rule == "median":
                return floats
    return PlannedSearch(point, factory, fold)
