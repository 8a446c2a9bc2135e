"""Each class's higher ranks: from the collection's own columns, or from the table `collection.taxonomy`."""

from collections.abc import Iterable

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import RANKS
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath

Taxonomy = dict[str, dict[str, str]]
LABEL_HEADERS = ("label", "species", "scientificname")


def own_taxonomy(table: pd.DataFrame) -> Taxonomy:
    """Take the ranks that a reader found. A rank under which one label has two names is no rank."""
    ranks = [rank for rank in RANKS if rank in table]
    if not ranks:
        return {}
    labelled = table.loc[table["label"] != "", ["label", *ranks]].drop_duplicates()
    return _by_label(labelled, [rank for rank in ranks if not _conflicts(labelled, rank)])


def read_taxonomy(file: StoragePath, labels: Iterable[str]) -> tuple[Taxonomy, tuple[str, ...]]:
    """Read a table of `label` and a column for each rank. Return notes on the classes that it lacks, too."""
    if not file.is_file():
        raise BadInput(f"collection.taxonomy: there is no file {file}.")
    sheet = read_sheet(file, lambda cells: any(header_key(cell) in LABEL_HEADERS for cell in cells))
    header_of = {header_key(header): header for header in sheet.columns}
    label_header = next((header_of[key] for key in LABEL_HEADERS if key in header_of), None)
    ranks = [header for header in sheet.columns if header and header != label_header]
    if label_header is None or not ranks or sheet.columns.has_duplicates:
        raise BadInput(f"{file} needs a column named label, and one of its own for each rank, such as genus.")
    sheet = sheet.map(compared_form).map(str.strip)
    spelled = {compared_form(label): label for label in labels if label}
    table = sheet[ranks].assign(label=sheet[label_header].map(spelled)).dropna()
    for rank in ranks:
        if conflicts := _conflicts(table, rank):
            raise BadInput(f"{file} gives {name_some(conflicts, 3)} more than one {rank}. Keep one.")
    if table.empty:
        raise BadInput(
            f"{file} names none of the collection's labels, such as {name_some(spelled.values(), 2)}."
        )
    lacking = sorted(set(spelled.values()) - set(table["label"]))
    notes = (f"{file.name} has no ranks for {name_some(lacking)}.",) if lacking else ()
    return _by_label(table, ranks), notes


def _conflicts(table: pd.DataFrame, rank: str) -> list[str]:
    names = table[table[rank] != ""].groupby("label")[rank].nunique()
    return list(names.index[names > 1])


def _by_label(table: pd.DataFrame, ranks: list[str]) -> Taxonomy:
    taxonomy: Taxonomy = {}
    for rank in ranks:
        for label, name in zip(table["label"], table[rank], strict=True):
            if name:
                taxonomy.setdefault(label, {})[rank] = name
    return taxonomy
