"""Recognising a collection's form from its path."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.coco import read_coco
from storage.collection.readers.darwin_core import read_darwin_core
from storage.collection.readers.folders import CLUTTER, read_folders
from storage.collection.readers.imagenet import SOLUTION_FILE, read_imagenet
from storage.collection.readers.lists import read_list
from storage.collection.readers.manifest import USUAL_HEADERS, read_manifest
from storage.collection.readers.nabirds import read_nabirds
from storage.collection.readers.sheets import DELIMITERS, header_key
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath

READERS: dict[str, Callable[[StoragePath, Source], Annotations]] = {
    "folders": read_folders,
    "manifest": read_manifest,
    "macaulay": read_manifest,
    "nabirds": read_nabirds,
    "coco": read_coco,
    "list": read_list,
    "imagenet": read_imagenet,
    "darwin_core": read_darwin_core,
}
MARKER_FILES = {
    "nabirds": {"images.txt", "image_class_labels.txt"},
    "imagenet": {SOLUTION_FILE},
    "darwin_core": {"occurrence.txt", "multimedia.txt"},
}
FORM_BY_ENDING = dict.fromkeys(["csv", "tsv", "parquet", "pq", "jsonl", "ndjson", "xlsx"], "manifest")
FORM_BY_ENDING |= {"json": "coco", "txt": "list", "zip": "darwin_core"}


def read_form(path: StoragePath, source: Source) -> Annotations:
    """Read a file or a folder as the form that `source` names, or else the one that it looks like."""
    kind = path.kind()
    if kind is None:
        raise BadInput(f"The collection {path} does not exist. Give a folder of images, or a manifest.")
    if source.form in ("manifest", "macaulay", "coco", "list") and kind == "directory":
        raise BadInput(f"{path} is a folder, and collection.form {source.form} needs a file.")
    if source.form:
        return READERS[source.form](path, source)
    if kind == "directory":
        return _read_folder(path, source)
    return READERS[_form_of_file(path, source)](path, source)


def _form_of_file(path: StoragePath, source: Source) -> str:
    for form, names in MARKER_FILES.items():
        if path.name in names and all((path.parent / name).exists() for name in names):
            return form
    form = FORM_BY_ENDING.get(path.ending, "")
    if not form:
        endings = ", ".join(f".{ending}" for ending in FORM_BY_ENDING)
        raise BadInput(
            f"{path} is no known form of collection. Use a folder or {endings}, or set collection.form."
        )
    return "manifest" if form == "list" and _has_header(path, source) else form


def _has_header(path: StoragePath, source: Source) -> bool:
    """Tell a manifest that was saved as .txt from a list, by the header of its image column."""
    with path.open() as file:
        start = file.read(4096).decode("utf-8-sig", errors="replace")
    cells = re.split(f"[{DELIMITERS}\r\n]", start)
    wanted = {*USUAL_HEADERS["image"].split(), header_key(source.columns.image or "image")}
    return any(header_key(cell) in wanted for cell in cells)


def _read_folder(folder: StoragePath, source: Source) -> Annotations:
    """Read a folder by its marker files, else by its class folders, else from its one annotation file."""
    names = [name for name in folder.names() if not CLUTTER.search(name)]
    forms = [form for form, marker_files in MARKER_FILES.items() if marker_files <= set(names)]
    if len(forms) > 1:
        raise BadInput(f"{folder} could be read as {' or '.join(forms)}. Set collection.form to one of them.")
    if forms:
        return READERS[forms[0]](folder, source)

    files = [folder / name for name in names if not name.lower().startswith(("readme", "licen"))]
    annotation_files = [file for file in files if file.ending in FORM_BY_ENDING]
    if not annotation_files:
        return read_folders(folder, source)
    with suppress(BadInput):
        annotations = read_folders(folder, source)
        if len(set(annotations.table["label"]) - {""}) > 1:
            return replace(annotations, notes=_notes_on_unread(annotation_files))
    if len(annotation_files) > 1:
        choices = " or ".join(file.name for file in annotation_files[:8])
        raise BadInput(
            f"{folder} has no class folders, and could be read from {choices}. "
            "Give one as collection.path, or several as collection.train, val and test."
        )
    return read_form(annotation_files[0], source)


def _notes_on_unread(files: list[StoragePath]) -> tuple[str, ...]:
    manifests = [file.name for file in files if FORM_BY_ENDING[file.ending] == "manifest"]
    if not manifests:
        return ()
    return (
        f"{', '.join(manifests)} in it was not read. If it has groups, give that file as the collection.",
    )
