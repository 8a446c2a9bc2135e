"""Choosing the columns of a table: those that the user names, else by their headers and by what they hold."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from search_spaces.wording import did_you_mean
from storage.collection.readers.box_columns import read_boxes
from storage.collection.readers.group_columns import found_groups, given_groups
from storage.collection.readers.joins import joined_groups, key_of_first_rows
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.locating import holds_images, locate_images, sample_of
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.sheets import header_key
from storage.collection.readers.table import HINT, RANKS, Annotations
from storage.collection.samples import MACHINE_LABEL
from storage.fs.paths import StoragePath
from storage.fs.tables import unescape_formulas

USUAL_HEADERS = {
    "image": "image path file filename filepath imagepath imagefile imagename imagefilename img imgpath photo "
    "relativepath url imageurl",
    "label": "label class classname classlabel labelname species speciesname category categoryname taxon "
    "scientificname commonname taxonname",
    "split": "split subset partition",
}
# These need no setting: the first that is present is taken.
OPTIONAL_HEADERS = {
    "burst": "burst burstid sequenceid seqid eventid",
    "time": "datetime timestamp datetimeoriginal datecaptured datetaken takenat capturedat capturetime time",
    "box": "box",
}
# A column that says who gave the label, and the values by which it says that a machine did.
LABELLER_HEADER = re.compile(
    r".*(?:annotation|label|identification|classification|review|validation)(?:status|method|source|origin|type)"
    r"|(?:labell?ed|identified|classified|annotated)by|labell?er|annotator|status"
)
MACHINE = (
    r"(?i)predict(?:ed|ion)|machine|model|auto(?:mat(?:ed|ic))?|ai|computer vision|pseudo(?:[ _-]?label)?"
)
MOST_COLUMNS_PROBED = 8


def accepted_headers(role: str, columns: Columns) -> set[str]:
    """Return the keys of the headers that may fill a role."""
    named = getattr(columns, role)
    return {header_key(named)} if named else set(USUAL_HEADERS[role].split())


def count_usual_headers(cells: Iterable[str], columns: Columns) -> int:
    """Count the roles that a row of headers can fill."""
    keys = {header_key(cell) for cell in cells}
    return sum(bool(keys & accepted_headers(role, columns)) for role in USUAL_HEADERS)


def images_root(path: StoragePath, source: Source) -> StoragePath:
    """Return what the image paths of an annotation file start from."""
    return StoragePath(source.images_root) if source.images_root else path.parent


def take_columns(
    sheet: pd.DataFrame, path: StoragePath, source: Source, read_as: str, known: Mapping[str, str | None]
) -> Annotations:
    """Make the table of annotations. `known` gives the headers that a known form uses, where the user names none."""
    columns: dict[str, str] = {}
    for role in USUAL_HEADERS:
        is_known = role in known and not getattr(source.columns, role)
        header = known[role] if is_known else _choose_column(role, sheet, path, source)
        if header:
            columns[role] = header
    # By position, since a header that plays no part may well be repeated.
    header_of = {
        header_key(header): position for position, header in reversed(list(enumerate(sheet.columns)))
    }
    texts = {role: sheet[header] for role, header in columns.items()}
    taken = {header_key(header) for header in columns.values()}
    for role, usual in [
        *OPTIONAL_HEADERS.items(),
        *zip(RANKS, RANKS, strict=True),
        ("reason", "longtailreason"),
    ]:
        present = [key for key in usual.split() if key in header_of and key not in taken]
        if present:
            texts[role] = sheet.iloc[:, header_of[present[0]]]
    used = {*columns.values(), *(text.name for text in texts.values())}
    if "date" in header_of and "time" in texts and header_key(texts["time"].name) == "time":
        texts["time"] = sheet.iloc[:, header_of["date"]] + " " + texts["time"]
    notes = []
    labels = texts.get("label", texts["image"]).str.strip()
    first_rows_key = key_of_first_rows(sheet, labels, used) if "label" in texts else None
    if first_rows_key:
        keys = sheet[first_rows_key].str.strip()
        texts["label"] = labels = labels.mask(
            (labels == "") & (keys != ""), labels.groupby(keys).transform("first")
        )
        notes.append(
            f"Each {first_rows_key} has its label only on its first row. Its other rows take that label."
        )
    if "group" not in known and source.columns.group != "none":
        sheet = sheet.join(joined_groups(sheet, path, labels, columns.values()))
    if "group" in known:
        groups = given_groups(sheet, path, source, known["group"])
    else:
        groups = found_groups(sheet, path, source, texts.get("label", texts["image"]), used, first_rows_key)
    texts |= groups.texts
    columns |= {"group": groups.header} if groups.header else {}
    if "burst" in texts and not source.columns.burst:  # ids that are not taken for bursts may still be groups
        texts[HINT + texts["burst"].name] = texts["burst"]
    if source.columns.burst:
        header = _choose_column("burst", sheet, path, source)
        texts["burst"] = sheet[header] if header else pd.Series("", sheet.index)
    table = pd.DataFrame(
        {role: unescape_formulas(text.astype(str).str.strip()) for role, text in texts.items()}
    )
    table["image"] = locate_images(table["image"], images_root(path, source), path, sheet)
    if (
        source.boxes
        and "box" not in table
        and (boxes := read_boxes(sheet, table, used, images_root(path, source), path))
    ):
        table["box"], box_headers = boxes
        used |= set(box_headers)
        table = table.drop(columns=[HINT + header for header in box_headers], errors="ignore")
        columns["box"] = ", ".join(box_headers)
    for position in (position for key, position in header_of.items() if LABELLER_HEADER.fullmatch(key)):
        is_machines = sheet.iloc[:, position].str.strip().str.fullmatch(MACHINE)
        if is_machines.any() and "label" in columns:
            table["reason"] = table.get("reason", pd.Series("", table.index, dtype=str)).mask(
                is_machines, MACHINE_LABEL
            )
    if header_key(columns.get("label", "")) == "species" and "genus" in table:
        table["label"] = _whole_names(table["genus"], table["label"])
    spare = [header for header in sheet.columns.drop_duplicates(keep=False) if header not in used]
    return Annotations(
        table,
        path.parent,
        read_as,
        columns,
        tuple(notes),
        spare_columns=sheet[[] if "label" in columns else spare],
    )


def _whole_names(genera: pd.Series, species: pd.Series) -> pd.Series:
    """Put the genus before an epithet, if two genera share one. They would otherwise be one class."""
    is_epithet = species.str.fullmatch("[a-z.-]+") & (genera != "")
    if genera[is_epithet].groupby(species[is_epithet]).nunique().gt(1).any():
        return species.mask(is_epithet, genera + " " + species)
    return species


def _choose_column(role: str, sheet: pd.DataFrame, path: StoragePath, source: Source) -> str | None:
    headers = list(sheet.columns)
    named = getattr(source.columns, role)
    key = f"collection.columns.{role}"
    if named == "none" and role != "image":
        return None
    found = [header for header in headers if header == named]
    found = found or [
        header for header in headers if header_key(header) in accepted_headers(role, source.columns)
    ]
    if role == "label" and not named and {"order", "family", "phylum"} & set(map(header_key, headers)):
        found = [header for header in found if header_key(header) != "class"]  # it is a rank there
    if role == "image" and not named and len(found) != 1:
        found = _columns_that_hold_images(sheet, found or headers, images_root(path, source)) or found
    has = f"Its columns are: {', '.join(header[:40] for header in headers if header) or 'none'}."
    if len(found) > 1:
        cause = f"{path}: the {role} could be column {' or '.join(map(repr, found))}."
        if len(set(found)) == 1:
            raise BadInput(f"{cause} Rename one.")
        raise UnclearReading(cause, [Proposal({f"columns.{role}": header}) for header in found], key=key)
    if not found and named:
        raise BadInput(
            f"{path} has no column {named!r}, which {key} names.{did_you_mean(named, headers)} {has}"
        )
    if not found and role in ("image", "label"):
        lack = "no labels" if role == "label" else "no column of image paths"
        likely = [header for header in dict.fromkeys(headers) if headers.count(header) == 1]
        if role == "label":
            likely = [header for header in likely if _may_be_labels(sheet[header])]
        raise UnclearReading(
            f"{path} has {lack} under a usual header. {has}",
            [Proposal({f"columns.{role}": header}) for header in likely if header],
            key=key,
        )
    return found[0] if found else None


def _may_be_labels(values: pd.Series) -> bool:
    return bool(1 < values.nunique() < len(values)) and not any(map(is_image_name, sample_of(values)))


def _columns_that_hold_images(sheet: pd.DataFrame, headers: list[str], root: StoragePath) -> list[str]:
    """Keep the columns whose values find files. One that mostly repeats itself, as labels do, is not tried."""
    if len(set(headers)) < len(headers):
        return []
    first = sheet.head(1000)
    varied = [
        header
        for header in headers
        if 2 * first[header].nunique() > len(first) or first[header].map(is_image_name).any()
    ]
    found = [header for header in varied[:MOST_COLUMNS_PROBED] if holds_images(sheet[header], root)]
    # An id or a bare name finds the same files as the fuller path beside it.
    fullest = max(found, key=lambda header: first[header].str.len().sum(), default="")
    return [
        header
        for header in found
        if header == fullest
        or not all(own in path for own, path in zip(first[header], first[fullest], strict=True))
    ]
