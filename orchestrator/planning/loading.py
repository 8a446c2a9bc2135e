"""From what the user named to a study with every path resolved, and back to the keys that a file should have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from search_spaces.config.keys import flatten
from search_spaces.config.study import KEPT_SPLIT_ENDING, Source, Study, StudySettings
from search_spaces.config.study_file import parse_options, parse_overrides, parse_study
from search_spaces.config.yaml_text import MAX_BYTES, TOO_LARGE
from search_spaces.errors import BadInput
from storage.fs.links import relative_if_near
from storage.fs.paths import StoragePath, decode_text, resolve_path

Overrides = Mapping[str, Any] | Sequence[str] | None
AnyStudySettings = TypeVar("AnyStudySettings", bound=StudySettings)


def load_study(path: Any, workspace: Any = None, overrides: Overrides = None) -> Study:
    """Read and check a study file. `overrides` are as for `--set`: a mapping, or `key=value` texts."""
    file = StoragePath(resolve_path(str(path)))
    return study_of_text(_read_study_file(file, str(path)), file, str(path), workspace, overrides)


def study_of_text(
    text: str, file: StoragePath, path: str = "", workspace: Any = None, overrides: Overrides = None
) -> Study:
    """Check the text that a study file has, or will have. `path` is the file as the user named it."""
    default_name = file.name.rpartition(".")[0] or file.name
    study = parse_study(text, path or file.name, default_name, override_values(overrides))
    folder = file.parent.url
    if workspace:
        workspace_url = resolve_path(str(workspace))
    else:
        workspace_url = resolve_path(study.workspace or default_workspace(study.name), folder)
    return with_resolved_paths(
        replace(study, workspace=workspace_url, folder=folder, file=path or file.url, location=file.url),
        folder,
    )


def override_values(overrides: Overrides) -> dict[str, Any]:
    """Give overrides as a mapping, however they were passed."""
    return dict(overrides) if isinstance(overrides, Mapping) else parse_overrides(overrides or [])


def default_workspace(study_name: str) -> str:
    """Name a study's folder under `runs/`, without letting the name lead anywhere else."""
    safe_name = re.sub(r"[^\w .-]+", "_", study_name).strip(" .")[:60]
    return f"runs/{safe_name or 'study'}"


def _read_study_file(file: StoragePath, as_typed: str) -> str:
    if not file.is_file():
        inside = [name for name in file.names() if name.endswith((".yaml", ".yml"))]
        hint = f"Did you mean {file / inside[0]}?" if inside else "`longtail init COLLECTION` writes one."
        raise BadInput(f"There is no study file {file}. {hint}")
    with file.open() as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{as_typed} {TOO_LARGE}.")
    return decode_text(data, file)


def load_options(
    collection: str, overrides: Overrides, flags: Mapping[str, Any] | None = None
) -> StudySettings:
    """Check the options of a command that takes a collection and no study."""
    values = {key: value for key, value in (flags or {}).items() if value is not None}
    values |= override_values(overrides)
    is_in_parts = "collection.val" in values or "collection.test" in values
    collection_key = "collection.train" if is_in_parts else "collection.path"
    return with_resolved_paths(parse_options({collection_key: collection} | values), ".")


def with_resolved_paths(settings: AnyStudySettings, folder: str) -> AnyStudySettings:
    """Make the paths of the collections and the split absolute."""

    def resolved(source: Source) -> Source:
        return replace(source, **source.changed_paths(lambda path: resolve_path(path, folder)))

    extend = resolve_path(settings.split.extend, folder) if settings.split.extend else None
    if extend and extend.endswith(KEPT_SPLIT_ENDING):  # it may have moved along with `study-as-run.yaml`
        ending = extend.split("/")
        nearby = (resolve_path("/".join(ending[-parts:]), folder) for parts in (4, 2, 1))
        extend = next((url for url in nearby if StoragePath(url).exists()), extend)
    return replace(
        settings,
        collection=resolved(settings.collection),
        tests={name: resolved(source) for name, source in settings.tests.items()},
        split=replace(settings.split, extend=extend),
    )


def collection_keys(source: Source, study_file: StoragePath) -> str | dict[str, Any]:
    """List the `collection` keys that differ from their defaults. A path that is alone needs no key."""
    defaults = flatten(asdict(Source()))
    keys = {key: value for key, value in flatten(asdict(source)).items() if value != defaults[key]}
    keys |= source.changed_paths(lambda path: relative_if_near(path, study_file.parent))
    return keys["path"] if list(keys) == ["path"] else keys
