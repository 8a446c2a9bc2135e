"""A manifest: a table with a row for each image."""

from collections.abc import Iterable

import pandas as pd

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from search_spaces.wording import did_you_mean
from storage.collection.readers import macaulay
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath
from storage.fs.tables import unescape_formulas

USUAL_HEADERS = {
    "image": "image path file filename filepath imagepath imagefile imagename imagefilename img imgpath photo "
    "relativepath url imageurl",
    "label": "label class classname classlabel labelname species speciesname category categoryname taxon "
    "scientificname commonname",
    "group": "group photographer site siteid sitename location locationid camera cameraid station observer "
    "recordist recordedby rightsholder author creator deploymentid",
    "split": "split subset partition",
}


def read_manifest(path: StoragePath, source: Source) -> Annotations:
    """Take the columns that `collection.columns` names, or else those with the usual names."""

    def header_score(cells: Iterable[str]) -> int:
        names = {header_key(cell) for cell in cells}
        found = sum(bool(names & _accepted(role, source.columns)) for role in USUAL_HEADERS)
        return found + 2 * (macaulay.CATALOG_HEADER in names)

    sheet = read_sheet(path, header_score)
    named_by_catalog = macaulay.CATALOG_HEADER in map(header_key, sheet.columns) and not source.columns.image
    if source.form == "macaulay" or (named_by_catalog and not source.form):
        return macaulay.read_export(sheet, path, source)
    chosen = {role: _choose_column(role, list(sheet.columns), source.columns, path) for role in USUAL_HEADERS}
    columns = {role: header for role, header in chosen.items() if header}
    texts = {
        role: unescape_formulas(sheet[header].astype(str).str.strip()) for role, header in columns.items()
    }
    return Annotations(pd.DataFrame(texts), path.parent, "a manifest", columns)


def _accepted(role: str, columns: Columns) -> set[str]:
    named = getattr(columns, role)
    return {header_key(named)} if named else set(USUAL_HEADERS[role].split())


def _choose_column(role: str, headers: list[str], columns: Columns, path: StoragePath) -> str | None:
    named = getattr(columns, role)
    key = f"collection.columns.{role}"
    if named == "none" and role != "image":
        return None
    found = [header for header in headers if header == named]
    found = found or [header for header in headers if header_key(header) in _accepted(role, columns)]
    has = f"Its columns are: {', '.join(header[:40] for header in headers if header) or 'none'}."
    if len(found) > 1:
        fix = "Rename one." if len(set(found)) == 1 else f"Set {key} to one of them."
        raise BadInput(f"{path}: the {role} could be column {' or '.join(map(repr, found))}. {fix}")
    if not found and named:
        raise BadInput(
            f"{path} has no column {named!r}, which {key} names.{did_you_mean(named, headers)} {has}"
        )
    if not found and role in ("image", "label"):
        lack = "no labels" if role == "label" else "no column of image paths"
        raise BadInput(f"{path} has {lack} under a usual header. {has} Name the right one with {key}.")
    return found[0] if found else None
