"""The plan as it was run, from the workspace's own record of the collection, the backbones and the losses."""

import logging
from dataclasses import replace

import numpy as np

from orchestrator.planning.collection import (
    SplitCollection,
    apply_split,
    read_collection,
    read_recorded_collection,
    record_collection,
)
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.plan import Plan, make_plan, plan_on
from orchestrator.planning.study_as_run import keep_study
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.planning")


def record_plan(plan: Plan) -> None:
    """Write down what the plan was made from, so that its results outlive the photographs."""
    record_collection(plan.collection, plan.workspace)
    plan.folder.write_resolved_inputs(plan.inputs.to_record())
    plan.folder.record_run(plan.study, plan.collection.id, plan.collection.related_by)
    keep_study(plan.study, plan.folder)


def recorded_plan(study: Study) -> Plan:
    """Plan a study on the collection that it ran on. The present one is read only to say whether it has changed."""
    folder = StudyFolder.of(study)
    snapshots = folder.snapshots(study)
    if not snapshots:
        return make_plan(study)
    inputs = InputResolver(study.folder, folder.resolved_inputs(), as_recorded=True)
    try:
        present = apply_split(read_collection(study, folder=folder), study.split)
    except (BadInput, OSError) as problem:
        log.debug("The collection cannot be read: %s", problem)
        collection = read_recorded_collection(folder.workspace, snapshots[-1], study)
        change = "The collection has changed since the latest run, and cannot be read in full now"
    else:
        if present.id in snapshots:
            return plan_on(present, study, folder, inputs)
        collection = read_recorded_collection(folder.workspace, snapshots[-1], study)
        collection = replace(collection, root=present.root)  # it may have moved as well
        change = _describe_change(collection, present)
    notice = f"{change}. These results are for the collection as it was then."
    log.warning("Note: %s", notice)
    return replace(plan_on(collection, study, folder, inputs), change_notice=notice)


def _describe_change(then: SplitCollection, now: SplitCollection) -> str:
    columns = ["image", "digest", "label", "group"]
    both = then.table[columns].merge(now.table[columns], on="image")
    differs = [both[f"{name}_x"] != both[f"{name}_y"] for name in columns[1:]]
    counts = {
        "added": len(now.table) - len(both),
        "gone": len(then.table) - len(both),
        "edited, relabelled or regrouped": int(np.any(differs, axis=0).sum()),
    }
    changes = [f"{counted(count, 'image')} {what}" for what, count in counts.items() if count]
    if not changes:
        return "The collection's split has changed since the latest run"
    return f"The collection has changed since the latest run ({'; '.join(changes)})"
