"""Tables as spreadsheets and scripts save them, read with every value as text."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from search_spaces.errors import BadInput
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.table import check_row_limit, read_within_limit
from storage.fs.paths import StoragePath, decode_text

DELIMITERS = "\t;,|"
FIRST_ROWS = 100
# A title may have a few lines that are as full as the table's rows. More of them are data.
MOST_FULL_TITLE_ROWS = 2
# Scores a row by how many of the wanted headers it has.
HeaderScore = Callable[[Iterable[str]], int]


def header_key(header: str) -> str:
    """Reduce a header to what stays the same however it is typed."""
    return re.sub(r"[\W_]", "", header.lower())


def only_pictures(kinds: pd.Series, wanted: set[str]) -> tuple[pd.Series, dict[str, int]]:
    """Mark the rows whose kind of media is wanted, as a word or as the end of a link. Count the others."""
    kinds = kinds.str.strip()
    pictures = kinds.isin(
        [kind for kind in kinds.unique() if header_key(re.split("[/:]", kind)[-1]) in wanted]
    )
    return pictures, {
        f"of the format {name!r}": count for name, count in kinds[~pictures].value_counts().items()
    }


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
    import openpyxl

    tables = {}
    for sheet in openpyxl.load_workbook(io.BytesIO(path.read()), data_only=True).worksheets:
        rows = [
            [cell_text(value) for value in row]
            for row in sheet.iter_rows(min_row=1, min_col=1, values_only=True)
        ]
        for merged in sheet.merged_cells.ranges:  # such a cell's text stands for each of its rows
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        if rows := [row for row in rows if any(row)]:
            start = _header_row(rows[:FIRST_ROWS], header_score)
            tables[sheet.title] = _under_header(pd.DataFrame(rows[start:], dtype=str))
    usable = [name for name, table in tables.items() if header_score(table.columns) >= 2] or list(tables)[:1]
    if len(usable) != 1:
        raise BadInput(f"{path} needs one sheet of images, and has: {', '.join(usable) or 'none'}. Keep one.")
    return tables[usable[0]]


def _header_row(rows: Sequence[Sequence[str]], header_score: HeaderScore) -> int:
    """Find the table's first row: the one with the most wanted headers, or else the first under any title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = Counter(filled).most_common(1)[0][0]
    scores: list[int] = []
    for number, row in enumerate(rows):
        scores.append(header_score(row))
        is_data = filled[number] >= min(usual, 2) and any(is_image_name(cell.strip()) for cell in row)
        if is_data or sum(count >= usual for count in filled[: number + 1]) > MOST_FULL_TITLE_ROWS:
            break
    if max(scores):
        return scores.index(max(scores))
    return next(
        (number for number, count in enumerate(filled[: len(scores)]) if count >= usual), len(scores) - 1
    )


def _first_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """List the first rows that are not blank, each with the number of lines above it."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    lines_above = 0
    for row in itertools.islice(reader, FIRST_ROWS):
        if any(cell.strip() for cell in row):
            rows.append((lines_above, row))
        lines_above = reader.line_num
    return rows


def _rows_of_one_width(rows: list[tuple[int, list[str]]]) -> int:
    return max(Counter(len(row) for _, row in rows if len(row) > 1).values(), default=0)


def _delimited(path: StoragePath, header_score: HeaderScore) -> pd.DataFrame:
    """The first rows show the separator and the header. The reader is then left nothing to guess, or to skip."""
    import duckdb

    text = decode_text(read_within_limit(path), path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    start = text[: csv.field_size_limit()]
    first_rows = {delimiter: _first_rows(start, delimiter) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda delimiter: _rows_of_one_width(first_rows[delimiter]))
    rows = first_rows[delimiter]
    if not rows:
        return pd.DataFrame()
    title_lines, header = rows[_header_row([row for _, row in rows], header_score)]
    lines = start.split("\n", title_lines + 2)[title_lines:]
    # R quotes all text, and writes a bare NA for what is missing.
    quotes_its_text = len(lines) > 2 and lines[0].startswith('"') and '"' in lines[1]
    try:
        with duckdb.connect() as connection:
            cells = connection.read_csv(
                # Blank lines stand in for the title, so that a message counts lines as an editor does.
                io.BytesIO(("\n" * title_lines + text.split("\n", title_lines)[-1]).encode()),
                auto_detect=False,
                header=False,
                sep=delimiter,
                quotechar='"',
                escapechar='"',
                columns={str(number): "VARCHAR" for number in range(len(header))},
                null_padding=True,
                na_values=["NA"] if quotes_its_text else [""],
                allow_quoted_nulls=False,
                parallel='"' not in text,
            ).to_arrow_table()
    except duckdb.Error as error:
        raise BadInput(f"{path} cannot be read as a table{_describe(str(error))}") from None
    cells = pa.table([column.fill_null("") for column in cells.columns], cells.column_names).to_pandas()
    return _under_header(cells.iloc[title_lines if len(header) == 1 else 0 :])


def _describe(error: str) -> str:
    line = re.search(r"on Line: (\d+)", error)
    cause = "It has more cells than the header. Put quotation marks around text that holds the separator."
    if "Expected Number of Columns" not in error:
        cause = "Look for a stray quotation mark."
    return f", at line {line[1]}. {cause}" if line else f": {error.splitlines()[0]}"


def _under_header(cells: pd.DataFrame) -> pd.DataFrame:
    header = [name.strip() for name in cells.iloc[0]]
    rows = cells.iloc[1:]
    # Files that were joined keep each one's header.
    repeats = np.all([rows[name] == cells[name].iloc[0] for name in cells], axis=0)
    if repeats.any():
        rows = rows[~repeats]
    return rows.set_axis(header, axis=1).reset_index(drop=True)
