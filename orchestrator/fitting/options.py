"""The options of `fit`: those that it is given, laid over those that its workspace remembers."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.fitting.steps import STEPS
from orchestrator.planning.loading import Overrides, default_workspace, override_values
from search_spaces.config.keys import as_text, flatten, within, without_sections
from search_spaces.config.study import SOURCE_LIST_KEYS, SOURCE_PATH_KEYS
from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.wording import counted, name_some
from storage.collection.corrections import read_corrections
from storage.fs.links import moved_along
from storage.fs.paths import AnyPath, StoragePath, as_texts, decode_text, resolve_path
from storage.workspace.migrations import read_fit_record
from storage.workspace.records import FitRecord
from trainables.backbones.own_backbone import is_own_network
from trainables.backbones.sources import ModelFolder, find_source
from trainables.inference.origin import find_workspace

log = logging.getLogger("longtail.fit")

STUDY_FILE = "study.yaml"
COPIES_FILE = "copies-found-by-fit.csv"
CORRECTIONS = "collection.corrections"
LIST_KEYS = tuple(f"collection.{key}" for key in SOURCE_LIST_KEYS)
PATH_KEYS = (*(f"collection.{key}" for key in SOURCE_PATH_KEYS), "split.extend")


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """`values` are by dotted key, with every path absolute. `earlier` is what the last fit here wrote down."""

    collection: str
    name: str
    workspace: StoragePath
    values: dict[str, Any]
    earlier: FitRecord
    # The steps behind the model that is exported now, with their experiments. Each export brings it up to date.
    gainful: dict[str, dict[str, Any]]

    def save_corrections(self) -> dict[str, str]:
        """Copy each file of corrections into the workspace, and return the copies' names."""
        saved = {}
        for file in map(StoragePath, self.values.get(CORRECTIONS, [])):
            saved[file.url] = _name_of_copy(file)
            (self.workspace / saved[file.url]).write(file.read())
        return saved

    def check_study_not_edited(self) -> None:
        """Refuse to replace a study that the user has written, or has grown out of ours."""
        file = self.workspace / STUDY_FILE
        if file.exists() and fingerprint(decode_text(file.read(), file)) not in self.earlier.studies:
            raise BadInput(
                f"{file} is not as `fit` wrote it, and is left as it is. Run it with `longtail run`, give "
                "another --workspace, or replace it with --force."
            )


def gather_options(
    collection: AnyPath,
    model: AnyPath | None,
    corrections: AnyPath | Sequence[AnyPath],
    workspace: AnyPath | None,
    overrides: Overrides,
    forget: bool = False,
    output: AnyPath | None = None,
) -> FitOptions:
    """Find the workspace, and add to its remembered options. Corrections add up, and other values are replaced."""
    given = flatten(override_values(overrides)) | ({"model.name": str(model)} if model else {})
    if corrections:
        given[CORRECTIONS] = as_texts(corrections)
    _check_keys(given)
    location = resolve_path(collection)
    name = "fit-" + re.sub(r"\.(csv|tsv|txt|jsonl?|xlsx|parquet)$", "", StoragePath(location).name)
    set_workspace = given.pop("workspace", None)
    chosen = workspace or set_workspace
    folder = StoragePath(resolve_path(chosen)) if chosen else _own_workspace(name, location, output)
    earlier = _read_record(folder)
    if forget or _is_anothers(earlier, location):
        earlier = replace(earlier, options={}, gainful={})
    remembered = _remembered_options(earlier, folder)
    given = _with_absolute_paths(given, ".")
    values = remembered | given
    for key in set(LIST_KEYS) & set(remembered) & set(given):
        values[key] = [path for path in remembered[key] if path not in given[key]] + given[key]
    if added := [f"{key}={as_text(value)}" for key, value in values.items() if value != given.get(key)]:
        log.info("Remembered from the last fit, until --forget: %s", ", ".join(added))
    return FitOptions(
        collection=location,
        name=name[:200],
        workspace=folder,
        values=values,
        earlier=earlier,
        gainful=dict(earlier.gainful or {}),
    )


