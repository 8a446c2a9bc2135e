"""Recognising a collection's form from its path."""

import dataclasses
from collections.abc import Callable

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.coco import read_coco
from storage.collection.readers.darwin_core import read_darwin_core
from storage.collection.readers.folders import CLUTTER, read_folders
from storage.collection.readers.imagenet import SOLUTION, read_imagenet
from storage.collection.readers.lists import read_list
from storage.collection.readers.manifest import USUAL, read_manifest
from storage.collection.readers.nabirds import read_nabirds
from storage.collection.readers.reading import Reading
from storage.collection.readers.sheets import DELIMITERS, plain
from storage.fs.paths import StoragePath

READERS: dict[str, Callable[[StoragePath, Source], Reading]] = {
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
    "imagenet": {SOLUTION},
    "darwin_core": {"occurrence.txt", "multimedia.txt"},
}
ENDINGS = dict.fromkeys(["csv", "tsv", "parquet", "pq", "jsonl", "ndjson", "xlsx"], "manifest")
ENDINGS |= {"json": "coco", "txt": "list", "zip": "darwin_core"}


def read_form(place: StoragePath, source: Source) -> Reading:
    """Read a file or a folder as the form that `source` names, or else the one that it looks like."""
    kind = place.kind()
    if kind is None:
        raise BadInput(f"The collection {place} does not exist. Give a folder of images, or a manifest.")
    if source.form in ("manifest", "macaulay", "coco", "list") and kind == "directory":
        raise BadInput(f"{place} is a folder, and collection.form {source.form} needs a file.")
    if source.form:
        return READERS[source.form](place, source)
    if kind == "directory":
        return _read_folder(place, source)
    return READERS[_form_of_file(place, source)](place, source)


def _form_of_file(place: StoragePath, source: Source) -> str:
    for form, names in MARKER_FILES.items():
        if place.name in names and all((place.parent / name).exists() for name in names):
            return form
    form = ENDINGS.get(_ending(place.name), "")
    if not form:
        endings = ", ".join(f".{ending}" for ending in ENDINGS)
        raise BadInput(
            f"{place} is no known form of collection. Use a folder or {endings}, or set collection.form."
        )
    return "manifest" if form == "list" and _has_header(place, source) else form


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _has_header(place: StoragePath, source: Source) -> bool:
    with place.open() as file:
        cells = file.read(4096).decode("latin-1").translate(str.maketrans(DELIMITERS, "\n" * len(DELIMITERS)))
    wanted = {*USUAL["image"].split(), plain(source.columns.image or "image")}
    return any(plain(cell.removeprefix("ï»¿")) in wanted for cell in cells.splitlines())


def _read_folder(folder: StoragePath, source: Source) -> Reading:
    names = [name for name in folder.names() if not CLUTTER.search(name)]
    forms = [form for form, telltales in MARKER_FILES.items() if telltales <= set(names)]
    if len(forms) > 1:
        raise BadInput(f"{folder} could be read as {' or '.join(forms)}. Set collection.form to one of them.")
    if forms:
        return READERS[forms[0]](folder, source)
    files = [
        name
        for name in names
        if _ending(name) in ENDINGS and not name.lower().startswith(("readme", "licen"))
    ]
    try:
        reading = read_folders(folder, source)
    except BadInput:
        if not files:
            raise
    else:
        if len(set(reading.table["label"]) - {""}) > 1 or not files:
            tables = [name for name in files if ENDINGS[_ending(name)] == "manifest"]
            note = (
                f"{', '.join(tables)} in it was not read. If it has groups, give that file as the collection."
            )
            return dataclasses.replace(reading, notes=(note,) if tables else ())
    if len(files) > 1:
        raise BadInput(
            f"{folder} has no class folders, and could be read from {' or '.join(files[:8])}. "
            "Give one as collection.path, or several as collection.train, val and test."
        )
    return read_form(folder / files[0], source)
