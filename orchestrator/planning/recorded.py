"""Recording what a plan was made from, and planning again from that record alone."""

import logging
from dataclasses import replace

from orchestrator.planning.changes import describe_collection_changes
from orchestrator.planning.collection import (
    SplitCollection,
    read_and_split,
    read_recorded_collection,
    record_collection,
)
from orchestrator.planning.further_tests import record_test_sets
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.plan import Plan, make_plan, plan_on
from orchestrator.planning.state import StudyState
from orchestrator.planning.study_as_run import keep_study
from orchestrator.planning.superseded import find_superseded, plan_record
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.splits.kept import Changes
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.planning")


def record_plan(state: StudyState) -> None:
    """Write down what the plan was made from, so that its results outlive the photographs."""
    plan = state.plan
    record_collection(plan.collection, plan.workspace)
    record_test_sets(plan.test_sets, plan.workspace)
    record_plans_in_use(state)
    plan.collection.to_keep().write(plan.study, plan.folder)
    for search_id, record in state.inherited_searches.items():
        plan.workspace.write_search(search_id, record)
    plan.folder.write_resolved_inputs(plan.recorded_inputs())
    plan.folder.record_run(plan.study, plan.collection.id, plan.collection.related_by)
    keep_study(state)


def record_plans_in_use(state: StudyState) -> None:
    """Keep this run's plan, and the earlier ones that still have a result without a successor."""
    earlier = [run.record for run in reversed(find_superseded(state))]
    state.plan.folder.write_plans([*earlier, plan_record(state.plan)])


def recorded_plan(study: Study) -> Plan:
    """Plan a study on the collection that it ran on. The present one is read only to say whether it has changed."""
    folder = StudyFolder.of(study)
    snapshots = folder.snapshots(study)
    if not snapshots:
        return make_plan(study)
    inputs = InputResolver(study.folder, folder.resolved_inputs(), as_recorded=True)
    try:
        present = read_and_split(study, folder=folder)
    except (BadInput, OSError) as problem:
        log.debug("The collection cannot be read: %s", problem)
        collection = read_recorded_collection(folder.workspace, snapshots[-1], study)
        change = "The collection has changed since the latest run, and cannot be read in full now"
    else:
        if present.id in snapshots:
            return plan_on(present, study, folder, inputs)
        collection = read_recorded_collection(folder.workspace, snapshots[-1], study)
        collection = replace(collection, root=present.root)  # it may have moved as well
        change = _describe_change(present)
    notice = f"{change}. These results are for the collection as it was then."
    log.warning("Note: %s", notice)
    return replace(plan_on(collection, study, folder, inputs), change_notice=notice)


def _describe_change(present: SplitCollection) -> str:
    if changes := describe_collection_changes(present.changes or Changes()):
        return f"The collection has changed since the latest run ({'; '.join(changes)})"
    return "The collection's split has changed since the latest run"
