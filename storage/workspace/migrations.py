"""Opening what earlier releases stored. Reading changes nothing, so that a read-only workspace opens too."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import yaml

from search_spaces.config.keys import as_text, flatten, last_part, merge, nest, within, without_sections
from search_spaces.config.settings import Settings
from search_spaces.config.study import Study
from search_spaces.config.yaml_text import parse_yaml
from search_spaces.hashing import fingerprint
from search_spaces.methods import ADAPTER
from storage.fs.links import Link
from storage.fs.outputs import real_path
from storage.fs.paths import DamagedFile, StoragePath, decode_text, resolve_path, user_cache
from storage.fs.records import read_record, write_record
from storage.fs.tables import read_parquet
from storage.workspace.layout import FIT_RECORD_FILE, STUDY_AS_RUN, Workspace
from storage.workspace.records import (
    CollectionRecord,
    FitRecord,
    PlanRecord,
    ResolvedInputs,
    RunRecord,
    SearchProgress,
    SearchRecord,
    Snapshot,
    StudyRecord,
)

# Up to release 0.3, a workspace kept the records of one study, at its root.
ROOT_STUDY_FILES = ("report/results.csv", "report/searches.csv", "inputs.json", "cells.json")
# And a default was dropped beside any of these keys, or methods of a recipe.
CROP_KEYS = ("augment.area", "augment.aspect", "augment.padding", "augment.whole")
DROPPED_BY = {
    "augment.area": CROP_KEYS,
    "augment.whole": CROP_KEYS,
    "schedule": ("schedule",),
    "select": ("patience", "min_updates"),
    "loss": ("reweight_from", "classifier_stage", "def loss", "def sample"),
    "warmup": ("reference_batch",),
    "init": ("def classifier",),
    "layer_decay": ("def parameter_groups",),
}


def root_study(workspace: Workspace) -> StudyRecord | None:
    """Describe the study whose records lie at the workspace's root. Releases 0.1 and 0.2 did not note its name."""
    run = read_record(workspace.path / "cells.json", RunRecord)
    if run is None:
        return None
    name = ""
    with suppress(FileNotFoundError, DamagedFile), workspace.study_as_run.parsing() as stream:
        name = str(yaml.safe_load(stream)["name"])
    collections = sorted((workspace.path / "collections").names(), key=lambda name: name == run.collection)
    return StudyRecord(name=name, snapshots=tuple(Snapshot(name) for name in collections))


def move_root_study(workspace: Workspace, folder: StoragePath, record: StudyRecord) -> None:
    """Give those records a folder. Nothing is removed until the folder is whole."""
    for name in ROOT_STUDY_FILES:
        if (workspace.path / name).exists():
            (folder / name).write((workspace.path / name).read())
    for cached in cached_origins(workspace):
        cached.copy_into(workspace.origins)
    write_record(folder / "study.json", record)
    for name in ("cells.json", "inputs.json"):
        (workspace.path / name).remove()


def cached_origins(workspace: Workspace) -> list[StoragePath]:
    """Name the folder in the user's cache where `predict` noted its images' groups, for a workspace of that time."""
    folder = StoragePath(str(user_cache() / "origins"))
    return [folder] if (workspace.path / "cells.json").exists() and folder.exists() else []


def with_cached_notes(table: pd.DataFrame, predictions: StoragePath) -> pd.DataFrame:
    """Fill in the columns of a file of predictions of release 0.3, which kept them in the user's cache."""
    stem = f"{user_cache()}/outputs/{fingerprint(real_path(predictions).url)}"
    if (table["promise"] != "").any() or not (inputs := StoragePath(f"{stem}-inputs.json").read_json()):
        return table
    made_from = {
        "roots": [{"absolute": root} for root in inputs["roots"]],
        "options": {"min_confidence": inputs["min_confidence"]},
        **{key: {"absolute": inputs[key]} for key in ("model", "detections") if inputs[key]},
    }
    table = table.assign(promise=str(inputs["precision"]), made_from=json.dumps(made_from))
    with suppress(OSError):
        frames = read_parquet(StoragePath(f"{stem}-frames.parquet")).rename(columns={"burst": "event"})
        rows = frames.set_index("image").reindex(table["image"]).fillna("").set_axis(table.index)
        return table.assign(**rows[["event", "time", "camera", "media_id"]])
    return table


def collection_record_of(study: Study) -> CollectionRecord:
    """Let a study's settings stand for `collection.json`, which release 0.1 did not write."""
    return CollectionRecord(
        images_root=study.collection.images_root or study.collection.location,
        read_as="the workspace recorded it",
        notes=(),
        has_own_split=False,
        split=replace(study.split, scope=study.split.scope or "class"),
    )


