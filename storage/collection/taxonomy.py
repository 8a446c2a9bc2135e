"""Tables about classes: their higher ranks, which of them occur, and how often."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import RANKS
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath, decode_text

Taxonomy = dict[str, dict[str, str]]
LABEL_HEADERS = ("label", "species", "scientificname")


log = logging.getLogger("longtail.predict")

FREQUENCY_HEADERS = ("frequency", "count", "images", "share")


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


def read_class_list(file: StoragePath, classes: Sequence[str]) -> np.ndarray:
    """Mark the classes that a file names: one on each line of a .txt, or in a table's column `label`."""
    _check_exists(file)
    if file.ending == "txt":
        names = pd.Series(decode_text(file.read(), file).splitlines(), dtype=str)
    else:
        names = _column(_read_table(file), LABEL_HEADERS, file)
    return np.isin(np.arange(len(classes)), _match(names[names.str.strip() != ""], classes, file))


def read_frequencies(file: StoragePath, classes: Sequence[str]) -> np.ndarray:
    """Read a table of `label` and `frequency`, in any unit. A class that it leaves out does not occur."""
    _check_exists(file)
    table = _read_table(file)
    table = table[_column(table, LABEL_HEADERS, file).str.strip() != ""]
    texts = _column(table, FREQUENCY_HEADERS, file)
    numbers = pd.to_numeric(texts.str.strip(), errors="coerce").to_numpy(float)
    is_valid = np.isfinite(numbers) & (numbers >= 0)
    if not is_valid.all():
        raise BadInput(
            f"{file}: a frequency is a number from 0 up, such as 12 or 0.5, not {name_some(texts[~is_valid], 3)}."
        )
    indices = _match(_column(table, LABEL_HEADERS, file), classes, file)
    frequencies = np.bincount(indices[indices >= 0], numbers[indices >= 0], len(classes))
    if absent := [label for label, frequency in zip(classes, frequencies, strict=True) if not frequency]:
        log.warning(
            "Note: %s gives no frequency to %s, so they are never predicted.", file.name, name_some(absent)
        )
    return frequencies


def _check_exists(file: StoragePath) -> None:
    if not file.is_file():
        raise BadInput(f"There is no file {file}.")


def _read_table(file: StoragePath) -> pd.DataFrame:
    return read_sheet(file, lambda cells: any(header_key(cell) in LABEL_HEADERS for cell in cells))


def _column(table: pd.DataFrame, headers: Sequence[str], file: StoragePath) -> pd.Series:
    keys = [header_key(header) for header in table.columns]
    for header in headers:
        if header in keys:
            return table.iloc[:, keys.index(header)]
    raise BadInput(f"{file} needs a column named {headers[0]}. It has {name_some(table.columns)}.")


def _match(names: pd.Series, classes: Sequence[str], file: StoragePath) -> np.ndarray:
    """Return each name's class number, or −1. A region's list may well have species that the model lacks."""
    number_of = {compared_form(label).strip(): number for number, label in enumerate(classes)}
    indices = np.array([number_of.get(compared_form(name).strip(), -1) for name in names], int)
    if not (indices >= 0).any():
        raise BadInput(f"{file} names none of the model's classes, such as {name_some(classes, 2)}.")
    if (indices < 0).any():
        log.warning("Note: the model does not know %s, of %s.", name_some(names[indices < 0]), file.name)
    return indices
