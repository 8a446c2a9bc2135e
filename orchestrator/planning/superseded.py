"""Finished cells of a study's earlier runs, whose successors have not finished."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from orchestrator.planning.cells import Cell, trials_of
from orchestrator.planning.collection import read_recorded_collection
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.plan import Plan, plan_on
from orchestrator.planning.state import StudyState
from search_spaces.config.keys import as_text
from search_spaces.config.study_file import build_study
from search_spaces.config.validation import KeyLocations
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.search import describe_space
from search_spaces.trials import dotted_settings
from storage.fs.paths import DamagedFile
from storage.workspace.records import PlanRecord

log = logging.getLogger("longtail.planning")


class Succession(NamedTuple):
    """A finished cell, and the cell that now has its experiment, its place on the grid and its seed."""

    earlier: Cell
    later: Cell

    def changed_settings(self) -> dict[str, str]:
        """Give the earlier and the later value of each setting that differs, unless a search chooses it."""
        before, after = (dotted_settings(cell.settings) | _search_keys(cell) for cell in self)
        return {
            key: f"{as_text(before.get(key))} to {as_text(after.get(key))}"
            for key in before | after
            if before.get(key) != after.get(key) and key not in self.earlier.searched
        }


def _search_keys(cell: Cell) -> dict[str, object]:
    search = cell.point.search
    if not search:
        return {}
    space = f"({describe_space(search)})"
    return {"search.trials": search.trials, "search.space": space, "search.prune": search.prune}


@dataclass(frozen=True)
class Superseded:
    """Some cells of one earlier run, whose plan is in `state`."""

    record: PlanRecord
    state: StudyState
    cells: list[Succession]

    def trial_ids(self) -> set[str]:
        """Name the cells' trials, with those of their folds and their searches."""
        cells = [each.earlier for each in self.cells]
        points = {cell.point.number for cell in cells}
        rows = [*cells, *(fold for cell in cells for fold in self.state.folds_of(cell))]
        rows += [row for row in self.state.candidates() if row.point.number in points]
        return {trial.id for trial in trials_of(rows) if trial.id in self.state.trials.results}


def _place(cell: Cell) -> tuple[str, str, int]:
    return cell.experiment, as_text(sorted(cell.point.grid.items())), cell.seed


def find_superseded(state: StudyState) -> list[Superseded]:
    """Look through a study's earlier runs, the latest first, for the cells that are not done now."""
    plan = state.plan
    lacking = {_place(cell): cell for cell in state.cells() if state.status(cell).name != "done"}
    found = []
    present = fingerprint(asdict(plan_record(plan)))
    for record in reversed(plan.folder.plans(plan.study) if lacking else ()):
        if not lacking or fingerprint(asdict(record)) == present:
            continue
        try:
            earlier = StudyState(_plan_again(record, plan), state.trials)
        except (BadInput, DamagedFile) as problem:
            log.debug("An earlier run cannot be planned again: %s", problem)
            continue
        cells = [
            Succession(cell, lacking.pop(_place(cell)))
            for cell in earlier.cells()
            if _place(cell) in lacking and earlier.status(cell).name == "done"
        ]
        found += [Superseded(record, earlier, cells)] if cells else []
    return found


def plan_record(plan: Plan) -> PlanRecord:
    """Describe all that a plan was made from."""
    return PlanRecord.of(plan.study, plan.collection.id, plan.recorded_inputs())


def _plan_again(record: PlanRecord, present: Plan) -> Plan:
    study = build_study(record.document, KeyLocations("An earlier run"), present.study.name)
    kept = ("workspace", "folder", "file", "location", "tracking_uri")
    study = replace(study, **{name: getattr(present.study, name) for name in kept}, tests={})
    collection = read_recorded_collection(present.workspace, record.collection, study)
    inputs = InputResolver(study.folder, record.inputs, as_recorded=True)
    return plan_on(replace(collection, root=present.collection.root), study, present.folder, inputs)
