"""What a table says once for several rows: on the first of them, or in another table beside it."""

from collections.abc import Collection, Container, Iterator
from contextlib import suppress

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.related.named import is_id, names_a_unit
from storage.collection.readers.sheets import header_key, read_sheet
from storage.fs.paths import StoragePath

LEAST_MATCHED = 0.9
MOST_TABLES_TRIED = 20


def key_of_first_rows(sheet: pd.DataFrame, labels: pd.Series, taken: Container[str]) -> str | None:
    """Find the column that names a thing, such as a product, whose label stands only on the first of its rows."""
    is_blank = labels == ""
    if not 1 < is_blank.sum() < len(labels) - 1:
        return None
    for header in (header for header in sheet.columns.drop_duplicates(keep=False) if header not in taken):
        keys = sheet[header].str.strip()
        is_first = keys != keys.shift()
        follows_a_label = is_blank & ~is_first & (keys != "") & (~is_blank).groupby(keys).transform("any")
        is_once = keys[is_first & (keys != "")].is_unique and not (~is_blank & ~is_first & (keys != "")).any()
        if (
            is_once
            and keys[follows_a_label].nunique() > 1
            and follows_a_label.sum() >= (is_blank & ~is_first).sum() / 2
        ):
            return str(header)
    return None


def joined_groups(
    sheet: pd.DataFrame, path: StoragePath, labels: pd.Series, taken: Container[str]
) -> pd.DataFrame:
    """Take the photographers, sites and the like from the tables beside this one that describe one of its ids."""
    ids = {
        header_key(header): header
        for header in sheet.columns.drop_duplicates(keep=False)
        if header not in taken and is_id(header)
    }
    own = set(map(header_key, sheet.columns))
    joined = {}
    for file, other in _tables_beside(path, ids):
        for key in (header for header in other.columns if header_key(header) in ids):
            values = sheet[ids[header_key(key)]].str.strip()
            rows = other.set_index(other[key].str.strip()).drop(index="", errors="ignore")
            if not rows.index.is_unique or not values[values != ""].isin(rows.index).mean() >= LEAST_MATCHED:
                continue
            for header in (header for header in rows.columns if header_key(header) not in own):
                column = values.map(rows[header]).fillna("").astype(str)
                # What is the same for a whole class, as a table of species has it, says nothing of an image's origin.
                describes_classes = values.groupby(labels).nunique().max() == 1
                if column.nunique() > 1 and not describes_classes and names_a_unit(header, column, labels):
                    joined[f"{file.name} {header}"] = column
    return pd.DataFrame(joined, sheet.index)


def _tables_beside(path: StoragePath, ids: Collection[str]) -> Iterator[tuple[StoragePath, pd.DataFrame]]:
    if not ids or path.on_the_web:
        return
    files = [path.parent / name for name in path.parent.names() if name != path.name]
    for file in [file for file in files if file.ending in ("csv", "tsv") and file.is_file()][
        :MOST_TABLES_TRIED
    ]:
        with file.open() as stream:
            first_line = header_key(stream.read(1 << 14).decode(errors="replace").partition("\n")[0])
        if any(key in first_line for key in ids):
            with suppress(BadInput):
                table = read_sheet(file, lambda cells: sum(header_key(cell) in ids for cell in cells))
                yield file, table[table.columns.drop_duplicates(keep=False)]
