"""Tables as CSV and Parquet. Text that a spreadsheet would run as a formula is kept as text."""

import pandas as pd
import pyarrow as pa

from storage.fs.paths import StoragePath

# Apostrophes before a formula are matched too, so that text which starts with one survives the round trip.
FORMULA_START = r"('*[=+\-@\t\r])"
FIRST_CHARACTERS = tuple("'=+-@\t\r")
FEW_TEXTS = 1000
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
