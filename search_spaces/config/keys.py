"""Dotted keys: the one vocabulary of grids, searches, `--set`, result columns and MLflow parameters.

Sections are plain dataclasses, so that a trial can read them without pydantic. A default is part of the
workspace format: trial ids leave out the settings that have theirs, so one must never change.
"""

import dataclasses
import json
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import cache
from typing import Any, ClassVar, NamedTuple


def nest(key: str, value: Any) -> dict[str, Any]:
    """Turn `a.b` and a value into `{a: {b: value}}`."""
    first, _, rest = key.partition(".")
    return {first: nest(rest, value) if rest else value}


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay mappings over one another, key by key."""
    merged = dict(base)
    for override in overrides:
        for key, value in override.items():
            if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
                merged[key] = merge(merged[key], value)
            else:
                merged[key] = value
    return merged


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give each value in nested mappings its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def within(key: str, section: str) -> bool:
    """Say whether a dotted key is this section, or lies inside it."""
    return key == section or key.startswith(f"{section}.")


def without_sections(dotted: Mapping[str, Any], sections: Sequence[str]) -> dict[str, Any]:
    """Drop the keys that lie in any of these sections."""
    return {
        key: value for key, value in dotted.items() if not any(within(key, section) for section in sections)
    }


def last_part(key: str) -> str:
    """Shorten `training.lr` to `lr`."""
    return key.rpartition(".")[2]


def without_keys(nested: Mapping[str, Any], keys: Iterable[str], prefix: str = "") -> dict[str, Any]:
    """Take some dotted keys out of a nested mapping."""
    return {
        key: without_keys(value, keys, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in nested.items()
        if prefix + key not in keys
    }


def as_text(value: Any) -> str:
    """Write a setting's value as a study file would."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def field_types(section: type) -> dict[str, tuple[Any, ...]]:
    """Map each field of a dataclass to the types that its annotation allows."""
    hints = typing.get_type_hints(section)
    return {field.name: _union_members(hints[field.name]) for field in dataclasses.fields(section)}


def _union_members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


class DeclaredKey(NamedTuple):
    """A setting or a section: its dotted name, its declaration, and the types that it allows."""

    name: str
    field: dataclasses.Field[Any]
    types: tuple[Any, ...]


def declared_keys(section: Any, prefix: str = "") -> Iterator[DeclaredKey]:
    """Yield every setting and section in a dataclass, at any depth."""
    for declared in dataclasses.fields(section):
        allowed = field_types(section)[declared.name]
        yield DeclaredKey(prefix + declared.name, declared, allowed)
        for inner in filter(dataclasses.is_dataclass, allowed):
            yield from declared_keys(inner, f"{prefix}{declared.name}.")


def from_dict(section: Any, plain: Mapping[str, Any]) -> Any:
    """Rebuild a dataclass from JSON that was valid when written. What it lacks takes its default."""
    allowed = field_types(section)
    return section(**{name: _from_json(value, allowed[name]) for name, value in plain.items()})


def _from_json(value: Any, allowed: tuple[Any, ...]) -> Any:
    if isinstance(value, Mapping):
        section = next(filter(dataclasses.is_dataclass, allowed), None)
        return from_dict(section, value) if section else value
    if isinstance(value, list | tuple):
        item_types = tuple(item for hint in allowed for item in typing.get_args(hint))
        return tuple(_from_json(item, item_types) for item in value)
    return value


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. pydantic reads the description and the limits from the field's metadata."""
    metadata = {"description": description, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    """A mapping in a study file."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}
