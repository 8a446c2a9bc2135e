"""A collection's annotations, from one reader or several, made into one tidy table."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.related.named import names_sites
from storage.collection.bursts import name_bursts, notes_on_times, with_dates_settled
from storage.collection.corrections import Corrected, apply_corrections
from storage.collection.detections import leave_out_non_animals, with_detected_boxes
from storage.collection.read_summary import MOST_DOUBTFUL, describe_skipped
from storage.collection.readers.folders import EXCLUDED
from storage.collection.readers.forms import read_form
from storage.collection.readers.listing import is_excluded, is_image_name, list_images, listing_once
from storage.collection.readers.locating import sample_of
from storage.collection.readers.proposals import UnclearReading
from storage.collection.readers.table import (
    HINT,
    OTHER_GROUP,
    RANKS,
    Annotations,
    check_row_limit,
    join_parts,
    shared_folder,
)
from storage.collection.related import groups_from_paths
from storage.collection.samples import BOX, sample_names, split_sample_name
from storage.collection.spelling import spelling_notes, unify_groups, unify_labels
from storage.collection.taxonomy import own_taxonomy, read_taxonomy
from storage.fs.paths import StoragePath
from storage.fs.tables import may_contain


def groups_are_sites(columns: Mapping[str, str]) -> bool:
    """Say whether the groups look like camera sites, going by the header of their column."""
    return names_sites(columns.get("group", ""))


def read_annotations(
    source: Source, needs_labels: bool = True, origins: Sequence[StoragePath] = ()
) -> Annotations:
    """Read a collection without opening an image. `source` holds absolute paths.

    The table has a row for each sample, whose `image` names its box too. It always has `label`, `group`, `burst`
    and `reason`. `origins` are folders that know where the images which corrections add were taken.
    """
    with listing_once():
        try:
            return _read(source, needs_labels, origins)
        except UnclearReading as unclear:
            # A table may be checked before its images have been fetched.
            folder = StoragePath(source.images_root or source.location).folder()
            has_images = not folder.on_the_web and any(map(is_image_name, list_images(folder)))
            raise unclear.with_advice(
                source, partial(_reads_well, needs_labels=needs_labels, has_images=has_images)
            ) from None


def _reads_well(source: Source, needs_labels: bool, has_images: bool, may_ask_again: bool = True) -> bool:
    """Try settings: they must give two classes, and label most of the rows once, with files that are there."""
    try:
        annotations = _read(replace(source, corrections=()), needs_labels, ())
    except UnclearReading as unclear:  # such as the labels' column, once that of the images is named
        others = [
            each for each in unclear.proposals if any(key.startswith("columns.") for key in each.settings)
        ]
        return may_ask_again and any(
            _reads_well(each.applied_to(source), needs_labels, has_images, False) for each in others
        )
    except BadInput:
        return False
    table = annotations.table
    if needs_labels:
        labelled = table[(table["label"] != "") & (table["reason"] == "")]
        usable = labelled.drop_duplicates(["image", "label"]).drop_duplicates("image", keep=False)
        if usable["label"].nunique() < 2 or len(usable) < (1 - MOST_DOUBTFUL) * table["image"].nunique():
            return False
        table = usable
    files = [annotations.root / split_sample_name(image)[0] for image in sample_of(table["image"])]
    found = sum(file.on_the_web or ("\0" not in file.url and file.is_file()) for file in files)
    return 2 * found > len(files) or (not has_images and bool(files) and is_image_name(files[0].name))


def _read(source: Source, needs_labels: bool, origins: Sequence[StoragePath]) -> Annotations:
    annotations = read_form(StoragePath(source.path), source) if source.path else _read_parts(source)
    origin = StoragePath(source.location)
    check_row_limit(len(annotations.table), origin)
    root = StoragePath(source.images_root) if source.images_root else annotations.root
    table = _tidy(annotations, source, root)
    table["image"], root = _make_relative(table["image"], root, root_is_given=source.images_root is not None)
    table["reason"] = table["reason"].mask(is_excluded(table["image"], source.listed("exclude")), EXCLUDED)
    has_sites = groups_are_sites(annotations.columns)
    table = _with_boxes(table, source, root, has_sites)
    table["image"] = sample_names(table["image"], table.pop("box"))
    corrected = (
        apply_corrections(table, root, source, origins) if source.correction_files else Corrected(table)
    )
    table = corrected.table
    if "time" in table:
        table["time"] = with_dates_settled(table["time"], table["image"], root)
    table, columns = _with_groups(table, annotations.columns, source)
    # Whatever the user says, the boxes of one frame stay together.
    wants_bursts = source.columns.group != "none" or source.columns.burst or not needs_labels
    table["burst"] = name_bursts(
        table if wants_bursts else table[["image", "group"]], groups_are_sites(columns)
    )
    if needs_labels and (table["label"] == "").all():
        raise BadInput(
            f"{origin} has no labels. A study needs a class for each image; `predict` takes it as it is."
        )

    notes = (
        *annotations.notes,
        *describe_skipped(annotations),
        *spelling_notes(table),
        *_notes_on_groups(table, columns),
    )
    notes += corrected.notes
    if has_sites or "camera" in table:
        notes += notes_on_times(table)
    taxonomy = own_taxonomy(table)
    if source.taxonomy:
        taxonomy, taxonomy_notes = read_taxonomy(StoragePath(source.taxonomy), table["label"].unique())
        notes += taxonomy_notes
    table = table.drop(columns=list(RANKS), errors="ignore")
    return replace(
        annotations,
        table=table,
        root=root,
        columns=columns,
        notes=notes,
        taxonomy=taxonomy,
        disputed=corrected.disputed,
    )


def _read_parts(source: Source) -> Annotations:
    paths = {"train": source.train, "val": source.val, "test": source.test}
    parts = {part: read_form(StoragePath(path), source) for part, path in paths.items() if path}
    return join_parts(parts, keep_paths=source.images_root is not None)


def _tidy(annotations: Annotations, source: Source, root: StoragePath) -> pd.DataFrame:
    origin = StoragePath(source.location)
    given = annotations.table.reset_index(drop=True)
    table = pd.DataFrame({name: column.astype(str).str.strip() for name, column in given.items()})
    table = table.assign(**{name: "" for name in ("label", "group", "box", "reason") if name not in table})
    if annotations.is_listed:
        table["image"] = given["image"]
        table[["label", "group"]] = table[["label", "group"]].replace(r"[\r\n]+", " ", regex=True)
    table = table[(table["image"] != "") | (table["label"] != "")].reset_index(drop=True)
    if table.empty:
        raise BadInput(f"{origin} lists no images.")
    if not annotations.is_listed:
        _refuse_line_breaks(table, origin, root)
        table["image"] = _tidy_paths(table["image"], root)
    for name in table.columns:
        if source.missing and name.startswith(("label", "group", "burst", HINT)):
            table[name] = table[name].mask(table[name].isin(source.missing), "")
    return table.assign(label=unify_labels(table["label"]))


def _with_groups(
    table: pd.DataFrame, columns: dict[str, str], source: Source
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Add the groups that the user finds in the paths, and spell each in one way. `none` takes all away."""
    if source.columns.group == "none":
        table = table.drop(columns=[name for name in table if name.startswith((OTHER_GROUP, HINT))])
        return table.assign(group=""), {role: header for role, header in columns.items() if role != "group"}
    for key, values in groups_from_paths(table["image"], source).items():
        table[OTHER_GROUP + key if "group" in columns else "group"] = values
        columns = {"group": key} | columns
    unified = {name: unify_groups(table[name]) for name in table if name.startswith("group")}
    return table.assign(**unified), columns


