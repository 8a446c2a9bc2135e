"""Dataclasses as JSON files: the one reader and the one writer of every record."""

from dataclasses import asdict
from typing import Any, TypeVar

from search_spaces.config.keys import from_dict
from storage.fs.paths import DamagedFile, StoragePath

Record = TypeVar("Record")


def read_record(path: StoragePath, kind: type[Record]) -> Record | None:
    """Read a record, or return nothing if its file is absent."""
    plain = path.read_json()
    if plain is None:
        return None
    try:
        record: Record = from_dict(kind, plain)
    except (AttributeError, KeyError, TypeError):
        raise DamagedFile.at(path, "it does not have the expected keys") from None
    return record


def write_record(path: StoragePath, record: Any, omit_none: bool = False) -> None:
    """Write a record. With `omit_none`, a field that does not apply is left out rather than written as null."""
    plain = asdict(record, dict_factory=_without_none) if omit_none else asdict(record)
    path.write_json(plain)


def _without_none(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None}
