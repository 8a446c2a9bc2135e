"""`study-as-run.yaml`: a study with all that a colleague needs in order to repeat it."""

import statistics
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import yaml

from orchestrator.planning.kept_split import kept_split_file
from orchestrator.planning.state import StudyState
from search_spaces.config.keys import last_part, merge, without_sections
from search_spaces.config.references import FILE, resolved_args, with_references
from search_spaces.config.study import Source, Study
from search_spaces.hashing import digest
from storage.fs.paths import StoragePath, resolve_path

HEADER = """\
# The study that last ran here, with its overrides applied and its paths in full. The next run replaces this file.
# To repeat it, run this file with another --workspace.
"""
FILE_KEYS = ("use", "weights", "name")


def keep_study(state: StudyState) -> None:
    """Write the study into its own folder, and at the workspace's root."""
    study, folder = state.plan.study, state.plan.folder
    additions = {"split": {"extend": kept_split_file(study, folder).url}, "as_run": _choices_of(state)}
    _write_copy(study, additions, folder.study_as_run, "../..")
    _write_copy(study, additions, folder.workspace.study_as_run, ".")


def _choices_of(state: StudyState) -> dict[str, Any]:
    """Gather the threads of the trials that have finished on a CPU, and the searches' candidates."""
    results = {trial.id: state.trials.results.get(trial.id) for trial in state.all_trials()}
    threads = {
        name: each.hardware.threads
        for name, each in results.items()
        if each and each.hardware.device == "cpu"
    }
    usual = statistics.mode(threads.values()) if threads else state.plan.study.as_run.threads
    choices = {
        "threads": usual,
        "other_threads": {name: count for name, count in threads.items() if count != usual},
        "candidates": {search.id: asdict(search.record) for search in state.searches() if search.candidates},
    }
    return {key: value for key, value in choices.items() if value}


def _write_copy(study: Study, additions: dict[str, Any], file: StoragePath, way_to_workspace: str) -> None:
    """Write the study, and beside it the user's own code. The tracking server may hold a password, and is left out."""
    document = without_sections(study.document, ["name", "workspace", "tracking_uri", "as_run"])
    document = _with_full_paths(document, "", study.folder, file.parent)
    document["collection"] |= _paths_of(study.collection)
    for name, source in study.tests.items():
        written = document["tests"][name]
        document["tests"][name] = (written if isinstance(written, dict) else {}) | _paths_of(source)
    document = merge(document, additions)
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