def defaults_as_they_ran(
    recorded: Mapping[str, Any], settings: Settings, written: Mapping[str, Any], own_hooks: tuple[str, ...]
) -> dict[str, Any]:
    """Give a cell the `training` defaults that it had up to release 0.3, so that its results are still found.

    Those were recorded as whole recipes, of which the written optimizer and rate chose one.
    """
    keys = flatten(written)
    if settings.method == ADAPTER.name:
        recipe = {"loss": "logit_adjusted", **recorded.get(ADAPTER.name, {})}
    else:
        choice = keys.get("optimizer") or ("own rate" if "lr" in keys else "untuned")
        recipe = recorded.get(choice) or recorded.get(settings.training.optimizer, {})
    given = [key for key, value in keys.items() if value is not None] + [f"def {hook}" for hook in own_hooks]
    dropped = [
        default
        for default, causes in DROPPED_BY.items()
        if any(within(key, cause) for key in given for cause in causes)
    ]
    dropped += ["init"] * (settings.training.classifier == "cosine" and recipe.get("init") == "zero")
    return merge({}, *(nest(key, value) for key, value in without_sections(flatten(recipe), dropped).items()))


def files_of_report(report: StoragePath) -> list[str]:
    """List the files of a report of release 0.1, which has no checksums, by the links on its page."""
    page = report / "index.html"
    text = page.read().decode(errors="replace") if page.exists() else ""
    return re.findall(r'href="((?:figures|tables)/[\w-]+\.\w+)"', text)


def read_fit_record(study_file: StoragePath) -> FitRecord:
    """Read `fit.json`. What earlier releases left out of it follows from the study that `fit` wrote beside it."""
    folder = study_file.parent
    record = read_record(folder / FIT_RECORD_FILE, FitRecord) or _fit_record_of(study_file)
    text = decode_text(study_file.read(), study_file) if study_file.exists() else ""
    if record.workspace or fingerprint(text) not in record.studies:
        return record
    document = parse_yaml(text, str(study_file))[0]
    keys = flatten(document)
    written = keys.get("collection") or keys.get("collection.path") or keys["collection.train"]
    # Its collection has kept its place beside the workspace, and the record says where that was.
    way_back = Link.to(folder.url, StoragePath(resolve_path(written, folder.url))).relative
    has_moved = way_back and not os.path.isabs(written)
    return replace(
        record,
        workspace=resolve_path(way_back, record.collection) if way_back and has_moved else folder.url,
        gainful={step: keys for step, keys in document["experiments"].items() if step != "probe"},
    )


def _fit_record_of(study_file: StoragePath) -> FitRecord:
    """Read `fit`'s options from its study, as release 0.2 kept them: under a line with the rest's fingerprint."""
    text = decode_text(study_file.read(), study_file) if study_file.exists() else ""
    first_line, _, body = text.partition("\n")
    if f"({fingerprint(body)})" not in first_line:
        return FitRecord()
    document = parse_yaml(body, str(study_file))[0]
    keys = flatten(document)
    location = (
        keys.pop("collection", None) or keys.pop("collection.path", None) or keys.pop("collection.train")
    )
    options = without_sections(keys, ["name", "workspace", "experiments", "split.source"])
    its_own = [("collection.duplicates", "copies-found-by-fit.csv"), ("split.scope", "class")]
    return FitRecord(
        collection=resolve_path(location, study_file.parent.url),
        options={key: value for key, value in options.items() if (key, value) not in its_own},
        methods=tuple(document["experiments"]),
        studies=(fingerprint(text),),
    )


def search_behind(workspace: Workspace, progress: SearchProgress) -> SearchRecord:
    """Find the record of a search in `cells.json`. Up to release 0.3, that had its candidates' values and no id."""
    if progress.id:
        return workspace.search(progress.id)
    for name in (workspace.path / "searches").names() if progress.places else ():
        with suppress(DamagedFile):
            record = workspace.search(name.removesuffix(".json"))
            places = {
                " ".join(f"{last_part(key)}={as_text(value)}" for key, value in each.items())
                for each in record.candidates
            }
            if places >= set(progress.places):
                return replace(record, continues=(name.removesuffix(".json"),))
    return SearchRecord()


def plans_as_they_ran(
    workspace: Workspace, study: Study, collection: str, inputs: ResolvedInputs
) -> tuple[PlanRecord, ...]:
    """Give what a run of release 0.3 may have been planned from: the study as it stands, or the copy that it left."""
    plan = PlanRecord.of(study, collection, inputs)
    with suppress(DamagedFile), workspace.study_as_run.parsing() as stream:
        document = parse_yaml(stream.read().decode(), STUDY_AS_RUN)[0]
        copy = json.dumps(document).replace('"own-code/', f'"{workspace.path.url}/own-code/')
        return replace(plan, study=copy), plan
    return (plan,)
