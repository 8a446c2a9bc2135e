"""A collection's annotations, from one reader or several, made into one tidy table."""

import dataclasses
import posixpath

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput, name_some
from storage.collection.readers.forms import read_form
from storage.collection.readers.reading import Reading, check_rows
from storage.fs.paths import StoragePath


def read_annotations(source: Source, labelled: bool = True) -> Reading:
    """Read a collection without opening an image. `source` holds absolute paths."""
    if source.path:
        reading = read_form(StoragePath(source.path), source)
    else:
        parts = {part: getattr(source, part) for part in ("train", "val", "test") if getattr(source, part)}
        reading = _join({part: read_form(StoragePath(path), source) for part, path in parts.items()}, source)
    origin = StoragePath(source.path or source.train or "")
    check_rows(len(reading.table), origin)
    table = _tidy(reading.table, origin)
    if labelled and (table["label"] == "").all():
        raise BadInput(
            f"{origin} has no labels. A study needs a class for each image; `predict` takes it as it is."
        )
    root = StoragePath(source.images_root) if source.images_root else reading.root
    table["image"], root = _relative(table["image"], root, moved=source.images_root is not None)
    return dataclasses.replace(
        reading, table=table, root=root, notes=reading.notes + _case_notes(table["label"])
    )


def _join(parts: dict[str, Reading], source: Source) -> Reading:
    """Join a published split's parts, with their images under one root."""
    roots = {part: reading.root.url for part, reading in parts.items()}
    shared = posixpath.commonprefix([f"{root}/" for root in roots.values()]).rpartition("/")[0]
    tables = []
    for part, reading in parts.items():
        prefix = "" if source.images_root else f"{roots[part]}/"[len(shared) + 1 :]
        images = reading.table["image"].astype(str)
        absolute = images.str.contains(r"^/|://|^$")
        tables.append(reading.table.assign(image=images.where(absolute, prefix + images), split=part))
    first = parts["train"]
    read_as = f"{first.read_as}, in {' and '.join(parts)} parts"
    return Reading(
        pd.concat(tables, ignore_index=True).fillna(""), StoragePath(shared or "/"), read_as, first.columns
    )


def _tidy(table: pd.DataFrame, origin: StoragePath) -> pd.DataFrame:
    table = table.assign(label=table.get("label", ""), group=table.get("group", ""))
    table = pd.DataFrame({name: column.astype(str).str.strip() for name, column in table.items()})
    table = table[(table["image"] != "") | (table["label"] != "")].reset_index(drop=True)
    if table.empty:
        raise BadInput(f"{origin} lists no images.")
    for name in ("image", "label", "group"):
        if (broken := table[name].str.contains(r"[\n\0]")).any():
            value = table[name][broken].iloc[0][:80]
            raise BadInput(f"{origin}: the {name} {value!r} spans lines. Look for a stray quotation mark.")
    spellings = sorted(table["group"].unique(), reverse=True)
    usual = {group.casefold(): group for group in spellings}
    if len(usual) < len(spellings):
        table["group"] = table["group"].map({group: usual[group.casefold()] for group in spellings})
    images = table["image"].str.replace("\\", "/", regex=False).str.replace(r"^file://", "", regex=True)
    untidy = images.str.contains(r"(?:^|/)\.\.?/|//") & ~images.str.contains("://", regex=False)
    table["image"] = images.mask(untidy, images[untidy].map(posixpath.normpath)) if untidy.any() else images
    return table


def _relative(images: pd.Series, root: StoragePath, moved: bool) -> tuple[pd.Series, StoragePath]:
    """Make absolute paths relative, so that moving the collection changes no split."""
    images = images.str.removeprefix(f"{root.url}/")
    named = images[images != ""]
    if len(named) and named.str.match(r"/|[A-Za-z]:/").all():
        shared = posixpath.commonprefix([named.min(), named.max()]).rpartition("/")[0]
        stays = named.str.startswith("/").all() and not moved
        return images.str.removeprefix(f"{shared}/"), StoragePath(shared or "/") if stays else root
    return images, root


def _case_notes(labels: pd.Series) -> tuple[str, ...]:
    distinct = pd.Series(sorted(labels.unique()))
    alike = distinct[distinct.str.casefold().duplicated(keep=False)]
    if alike.empty:
        return ()
    return (f"Labels that differ only in case are kept as separate classes: {name_some(alike, 10)}.",)
