"""The workspace's copy of the study that ran, from which a colleague can repeat it."""

from pathlib import PurePath
from typing import Any

import yaml

from search_spaces.config.keys import last_part, without_sections
from search_spaces.config.study import Study
from search_spaces.hashing import digest
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.study_folder import StudyFolder

HEADER = """\
# The study that last ran here, with its overrides applied and its paths in full. The next run replaces this file.
# To repeat it, run this file with another --workspace.
"""
FILE_KEYS = ("use", "weights", "name")


def keep_study(study: Study, folder: StudyFolder) -> None:
    """Write the study into its own folder, and at the workspace's root."""
    _write_copy(study, folder.study_as_run, "../..")
    _write_copy(study, folder.workspace.study_as_run, ".")


def _write_copy(study: Study, file: StoragePath, way_to_workspace: str) -> None:
    """Write the study, and beside it the user's own code. The tracking server may hold a password, and is left out."""
    document = without_sections(study.document, ["name", "workspace", "tracking_uri"])
    paths = study.collection.changed_paths(lambda path: path)
    document = _with_full_paths(document, "", study.folder, file.parent)
    document["collection"] |= {
        key: list(path) if isinstance(path, tuple) else path for key, path in paths.items()
    }
    if study.split.extend:
        document["split"]["extend"] = study.split.extend
    whole = {
        "name": study.name,
        "workspace": way_to_workspace,
        **{key: value for key, value in document.items() if value != {}},
    }
    file.write(HEADER + yaml.dump(whole, Dumper=_QuotingDumper, sort_keys=False, allow_unicode=True))


class _QuotingDumper(yaml.SafeDumper):
    """A study is YAML 1.2, in which `1e5` is a number. So text that starts like one is quoted."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data[:1].isalpha() else '"')

    def ignore_aliases(self, data: object) -> bool:
        return True


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def _with_full_paths(value: Any, key: str, folder: str, destination: StoragePath) -> Any:
    """Walk through the settings, also those on grids, and follow each one that names a file."""
    if isinstance(value, dict):
        return {
            name: inner
            if name == "args"
            else _with_full_paths(inner, key if name == "choices" else name, folder, destination)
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
