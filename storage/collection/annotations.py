"""A collection's annotations, from one reader or several, made into one tidy table."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.forms import read_form
from storage.collection.readers.table import Annotations, check_row_limit
from storage.fs.paths import StoragePath


def read_annotations(source: Source, needs_labels: bool = True) -> Annotations:
    """Read a collection without opening an image. `source` holds absolute paths."""
    annotations = read_form(StoragePath(source.path), source) if source.path else _read_parts(source)
    origin = StoragePath(source.location)
    check_row_limit(len(annotations.table), origin)
    table = _tidy(annotations.table, origin)
    if needs_labels and (table["label"] == "").all():
        raise BadInput(
            f"{origin} has no labels. A study needs a class for each image; `predict` takes it as it is."
        )
    root = StoragePath(source.images_root) if source.images_root else annotations.root
    table["image"], root = _make_relative(table["image"], root, root_is_given=source.images_root is not None)
    notes = annotations.notes + _notes_on_case(table["label"])
    return replace(annotations, table=table, root=root, notes=notes)


def _shared_folder(paths: Sequence[str]) -> str:
    return posixpath.commonprefix(list(paths)).rpartition("/")[0]


def _read_parts(source: Source) -> Annotations:
    """Read and join the files of a published split, with their images under one root."""
    paths = {"train": source.train, "val": source.val, "test": source.test}
    parts = {part: read_form(StoragePath(path), source) for part, path in paths.items() if path}
    shared = _shared_folder([f"{annotations.root.url}/" for annotations in parts.values()])
    tables = []
    for part, annotations in parts.items():
        prefix = "" if source.images_root else f"{annotations.root.url}/".removeprefix(f"{shared}/")
        images = annotations.table["image"].astype(str)
        takes_no_prefix = images.str.contains(r"^/|://|^$")
        tables.append(
            annotations.table.assign(image=images.where(takes_no_prefix, prefix + images), split=part)
        )
    return Annotations(
        table=pd.concat(tables, ignore_index=True).fillna(""),
        root=StoragePath(shared or "/"),
        read_as=f"{parts['train'].read_as}, in {' and '.join(parts)} parts",
        columns=parts["train"].columns,
    )


def _tidy(table: pd.DataFrame, origin: StoragePath) -> pd.DataFrame:
    table = table.assign(label=table.get("label", ""), group=table.get("group", ""))
    table = pd.DataFrame({name: column.astype(str).str.strip() for name, column in table.items()})
    table = table[(table["image"] != "") | (table["label"] != "")].reset_index(drop=True)
    if table.empty:
        raise BadInput(f"{origin} lists no images.")
    for name in ("image", "label", "group"):
        spans_lines = table[name].str.contains(r"[\n\0]")
        if spans_lines.any():
            value = table[name][spans_lines].iloc[0][:80]
            raise BadInput(f"{origin}: the {name} {value!r} spans lines. Look for a stray quotation mark.")
    return table.assign(image=_tidy_paths(table["image"]), group=_unify_case(table["group"]))


def _unify_case(groups: pd.Series) -> pd.Series:
    """Spell groups that differ only in case in one way: the first in sorted order."""
    spellings = sorted(groups.unique(), reverse=True)
    chosen = {group.casefold(): group for group in spellings}
    if len(chosen) == len(spellings):
        return groups
    return groups.map({group: chosen[group.casefold()] for group in spellings})


def _tidy_paths(images: pd.Series) -> pd.Series:
    images = images.str.replace("\\", "/", regex=False).str.replace(r"^file://", "", regex=True)
    has_detours = images.str.contains(r"(?:^|/)\.\.?/|//") & ~images.str.contains("://", regex=False)
    if not has_detours.any():
        return images
    return images.mask(has_detours, images[has_detours].map(posixpath.normpath))


def _make_relative(
    images: pd.Series, root: StoragePath, root_is_given: bool
) -> tuple[pd.Series, StoragePath]:
    """Make absolute paths relative, so that moving the collection changes no split. Return them with their root."""
    images = images.str.removeprefix(f"{root.url}/")
    named = images[images != ""]
    if named.empty or not named.str.match(r"/|[A-Za-z]:/").all():
        return images, root
    shared = _shared_folder([named.min(), named.max()])
    if named.str.startswith("/").all() and not root_is_given:
        root = StoragePath(shared or "/")
    return images.str.removeprefix(f"{shared}/"), root


def _notes_on_case(labels: pd.Series) -> tuple[str, ...]:
    distinct = pd.Series(sorted(labels.unique()))
    alike = distinct[distinct.str.casefold().duplicated(keep=False)]
    if alike.empty:
        return ()
    return (f"Labels that differ only in case are kept as separate classes: {name_some(alike, 10)}.",)
