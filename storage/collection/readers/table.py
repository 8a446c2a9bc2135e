"""What every reader returns, and the limit that they share."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath

MAX_ROWS = 20_000_000


@dataclass(frozen=True)
class Annotations:
    """A table of text with `image`, `label`, and perhaps `group` and `split`. Images start from `root`."""

    table: pd.DataFrame
    root: StoragePath
    read_as: str
    columns: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def distinct_names(names: dict[str, str]) -> dict[str, str]:
    """Add the id to each name that two classes share, so that they stay two classes."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def check_row_limit(rows: int, path: StoragePath) -> None:
    """Refuse a collection that is over the limit."""
    if rows > MAX_ROWS:
        raise BadInput(
            f"{path} is over the limit of {MAX_ROWS // 10**6} million rows ({MAX_ROWS:,}) a collection."
        )


def read_within_limit(path: StoragePath, row_mark: bytes = b"\n", header: int = 1) -> bytes:
    """Read a file, having first counted its rows without holding it in memory."""
    rows = -header
    with path.open() as file:
        while block := file.read(1 << 22):
            rows += block.count(row_mark)
            check_row_limit(rows, path)
    return path.read()
