"""The plan: what a study comes to on its collection. It holds no run state, and writes nothing."""

from dataclasses import dataclass
from functools import cache, cached_property

from orchestrator.planning.backbone_cautions import backbone_warnings
from orchestrator.planning.cautions import collection_warnings
from orchestrator.planning.cells import Cell, CellFactory, trials_of
from orchestrator.planning.collection import FeatureLook, SplitCollection, apply_split, read_collection
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.searches import PlannedSearch, SearchedPoint
from search_spaces.config.following import leader_of
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from storage.workspace.layout import Workspace


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A study's cells and searches, with those of their folds, in the study's order."""

    study: Study
    workspace: Workspace
    collection: SplitCollection
    inputs: InputResolver
    entries: tuple[Cell | SearchedPoint, ...]
    # Set if `collection` is the workspace's record of one that has changed since.
    change_notice: str | None = None

    @property
    def grid_cells(self) -> list[Cell]:
        return [entry for entry in self.entries if isinstance(entry, Cell)]

    @property
    def searches(self) -> list[PlannedSearch]:
        return [entry for entry in self.entries if isinstance(entry, PlannedSearch)]

    @cached_property
    def warnings(self) -> list[str]:
        """What the user should know before trusting the numbers."""
        trials = trials_of([*self.grid_cells, *(search.sample for search in self.searches)])
        return [*collection_warnings(self.collection), *backbone_warnings(trials), *self._ratio_warnings()]

    def _ratio_warnings(self) -> list[str]:
        cells = [
            cell for cell in self.grid_cells if cell.settings.dataset.shape == "exponential" and not cell.fold
        ]
        ratios = dict.fromkeys(cell.shown("dataset.ratio", cell.settings.dataset.ratio) for cell in cells)
        return [f"In whole images, dataset.ratio is {ratio}." for ratio in ratios if "really" in ratio]


def make_plan(
    study: Study,
    annotations_only: bool = False,
    may_be_offline: bool = False,
    look_at_features: FeatureLook | None = None,
) -> Plan:
    """Plan a study on its collection as it is now. This starts no Ray and trains nothing.

    With `may_be_offline`, a cell whose backbone cannot be looked up is short, rather than an error.
    """
    workspace = Workspace.open(study.workspace)
    collection = apply_split(
        read_collection(study, annotations_only, workspace, look_at_features), study.split
    )
    inputs = InputResolver(
        study.folder,
        workspace.resolved_inputs(),
        may_be_offline=may_be_offline,
        pixel_range=collection.pixel_range,
    )
    return plan_on(collection, study, workspace, inputs)


def plan_on(collection: SplitCollection, study: Study, workspace: Workspace, inputs: InputResolver) -> Plan:
    """Expand a study's points on a collection that has been read."""
    factory = CellFactory(collection, inputs, study.select_by or workspace.select_by())
    # Each fold searches for itself, so that its test images decide nothing.
    search_of = cache(lambda position, fold: PlannedSearch(study.points[position], factory, fold))
    positions = {id(point): position for position, point in enumerate(study.points)}
    entries: list[Cell | SearchedPoint] = []
    for position, point in enumerate(study.points):
        leader = leader_of(point, study.points) if point.leader else None
        if leader and not set(factory.folds_of(point)) <= set(factory.folds_of(leader)):
            raise BadInput(
                f"Experiment {point.experiment} tests folds in which {leader.experiment} does not search."
            )
        for fold in (None, *factory.folds_of(point)):
            if point.search:
                entries.append(search_of(position, fold))
            elif leader:
                search = search_of(positions[id(leader)], fold)
                search.followers.append(SearchedPoint(point, search.settings, factory, fold))
                entries.append(search.followers[-1])
            else:
                entries += [factory.make(point, seed, fold=fold) for seed in point.seeds]
    return Plan(
        study=study, workspace=workspace, collection=collection, inputs=inputs, entries=tuple(entries)
    )
