"""Recording what a plan was made from, and planning again from that record alone."""

import logging
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import yaml

from orchestrator.planning.collection import (
    SplitCollection,
    apply_split,
    read_collection,
    read_recorded_collection,
    record_collection,
)
from orchestrator.planning.further_tests import record_test_sets
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.plan import Plan, make_plan, plan_on
from search_spaces.config.keys import last_part, without_sections
from search_spaces.config.references import FILE, resolved_args, with_references
from search_spaces.config.study import Source, Study
from search_spaces.errors import BadInput
from search_spaces.hashing import digest
from search_spaces.wording import counted
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.study_folder import StudyFolder

HEADER = """\
# The study that last ran here, with its overrides applied and its paths in full. The next run replaces this file.
# To repeat it, run this file with another --workspace.
"""
FILE_KEYS = ("use", "weights", "name")


log = logging.getLogger("longtail.planning")


def keep_study(study: Study, folder: StudyFolder) -> None:
    """Write the study into its own folder, and at the workspace's root."""
    _write_copy(study, folder.study_as_run, "../..")
    _write_copy(study, folder.workspace.study_as_run, ".")


def _write_copy(study: Study, file: StoragePath, way_to_workspace: str) -> None:
    """Write the study, and beside it the user's own code. The tracking server may hold a password, and is left out."""
    document = without_sections(study.document, ["name", "workspace", "tracking_uri"])
    document = _with_full_paths(document, "", study.folder, file.parent)
    document["collection"] |= _paths_of(study.collection)
    for name, source in study.tests.items():
        written = document["tests"][name]
        document["tests"][name] = (written if isinstance(written, dict) else {}) | _paths_of(source)
    if study.split.extend:
        document["split"]["extend"] = study.split.extend
    whole = {
        "name": study.name,
        "workspace": way_to_workspace,
        **{key: value for key, value in document.items() if value != {}},
    }
    file.write(HEADER + yaml.dump(whole, Dumper=_QuotingDumper, sort_keys=False, allow_unicode=True))


def _paths_of(source: Source) -> dict[str, Any]:
    return {
        key: list(path) if isinstance(path, tuple) else path
        for key, path in source.changed_paths(str).items()
    }


class _QuotingDumper(yaml.SafeDumper):
    """A study is YAML 1.2, in which `1e5` is a number. So text that starts like one is quoted."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data[:1].isalpha() else '"')

    def ignore_aliases(self, data: object) -> bool:
        return True


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def _with_full_paths(value: Any, key: str, folder: str, destination: StoragePath) -> Any:
    """Walk through the settings, also those on grids, and follow each one that names a file."""

    def in_full(kind: str, target: str) -> dict[str, str]:
        return {kind: resolve_path(target, folder) if kind == FILE else target}

    if last_part(key) == "args" and isinstance(value, dict):
        return resolved_args(value, in_full)
    if ".args." in key:  # on a grid, or in a search
        names_a_file = last_part(key) == FILE and ".args.file" not in key and isinstance(value, list)
        return (
            [resolve_path(each, folder) for each in value]
            if names_a_file
            else with_references(value, in_full)
        )
    if isinstance(value, dict):
        return {
            name: _with_full_paths(inner, key if name == "choices" else name, folder, destination)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_full_paths(inner, key, folder, destination) for inner in value]
    if not (isinstance(value, str) and last_part(key) in FILE_KEYS):
        return value
    file, _, name = value.rpartition(":")
    if file.endswith(".py") and (path := StoragePath(resolve_path(file, folder))).is_file():
        copy = f"own-code/{digest(path.read())[:8]}/{PurePath(file).name}"
        (destination / copy).write(path.read())
        return f"{copy}:{name}"
    is_named = value in ("pretrained", "random") or value.startswith(("hf-hub:", "hf_hub:"))
    path = StoragePath(resolve_path("" if is_named else value.removeprefix("local-dir:"), folder))
    return path.url if not is_named and path.exists() else value


def record_plan(plan: Plan) -> None:
    """Write down what the plan was made from, so that its results outlive the photographs."""
    record_collection(plan.collection, plan.workspace)
    tests = record_test_sets(plan.test_sets, plan.workspace)
    inputs = plan.inputs.to_record()
    plan.folder.write_resolved_inputs(replace(inputs, tests=inputs.tests | tests))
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