def _read_record(folder: StoragePath) -> FitRecord:
    """Read the record, with the paths that have moved along with the workspace at their new places."""
    record = read_fit_record(folder / STUDY_FILE)

    def follow(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(follow, value))
        if not (record.workspace and isinstance(value, str) and os.path.isabs(value)):
            return value
        file, mark, name = value.partition(".py:")
        moved = moved_along(f"{file}.py" if mark else file, StoragePath(record.workspace), folder)
        return f"{moved}:{name}" if mark else moved

    options = {key: follow(value) for key, value in record.options.items()}
    # A model's name is no path, or is absolute already. It may be gone, so it is not looked up.
    paths = _with_absolute_paths(without_sections(options, ["model.name"]), folder.url)
    return replace(
        record,
        collection=follow(record.collection),
        options=options | paths,
        saved_corrections={follow(file): copy for file, copy in record.saved_corrections.items()},
    )


def _is_anothers(record: FitRecord, location: str) -> bool:
    """A collection that is no longer where it was has moved here."""
    return record.collection not in ("", location) and StoragePath(record.collection).exists()


def _own_workspace(name: str, location: str, output: AnyPath | None) -> StoragePath:
    """Find the workspace that has fitted this collection, from wherever the command is run. Else start one."""
    model = StoragePath(resolve_path(output)) if output else None
    linked = find_workspace(model)
    here = [StoragePath(resolve_path(".")), *([model.parent] if model else []), StoragePath(location).parent]
    for folder in [
        *([linked.path] if linked else []),
        *(each / default_workspace(name) for each in here if each.local),
    ]:
        if _read_record(folder).collection == location:
            return folder
    usual = StoragePath(resolve_path(default_workspace(name)))
    second = StoragePath(f"{usual.url}-{fingerprint(location)[:6]}")
    return second if second.exists() or _is_anothers(_read_record(usual), location) else usual


def _name_of_copy(file: StoragePath) -> str:
    return f"corrections/{digest(file.read())[:16]}.{file.ending}"


def _remembered_options(record: FitRecord, folder: StoragePath) -> dict[str, Any]:
    """Lose no label when a file of corrections has gone, or the next round's has been saved over it."""
    files = []
    for file in map(StoragePath, record.options.get(CORRECTIONS, [])):
        copy = record.saved_corrections.get(file.url)
        if copy and not (file.is_file() and (_name_of_copy(file) == copy or _revises(file, folder / copy))):
            files.append((folder / copy).url)
        if file.is_file() or not copy:
            files.append(file.url)
    return record.options | {CORRECTIONS: list(dict.fromkeys(files))} if files else record.options


def _revises(file: StoragePath, earlier: StoragePath) -> bool:
    """Tell a file in which decisions were changed or undone from the next round's, which is about other images."""
    now, before = (dict(read_corrections(each)[["image", "label"]].to_numpy()) for each in (file, earlier))
    if not (now.items() <= before.items() or 2 * len(now.keys() & before.keys()) > len(before)):
        return False
    if undone := sorted(before.keys() - now.keys()):
        text = "Note: %s no longer has %s, so these are undone: %s. Its earlier version is %s."
        log.warning(text, file, counted(len(undone), "decision"), name_some(undone, 3), earlier)
    return True


def _check_keys(values: Mapping[str, Any]) -> None:
    for key in values:
        is_other_experiment = within(key, "experiments") and not re.match(
            rf"experiments\.({'|'.join(STEPS)})\.", key
        )
        if key == "method" or is_other_experiment:
            raise BadInput(
                f"--set {key}: fit's experiments are {', '.join(STEPS)}. For others, add to the study that it "
                "writes, and use `longtail run`."
            )


def _with_absolute_paths(values: Mapping[str, Any], start: str) -> dict[str, Any]:
    """Keep the meaning of paths wherever the next fit is started, and in a study file that lies elsewhere."""
    resolved = dict(values)
    for key, value in values.items():
        names_a_file = key in PATH_KEYS or key.endswith(("model.weights", "loss.use", "recipe.use"))
        if key.endswith("model.name") and is_own_network(str(value)):
            resolved[key] = resolve_path(str(value), start)
        elif key.endswith("model.name") and isinstance(source := find_source(str(value), start), ModelFolder):
            resolved[key] = source.path.url
        elif key in LIST_KEYS:
            files = value if isinstance(value, list | tuple) else [value]
            resolved[key] = [resolve_path(str(file), start) for file in files if file]
        elif names_a_file and value not in (None, "pretrained", "random"):
            resolved[key] = resolve_path(str(value), start)
    return resolved
