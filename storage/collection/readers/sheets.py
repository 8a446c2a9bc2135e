"""Tables as spreadsheets and scripts save them, read with every value as text."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from search_spaces.errors import BadInput
from storage.collection.readers.reading import check_rows, read_within_limit
from storage.fs.paths import StoragePath, decode_text

DELIMITERS = ",;\t|"
TITLE_ROWS = 50
# Scores a row by how many of the wanted headers it has.
HeaderTest = Callable[[Iterable[str]], int]


def plain(header: str) -> str:
    """Reduce a header to what stays the same however it is typed."""
    return re.sub(r"[\W_]", "", header.lower())


def only_pictures(kinds: pd.Series, wanted: set[str]) -> tuple[pd.Series, tuple[str, ...]]:
    """Mark the rows whose kind of media is wanted, and say what else there was."""
    kinds = kinds.str.strip()
    pictures = kinds.isin([kind for kind in kinds.unique() if plain(kind) in wanted])
    others = kinds[~pictures & (kinds != "")].value_counts()
    return pictures, tuple(
        f"Rows of the format {name!r} are left out: {count:,}." for name, count in others.items()
    )


def as_text(value: Any) -> str:
    """Write a cell as its owner saw it: 7 for a whole number stored as 7.0, nothing for an empty one."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_sheet(place: StoragePath, is_header: HeaderTest) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, JSON Lines or xlsx file, from its header row on."""
    suffix = place.name.rpartition(".")[2].lower()
    try:
        if suffix in ("parquet", "pq"):
            return _parquet(place)
        if suffix in ("jsonl", "ndjson"):
            return _json_lines(place)
        return _workbook(place, is_header) if suffix == "xlsx" else _delimited(place, is_header)
    except (ValueError, KeyError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise BadInput(f"{place} cannot be read as a table: {str(error).strip()}") from None


def _parquet(place: StoragePath) -> pd.DataFrame:
    with place.open() as file:
        parquet = pq.ParquetFile(file)
        check_rows(parquet.metadata.num_rows, place)
        flat = [field.name for field in parquet.schema_arrow if not pa.types.is_nested(field.type)]
        table = parquet.read(flat)
    texts = {
        name: table[name].cast(pa.string()).fill_null("") for name in flat if table[name].type != pa.binary()
    }
    return pa.table(texts).to_pandas()


def _json_lines(place: StoragePath) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(
        io.StringIO(decode_text(read_within_limit(place, header=0), place), newline=None), 1
    ):
        try:
            row = json.loads(line) if line.strip() else {}
            rows.append({key: as_text(value) for key, value in row.items()})
        except (ValueError, AttributeError):
            raise BadInput(f"{place}, line {number}: each line must be one JSON object.") from None
    return pd.DataFrame(rows).fillna("")


def _workbook(place: StoragePath, is_header: HeaderTest) -> pd.DataFrame:
    sheets = pd.read_excel(
        io.BytesIO(place.read()), sheet_name=None, header=None, dtype=object, na_filter=False
    )
    tables = {}
    for name, sheet in sheets.items():
        if len(cells := sheet.map(as_text)):
            start = _header_row(cells.head(TITLE_ROWS).to_numpy().tolist(), is_header)
            tables[name] = _under_header(cells.iloc[start:])
    usable = [name for name, table in tables.items() if is_header(table.columns) >= 2] or list(tables)[:1]
    if len(usable) != 1:
        raise BadInput(
            f"{place} needs one sheet of images, and has: {', '.join(usable) or 'none'}. Keep one."
        )
    return tables[usable[0]]


def _header_row(rows: list[list[str]], is_header: HeaderTest) -> int:
    """Find the header under any title: the first row with the most wanted names, else the widest."""
    return max(
        range(len(rows)),
        key=lambda n: (min(2, is_header(rows[n])), is_header(rows[n]) or sum(map(bool, rows[n]))),
    )


def _delimited(place: StoragePath, is_header: HeaderTest) -> pd.DataFrame:
    text = decode_text(read_within_limit(place), place)
    if "\0" in text:
        raise BadInput(f"{place} is not UTF-8 text. Save it as CSV in UTF-8.")
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=TITLE_ROWS)
    start = _header_row([re.split(f"[{DELIMITERS}]", line) for line in lines[:TITLE_ROWS]], is_header)
    header = lines[start]
    if not header.strip():
        return pd.DataFrame()
    several = any(mark in header for mark in DELIMITERS)
    delimiter = csv.Sniffer().sniff(header.replace('"', ""), DELIMITERS).delimiter if several else ","
    # Blank lines stand in for the title, so that the parser's messages count lines as an editor does.
    body = io.StringIO("\n" * start + "\n".join(lines[start:]), newline=None)
    cells = pd.read_csv(
        body, sep=delimiter, header=None, dtype=str, na_filter=False, skipinitialspace=delimiter != "\t"
    )
    return _under_header(cells)


def _under_header(cells: pd.DataFrame) -> pd.DataFrame:
    header = [name.strip() for name in cells.iloc[0]]
    repeats = (cells == cells.iloc[0]).all(axis=1)  # files that were joined keep each one's header
    return cells[~repeats].set_axis(header, axis=1).reset_index(drop=True)
