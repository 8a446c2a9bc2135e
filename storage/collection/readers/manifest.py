"""A manifest: a table with a row for each image."""

from collections.abc import Iterable

import pandas as pd

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput, did_you_mean
from storage.collection.readers import macaulay
from storage.collection.readers.reading import Reading
from storage.collection.readers.sheets import plain, read_sheet
from storage.fs.paths import StoragePath
from storage.fs.tables import unprotect

USUAL = {
    "image": "image path file filename filepath imagepath imagefile imagename imagefilename img imgpath photo "
    "relativepath url imageurl",
    "label": "label class classname classlabel labelname species speciesname category categoryname taxon "
    "scientificname commonname",
    "group": "group photographer site siteid sitename location locationid camera cameraid station observer "
    "recordist recordedby rightsholder author creator deploymentid",
    "split": "split subset partition",
}


def read_manifest(place: StoragePath, source: Source) -> Reading:
    """Take the columns that `collection.columns` names, or else those with the usual names."""

    def is_header(cells: Iterable[str]) -> int:
        names = {plain(cell) for cell in cells}
        found = sum(bool(names & _accepted(role, source.columns)) for role in USUAL)
        return found + 2 * (macaulay.CATALOG in names)

    sheet = read_sheet(place, is_header)
    named_by_catalog = macaulay.CATALOG in map(plain, sheet.columns) and not source.columns.image
    if source.form == "macaulay" or (named_by_catalog and not source.form):
        return macaulay.read_export(sheet, place, source)
    taken = {
        role: header
        for role in USUAL
        if (header := _choose(role, list(sheet.columns), source.columns, place))
    }
    table = pd.DataFrame(
        {role: unprotect(sheet[header].astype(str).str.strip()) for role, header in taken.items()}
    )
    return Reading(table, place.parent, "a manifest", taken)


def _accepted(role: str, columns: Columns) -> set[str]:
    named = getattr(columns, role)
    return {plain(named)} if named else set(USUAL[role].split())


def _choose(role: str, headers: list[str], columns: Columns, place: StoragePath) -> str | None:
    named, key = getattr(columns, role), f"collection.columns.{role}"
    if named == "none" and role != "image":
        return None
    found = [header for header in headers if header == named]
    found = found or [header for header in headers if plain(header) in _accepted(role, columns)]
    has = f"Its columns are: {', '.join(header[:40] for header in headers if header) or 'none'}."
    if len(found) > 1:
        fix = "Rename one." if len(set(found)) == 1 else f"Set {key} to one of them."
        raise BadInput(f"{place}: the {role} could be column {' or '.join(map(repr, found))}. {fix}")
    if not found and named:
        raise BadInput(
            f"{place} has no column {named!r}, which {key} names.{did_you_mean(named, headers)} {has}"
        )
    if not found and role in ("image", "label"):
        lack = "no labels" if role == "label" else "no column of image paths"
        raise BadInput(f"{place} has {lack} under a usual header. {has} Name the right one with {key}.")
    return found[0] if found else None
