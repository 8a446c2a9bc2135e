"""From what the user named to a study and a split collection, with every path resolved once, on the driver."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from orchestrator.console import progress_bar
from search_spaces.config.study import Columns, Source, Study, StudySettings
from search_spaces.config.study_file import parse_header, parse_overrides, parse_study
from search_spaces.config.yaml_text import MAX_BYTES, TOO_LARGE
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.splits.split import split_collection
from storage.collection.annotations import read_annotations
from storage.collection.loading import Collection, load_collection
from storage.fs.paths import StoragePath, decode_text, resolve_path, user_cache

Overrides = Mapping[str, Any] | Sequence[str] | None


def load_study(path: Any, workspace: Any = None, overrides: Overrides = None) -> Study:
    """Read and check a study file. `overrides` are as for `--set`: a mapping, or `key=value` texts."""
    file = StoragePath(resolve_path(str(path)))
    if file.kind() != "file":
        inside = [name for name in file.names() if name.endswith((".yaml", ".yml"))]
        hint = f"Did you mean {file / inside[0]}?" if inside else "`longtail init COLLECTION` writes one."
        raise BadInput(f"There is no study file {file}. {hint}")
    with file.open() as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} {TOO_LARGE}.")
    values = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides or [])
    study = parse_study(decode_text(data, file), str(path), file.name.rpartition(".")[0] or file.name, values)
    folder = file.parent.url
    default = "runs/" + (re.sub(r"[^\w .-]+", "_", study.name).strip(" .")[:60] or "study")
    place = resolve_path(str(workspace)) if workspace else resolve_path(study.workspace or default, folder)
    return replace(study, workspace=place, folder=folder, **_located(study, folder))


def load_options(
    collection: str, overrides: Sequence[str], flags: Mapping[str, Any] | None = None
) -> StudySettings:
    """Check the options of a command that takes a collection and no study."""
    given = {key: value for key, value in (flags or {}).items() if value is not None} | parse_overrides(
        overrides
    )
    parted = "collection.val" in given or "collection.test" in given
    header = parse_header({"collection.train" if parted else "collection.path": collection} | given)
    return replace(header, **_located(header, "."))


def _located(header: StudySettings, folder: str) -> dict[str, Any]:
    source, split = header.collection, header.split
    keys = [key for key in ("path", "train", "val", "test", "images_root") if getattr(source, key)]
    paths: dict[str, Any] = {key: resolve_path(getattr(source, key), folder) for key in keys}
    extend = resolve_path(split.extend, folder) if split.extend else None
    return {"collection": replace(source, **paths), "split": replace(split, extend=extend)}


def open_collection(
    header: StudySettings, annotations_only: bool = False, cache: StoragePath | None = None
) -> tuple[Collection, pd.DataFrame]:
    """Read, check and split a collection. Digests are kept in `cache`, or else for this user."""
    source, earlier = header.collection, None
    if header.split.extend:
        if not StoragePath(header.split.extend).exists():
            raise BadInput(f"split.extend: there is no file {header.split.extend}.")
        columns = Columns(image="image", label="label", split="split")
        earlier = read_annotations(Source(path=header.split.extend, form="manifest", columns=columns)).table
    caches = [StoragePath(str(user_cache())) / f"digests/{fingerprint(source.path or source.train)}.parquet"]
    # A new copy of a held-out image must not displace it.
    keep = None if earlier is None else earlier["image"]
    with progress_bar("Checking images") as progress:
        collection = load_collection(
            source,
            annotations_only=annotations_only,
            caches=[cache / "digests.parquet", *caches] if cache else caches,
            keep=keep,
            progress=progress,
        )
    return collection, split_collection(collection.table, header.split, earlier)
