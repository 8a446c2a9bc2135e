"""Tables as CSV, xlsx and Parquet, and named arrays as safetensors."""

import io
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy

from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath

# Apostrophes before a formula are matched too, so that text which starts with one survives the round trip.
FORMULA_START = r"('*[=+\-@\t\r])"
FIRST_CHARACTERS = tuple("'=+-@\t\r")
FEW_TEXTS = 1000
MOST_WORKBOOK_ROWS = 2**20 - 1
NUMBER = r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?"


def may_contain(texts: pd.Series, *marks: str) -> bool:
    """Search all of a column's bytes at once, to spare millions of rows a step that none of them needs."""
    column = pa.chunked_array(pa.array(texts, pa.large_string()))
    blocks = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    return any(mark.encode() in block for block in blocks for mark in marks)


def escape_formulas(texts: pd.Series) -> pd.Series:
    """Put an apostrophe before what would be a formula, as spreadsheets themselves do."""
    # pandas takes a millisecond for each of its steps, and a report has hundreds of short columns.
    is_short = len(texts) <= FEW_TEXTS
    if is_short and not any(text.startswith(FIRST_CHARACTERS) for text in texts.dropna().tolist()):
        return texts
    escaped = texts.str.replace(f"^{FORMULA_START}", r"'\1", regex=True)
    return texts.where(texts.str.fullmatch(NUMBER), escaped)


def unescape_formulas(texts: pd.Series) -> pd.Series:
    """Undo `escape_formulas`."""
    if not may_contain(texts, "'"):
        return texts
    return texts.str.replace(f"^'{FORMULA_START}", r"\1", regex=True)


def csv_text(table: pd.DataFrame, header: bool = True) -> str:
    """Write a table as CSV."""
    safe = table.copy()
    for position, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            safe.isetitem(position, escape_formulas(column.astype("string").fillna("")))
    names = escape_formulas(pd.Series(table.columns, dtype="string")).tolist()
    return str(safe.to_csv(index=False, header=names if header else False, lineterminator="\n"))


def write_csv(path: StoragePath, table: pd.DataFrame) -> None:
    """Write a table to a CSV file."""
    path.write(csv_text(table))


def read_csv_as_text(path: StoragePath) -> pd.DataFrame:
    """Read a CSV file that Longtail wrote, with every value as text."""
    with path.parsing() as stream:
        table = pd.read_csv(stream, dtype=str, na_filter=False)
    return pd.DataFrame({name: unescape_formulas(column) for name, column in table.items()})


def check_fits_a_workbook(rows: int) -> None:
    """Refuse a table that Excel could not hold."""
    if rows > MOST_WORKBOOK_ROWS:
        raise BadInput(
            f"A workbook holds {MOST_WORKBOOK_ROWS:,} rows, and this would have {rows:,}. Write CSV."
        )


def xlsx_bytes(sheets: Mapping[str, pd.DataFrame]) -> bytes:
    """Write a workbook in which all text is marked as text, and so is never a formula or a date."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    for name, table in sheets.items():
        check_fits_a_workbook(len(table))
        sheet = book.create_sheet(name)
        for row in [table.columns, *table.itertuples(index=False)]:
            cells = list(row)
            for position, value in enumerate(row):
                if isinstance(value, str):
                    cells[position] = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
                    cells[position].data_type = "s"
            sheet.append(cells)
    book.save(data := io.BytesIO())
    return data.getvalue()


def parquet_bytes(table: pd.DataFrame) -> bytes:
    """Write a table as Parquet, with checksums."""
    return bytes(table.to_parquet(index=False, write_page_checksum=True))


def write_parquet(path: StoragePath, table: pd.DataFrame) -> None:
    """Write a table to a Parquet file."""
    path.write(parquet_bytes(table))


def read_parquet(path: StoragePath) -> pd.DataFrame:
    """Read a Parquet file that Longtail wrote."""
    with path.parsing() as stream:
        return pd.read_parquet(stream, page_checksum_verification=True)


def write_arrays(path: StoragePath, arrays: Mapping[str, np.ndarray]) -> None:
    """Write named arrays."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    path.write(safetensors.numpy.save(contiguous))


def read_arrays(path: StoragePath) -> dict[str, np.ndarray]:
    """Read named arrays."""
    with path.parsing() as stream:
        return safetensors.numpy.load(stream.getvalue())
