"""Tables as spreadsheets and scripts save them, read with every value as text."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from search_spaces.errors import BadInput
from storage.collection.readers.table import check_row_limit, read_within_limit
from storage.fs.paths import StoragePath, decode_text

DELIMITERS = ",;\t|"
TITLE_ROWS = 50
# Scores a row by how many of the wanted headers it has.
HeaderScore = Callable[[Iterable[str]], int]


def header_key(header: str) -> str:
    """Reduce a header to what stays the same however it is typed."""
    return re.sub(r"[\W_]", "", header.lower())


def only_pictures(kinds: pd.Series, wanted: set[str]) -> tuple[pd.Series, tuple[str, ...]]:
    """Mark the rows whose kind of media is wanted, and say what else there was."""
    kinds = kinds.str.strip()
    pictures = kinds.isin([kind for kind in kinds.unique() if header_key(kind) in wanted])
    others = kinds[~pictures & (kinds != "")].value_counts()
    notes = tuple(f"Rows of the format {name!r} are left out: {count:,}." for name, count in others.items())
    return pictures, notes


def cell_text(value: Any) -> str:
    """Write a cell as its owner saw it: 7 for a whole number stored as 7.0, nothing for an empty one."""
    is_nan = value != value
    if value is None or is_nan:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def read_sheet(path: StoragePath, header_score: HeaderScore) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, JSON Lines or xlsx file, from its header row on."""
    try:
        if path.ending in ("parquet", "pq"):
            return _parquet(path)
        if path.ending in ("jsonl", "ndjson"):
            return _json_lines(path)
        if path.ending == "xlsx":
            return _workbook(path, header_score)
        return _delimited(path, header_score)
    except (ValueError, KeyError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise BadInput(f"{path} cannot be read as a table: {str(error).strip()}") from None


def _parquet(path: StoragePath) -> pd.DataFrame:
    with path.open() as file:
        parquet = pq.ParquetFile(file)
        check_row_limit(parquet.metadata.num_rows, path)
        flat = [field.name for field in parquet.schema_arrow if not pa.types.is_nested(field.type)]
        table = parquet.read(flat)
    texts = {
        name: table[name].cast(pa.string()).fill_null("") for name in flat if table[name].type != pa.binary()
    }
    return pa.table(texts).to_pandas()


def _json_lines(path: StoragePath) -> pd.DataFrame:
    rows = []
    text = decode_text(read_within_limit(path, header=0), path)
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            row = json.loads(line) if line.strip() else {}
            rows.append({key: cell_text(value) for key, value in row.items()})
        except (ValueError, AttributeError):
            raise BadInput(f"{path}, line {number}: each line must be one JSON object.") from None
    return pd.DataFrame(rows).fillna("")


def _workbook(path: StoragePath, header_score: HeaderScore) -> pd.DataFrame:
    sheets = pd.read_excel(
        io.BytesIO(path.read()), sheet_name=None, header=None, dtype=object, na_filter=False
    )
    tables = {}
    for name, sheet in sheets.items():
        cells = sheet.map(cell_text)
        if len(cells):
            start = _header_row(cells.head(TITLE_ROWS).to_numpy().tolist(), header_score)
            tables[name] = _under_header(cells.iloc[start:])
    usable = [name for name, table in tables.items() if header_score(table.columns) >= 2] or list(tables)[:1]
    if len(usable) != 1:
        raise BadInput(f"{path} needs one sheet of images, and has: {', '.join(usable) or 'none'}. Keep one.")
    return tables[usable[0]]


def _header_row(rows: list[list[str]], header_score: HeaderScore) -> int:
    """Find the header under any title: the first row with the most wanted names, else the widest."""

    def likeness(row: list[str]) -> tuple[int, int]:
        score = header_score(row)
        filled_cells = sum(1 for cell in row if cell)
        return (score, 0) if score else (0, filled_cells)

    return rows.index(max(rows, key=likeness))


def _delimited(path: StoragePath, header_score: HeaderScore) -> pd.DataFrame:
    text = decode_text(read_within_limit(path), path)
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=TITLE_ROWS)
    start = _header_row([re.split(f"[{DELIMITERS}]", line) for line in lines[:TITLE_ROWS]], header_score)
    header = lines[start]
    if not header.strip():
        return pd.DataFrame()
    several = any(mark in header for mark in DELIMITERS)
    delimiter = csv.Sniffer().sniff(header.replace('"', ""), DELIMITERS).delimiter if several else ","
    if '"' not in text:
        with suppress(pa.ArrowInvalid):  # rows of unequal lengths are for pandas to fill, or to complain of
            return _under_header(
                _read_unquoted("\n".join(lines[start:]), delimiter, header.count(delimiter) + 1)
            )
    # Blank lines stand in for the title, so that the parser's messages count lines as an editor does.
    body = io.StringIO("\n" * start + "\n".join(lines[start:]), newline=None)
    cells = pd.read_csv(
        body, sep=delimiter, header=None, dtype=str, na_filter=False, skipinitialspace=delimiter != "\t"
    )
    return _under_header(cells)


def _read_unquoted(text: str, delimiter: str, columns: int) -> pd.DataFrame:
    """Arrow reads millions of rows ten times as fast as pandas does. On quotation marks the two differ."""
    names = [str(number) for number in range(columns)]
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(text.encode()),
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    if delimiter != "\t" and any(f"{mark} " in text for mark in (delimiter, "\n")):
        cells = pa.table([pc.ascii_ltrim(column, " ") for column in cells.columns], names)
    return cells.to_pandas()


def _under_header(cells: pd.DataFrame) -> pd.DataFrame:
    header = [name.strip() for name in cells.iloc[0]]
    rows = cells.iloc[1:]
    # Files that were joined keep each one's header.
    repeats = np.all([rows[name] == cells[name].iloc[0] for name in cells], axis=0)
    if repeats.any():
        rows = rows[~repeats]
    return rows.set_axis(header, axis=1).reset_index(drop=True)
