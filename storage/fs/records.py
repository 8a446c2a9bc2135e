"""Dataclasses as JSON files: the one reader and the one writer of every record."""

import types
import typing
from dataclasses import asdict, is_dataclass
from typing import Any, TypeVar

from search_spaces.config.keys import field_types, from_dict
from storage.fs.paths import DamagedFile, StoragePath

Record = TypeVar("Record")


def read_record(path: StoragePath, kind: type[Record]) -> Record | None:
    """Read a record, or return nothing if its file is absent."""
    plain = path.read_json()
    if plain is None and not path.exists():
        return None
    try:
        record: Record = from_dict(kind, plain)
    except (AttributeError, KeyError, TypeError):
        raise DamagedFile.at(path, "it does not have the expected keys") from None
    if not _fits(record, kind):
        raise DamagedFile.at(path, "a value has the wrong type")
    return record


def _fits(value: Any, hint: Any) -> bool:
    """Say whether a value is of the type that a field declares."""
    origin = typing.get_origin(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        fields = field_types(hint).items()
        return type(value) is hint and all(
            any(_fits(getattr(value, name), member) for member in members) for name, members in fields
        )
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(item, typing.get_args(hint)[0]) for item in value)
    if origin is types.UnionType:
        return any(_fits(value, member) for member in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    return hint is Any or isinstance(value, int | float if hint is float else origin or hint)


def write_record(path: StoragePath, record: Any, omit_none: bool = False) -> None:
    """Write a record. With `omit_none`, a field that does not apply is left out rather than written as null."""

    def as_dict(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if not (omit_none and value is None)}

    path.write_json(asdict(record, dict_factory=as_dict))
