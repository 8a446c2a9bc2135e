"""Recognising a collection's form."""

import re
from collections.abc import Callable

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.benchmarks import SOLUTION_FILE, read_imagenet, read_list, read_nabirds
from storage.collection.readers.beside import UNREAD_ENDINGS
from storage.collection.readers.camtrap_dp import read_camtrap_dp
from storage.collection.readers.coco import read_coco
from storage.collection.readers.columns import USUAL_HEADERS
from storage.collection.readers.darwin_core import read_darwin_core
from storage.collection.readers.folders import read_folders
from storage.collection.readers.label_files import read_folder
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.manifest import read_manifest
from storage.collection.readers.other_tools import describe_unread
from storage.collection.readers.proposals import Proposal, UnclearReading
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
    "camtrap_dp": read_camtrap_dp,
}
# Each form that a set of files gives away. Any one of the files stands for the whole.
MARKER_FILES = [
    ("nabirds", {"images.txt", "image_class_labels.txt"}),
    ("imagenet", {SOLUTION_FILE}),
    ("darwin_core", {"occurrence.txt", "multimedia.txt"}),
    ("darwin_core", {"meta.xml"}),
    ("camtrap_dp", {"media.csv", "observations.csv", "deployments.csv"}),
    ("camtrap_dp", {"media.csv", "observations.csv", "datapackage.json"}),
    ("camtrap_dp", {"multimedia.csv", "observations.csv", "deployments.csv"}),
    ("camtrap_dp", {"datapackage.json"}),
]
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
    for form, names in MARKER_FILES:
        if path.name in names and all((path.parent / name).exists() for name in names):
            return form
    form = FORM_BY_ENDING.get(path.ending, "")
    if path.ending in UNREAD_ENDINGS:
        raise BadInput(describe_unread(path, is_one_of_many=False))
    if not form:
        endings = ", ".join(f".{ending}" for ending in FORM_BY_ENDING)
        raise UnclearReading(
            f"{path} is no known form of collection.",
            [Proposal({"form": form}) for form in ("manifest", "coco", "list")],
            f"The known ones are a folder, and {endings}.",
        )
    return "manifest" if form == "list" and _is_table(path, source) else form


def _is_table(path: StoragePath, source: Source) -> bool:
    """Tell a manifest that was saved as .txt from a list: by its image column's header, or by a comma after a path."""
    with path.open() as file:
        start = file.read(4096).decode("utf-8-sig", errors="replace")
    cells = re.split(f"[{DELIMITERS}\r\n]", start)
    wanted = {*USUAL_HEADERS["image"].split(), header_key(source.columns.image or "image")}
    first_cell, *others = re.split("[,;\t]", start.partition("\n")[0])
    starts_with_a_path = bool(others and is_image_name(first_cell))
    return starts_with_a_path or any(header_key(cell) in wanted for cell in cells)


def _read_folder(folder: StoragePath, source: Source) -> Annotations:
    """Read a folder by its marker files, else by its label files and the names of its folders."""
    forms = marked_forms(folder)
    if len(forms) > 1:
        raise UnclearReading(
            f"{folder} could be read as {' or '.join(forms)}.", [Proposal({"form": form}) for form in forms]
        )
    if forms:
        return READERS[forms[0]](folder, source)
    return read_folders(folder, source) if source.level else read_folder(folder, source, read_form)


def marked_forms(folder: StoragePath) -> list[str]:
    """Name the forms whose marker files a folder has."""
    names = set(folder.names())
    return sorted(
        {form for form, marker_files in MARKER_FILES if marker_files <= names and _is_really(form, folder)}
    )


def _is_really(form: str, folder: StoragePath) -> bool:
    """Other programs write a `meta.xml` or a `datapackage.json` too."""
    if form == "darwin_core" and not (folder / "occurrence.txt").exists():
        return b"/dwc/" in (folder / "meta.xml").read()
    if (
        form == "camtrap_dp"
        and not (folder / "deployments.csv").exists()
        and not (folder / "media.csv").exists()
    ):
        return b'"observations"' in (folder / "datapackage.json").read()
    return True
