"""The columns of a table that say, or may say, where each image comes from."""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.related.named import is_attribute, names_a_unit, names_photographers, names_sites
from search_spaces.wording import did_you_mean
from storage.collection.readers.sheets import header_key
from storage.collection.readers.table import HINT, OTHER_GROUP
from storage.fs.paths import StoragePath

# A column of one value, or of all different ones, protects nothing. Under these headers that is worth saying.
PLAIN_HEADER = re.compile(
    "group|photographer|site(id|name)?|location(id)?|camera(id)?|station|observer|recordist|recordedby|rightsholder|"
    "author|creator|deploymentid|patient(id)?"
)
MOST_HINTS = 12


class GroupColumns(NamedTuple):
    """`header` is that of `group`. `texts` are columns for a table of annotations."""

    header: str | None
    texts: dict[str, pd.Series]


def given_groups(sheet: pd.DataFrame, path: StoragePath, source: Source, usual: str | None) -> GroupColumns:
    """Take the columns that the user names, or else the one that a known form uses."""
    return _as_texts(sheet, _named_headers(sheet, path, source) or ([usual] if usual else []), [])


def found_groups(
    sheet: pd.DataFrame,
    path: StoragePath,
    source: Source,
    labels: pd.Series,
    taken: Container[str],
    known_unit: str | None = None,
) -> GroupColumns:
    """Take the columns that the user names, or else all that name a unit. Others whose values repeat are hints."""
    free = [header for header in sheet.columns.drop_duplicates(keep=False) if header and header not in taken]
    units = _named_headers(sheet, path, source)
    if source.columns.group == "none":
        return GroupColumns(None, {})
    plain = [header for header in free if PLAIN_HEADER.fullmatch(header_key(header))]
    repeating = [header for header in free if header not in units and _repeats(sheet[header])]
    if not units:
        units = [header for header in repeating if names_a_unit(header, sheet[header], labels)] or plain[:1]
        units += [known_unit] if known_unit and known_unit not in units else []
        # The first gives the groups their names, and a site's times give its bursts.
        units.sort(
            key=lambda header: (not names_sites(header), header not in plain, not names_photographers(header))
        )
    hints = [header for header in repeating if header not in units and not is_attribute(header)]
    return _as_texts(sheet, units, hints[:MOST_HINTS])


def _repeats(values: pd.Series) -> bool:
    filled = values[values != ""]
    return bool(1 < filled.nunique() < len(filled))


def _named_headers(sheet: pd.DataFrame, path: StoragePath, source: Source) -> list[str]:
    headers = list(sheet.columns)
    chosen = []
    for named in source.columns.group_headers:
        found = [header for header in headers if header == named]
        found = found or [header for header in headers if header_key(header) == header_key(named)]
        if not found:
            raise BadInput(
                f"{path} has no column {named!r}, which collection.columns.group names."
                f"{did_you_mean(named, headers)} Its columns are: {', '.join(filter(None, headers))[:500]}."
            )
        if len(found) > 1:
            raise BadInput(f"{path}: the group could be column {' or '.join(map(repr, found))}. Rename one.")
        chosen += found
    return chosen


def _as_texts(sheet: pd.DataFrame, units: Sequence[str], hints: Sequence[str]) -> GroupColumns:
    texts = {"group": sheet[units[0]]} if units else {}
    texts |= {OTHER_GROUP + header: sheet[header] for header in units[1:]}
    texts |= {HINT + header: sheet[header] for header in hints}
    return GroupColumns(units[0] if units else None, texts)