def _refuse_line_breaks(table: pd.DataFrame, origin: StoragePath, root: StoragePath) -> None:
    for name in ("image", "label", "group"):
        if not may_contain(table[name], "\n", "\0"):
            continue
        for value in table[name][table[name].str.contains(r"[\n\0]")]:
            if name != "image" or not (root.local and os.path.isfile((root / value).url)):
                raise BadInput(
                    f"{origin}: the {name} {value[:80]!r} spans lines. Look for a stray quotation mark."
                )


def _with_boxes(table: pd.DataFrame, source: Source, root: StoragePath, has_sites: bool) -> pd.DataFrame:
    """Settle each row's box. Where a camera trap has boxes, only those of animals are samples."""
    if not (source.detections or may_contain(table["box"], ",")):
        return table.assign(box="")
    table["box"] = table["box"].where(table["box"].str.fullmatch(BOX) & source.boxes, "")
    if source.detections:
        table = with_detected_boxes(table, source, root)
    has_box = table["box"] != ""
    if not has_box.any():
        return table
    # A label for the whole frame adds nothing to a box with that label.
    image_and_label = table["image"] + "\n" + table["label"]
    table = table[has_box | ~image_and_label.isin(image_and_label[has_box])].reset_index(drop=True)
    return leave_out_non_animals(table) if has_sites or source.detections else table


def _notes_on_groups(table: pd.DataFrame, columns: Mapping[str, str]) -> Iterator[str]:
    groups = table["group"][table["group"] != ""]
    if len(groups) > 2 and groups[:10_000].is_unique and groups.is_unique:
        yield (
            f"Each group ({columns.get('group', 'group')}) has one image, so the groups protect nothing. If another "
            "column names the photographer or the site, set collection.columns.group to it."
        )


def _tidy_paths(typed: pd.Series, root: StoragePath) -> pd.Series:
    if not may_contain(typed, "\\", "./", "//"):
        return typed
    images = typed.str.replace("\\", "/", regex=False).str.replace(r"^file://", "", regex=True)
    if root.local and os.sep == "/":  # where a path has both marks, the backslash may be part of a real name
        mixed = typed[typed.str.contains(r"/.*\\|\\.*/")]
        real = [row for row, name in mixed.items() if os.path.isfile((root / name).url)]
        images[real] = typed[real]
    has_detours = images.str.contains(r"(?:^|/)\.\.?/|//") & ~images.str.contains("://", regex=False)
    if not has_detours.any():
        return images
    return images.mask(has_detours, images[has_detours].map(posixpath.normpath))


def _make_relative(
    images: pd.Series, root: StoragePath, root_is_given: bool
) -> tuple[pd.Series, StoragePath]:
    """Make absolute paths relative, so that moving the collection changes no split. Return them with their root."""
    if not may_contain(images, "/"):
        return images, root
    images = images.str.removeprefix(f"{root.url}/")
    named = images[images != ""]
    if named.empty or not named.str.match(r"/|[A-Za-z]:/").all():
        return images, root
    shared = shared_folder([named.min(), named.max()])
    if named.str.startswith("/").all() and not root_is_given:
        root = StoragePath(shared or "/")
    return images.str.removeprefix(f"{shared}/"), root
