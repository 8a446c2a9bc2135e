"""Tables as CSV and Parquet. Text that a spreadsheet would run as a formula is kept as text."""

import io

import pandas as pd

from storage.fs.paths import StoragePath

FORMULA = r"^('*[=+\-@\t\r])"
NUMBER = r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?"


def protect(texts: pd.Series) -> pd.Series:
    """Put an apostrophe before what would be a formula, as spreadsheets themselves do."""
    return texts.where(texts.str.fullmatch(NUMBER), texts.str.replace(FORMULA, r"'\1", regex=True))


def unprotect(texts: pd.Series) -> pd.Series:
    """Undo `protect`."""
    return texts.str.replace(f"^'{FORMULA[1:]}", r"\1", regex=True)


def csv_text(table: pd.DataFrame, header: bool = True) -> str:
    """Write a table as CSV."""
    safe = table.copy()
    for place, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            safe.isetitem(place, protect(column.astype("string").fillna("")))
    names = protect(pd.Series(table.columns, dtype="string")).tolist()
    return str(safe.to_csv(index=False, header=header and names, lineterminator="\n"))


def write_csv(place: StoragePath, table: pd.DataFrame) -> None:
    """Write a table to a CSV file."""
    place.write(csv_text(table))


def write_parquet(place: StoragePath, table: pd.DataFrame) -> None:
    """Write a table to a Parquet file, with checksums."""
    place.write(table.to_parquet(index=False, write_page_checksum=True))


def read_parquet(place: StoragePath) -> pd.DataFrame:
    """Read a Parquet file that Longtail wrote."""
    with place.trying("read"):
        return pd.read_parquet(io.BytesIO(place.read()), page_checksum_verification=True)
