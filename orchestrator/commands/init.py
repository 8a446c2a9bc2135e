"""`longtail init`: a commented study for a collection."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from orchestrator.console import say, show
from orchestrator.loading import load_options, open_collection
from orchestrator.rendering import render
from search_spaces.config.keys import flatten
from search_spaces.config.study import Source, Split, StudySettings
from search_spaces.config.study_file import parse_overrides
from search_spaces.errors import BadInput
from search_spaces.templates.sizes import choose_split, scale_design
from storage.fs.paths import StoragePath, resolve_path

SITE_HEADER = re.compile(r"(?i)site|location|camera|station|deployment")
TEMPLATE_SPLITS = {"tails": {"max_share": 1.0}, "large-batch": {"val": 0}}


def write_study(
    collection: str,
    output: str,
    template: str | None,
    preset: str | None,
    overrides: Sequence[str],
    annotations_only: bool,
) -> None:
    """Write a bundled study, or the paper's design scaled to what the collection can fill."""
    file = StoragePath(resolve_path(output))
    if file.exists():
        raise BadInput(f"{output} exists already, and is left as it is. Name another file with -o.")
    header = load_options(collection, overrides)
    found, _ = open_collection(header, annotations_only or template is not None)
    sites = bool(SITE_HEADER.search(found.columns.get("group", "")))
    split = replace(header.split, scope="collection") if sites else header.split
    split = replace(split, **TEMPLATE_SPLITS.get(template or "", {}))  # type: ignore[arg-type]
    if template == "large-batch" and "split" in found.table:
        split = replace(split, source="given")
    chosen = {
        name: getattr(header.split, name)
        for name in vars(split)
        if f"split.{name}" in parse_overrides(overrides)
    }
    split, design = replace(split, **chosen), None
    if template is None:
        split, pool = choose_split(found.table, split, fixed="test" in chosen or "val" in chosen)
        design = scale_design(pool, cpu=preset == "cpu")
    values = {
        "collection": _source(header, file),
        "split": _split(split, file),
        "sites": sites,
        "cpu": preset == "cpu",
    }
    file.write(render(f"{template or 'scaled'}.yaml.j2", design=design, file=file.name, **values))
    for note in found.notes:
        say(f"Note: {note}")
    if sites:
        say(
            "The groups look like camera sites: each stays on one side for all classes, and whole frames are scored."
        )
    show(f"Wrote {output}. Next: longtail plan {output}")


def _near(path: str, study: StoragePath) -> str:
    """Write a path relative to the study file, if they lie close together."""
    if not (StoragePath(path).local and study.local):
        return path
    relative = os.path.relpath(path, study.parent.url).replace(os.sep, "/")
    return path if relative.count("../") > 2 else relative


def _source(header: StudySettings, study: StoragePath) -> Any:
    defaults = flatten(asdict(Source()))
    given = {
        key: value for key, value in flatten(asdict(header.collection)).items() if value != defaults[key]
    }
    given |= {
        key: _near(given[key], study)
        for key in ("path", "train", "val", "test", "images_root")
        if key in given
    }
    return given["path"] if list(given) == ["path"] else given


def _split(split: Split, study: StoragePath) -> dict[str, Any]:
    defaults = asdict(Split(source="drawn"))
    given = {
        key: value for key, value in asdict(split).items() if value != defaults[key] or key in ("test", "val")
    }
    return given | ({"extend": _near(split.extend, study)} if split.extend else {})
