"""Dotted keys: the one vocabulary of grids, searches, `--set`, result columns and MLflow parameters."""

import dataclasses
import json
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any


def nest(key: str, value: Any) -> dict[str, Any]:
    """Turn `a.b` and a value into `{a: {b: value}}`."""
    first, _, rest = key.partition(".")
    return {first: nest(rest, value) if rest else value}


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay mappings over one another, key by key."""
    merged = dict(base)
    for override in overrides:
        for key, value in override.items():
            both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both else value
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


def as_text(value: Any) -> str:
    """Write a setting's value as a study file would."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def field_types(section: type) -> dict[str, tuple[Any, ...]]:
    """Map each field of a dataclass to the types that its annotation allows."""
    hints = typing.get_type_hints(section)
    unions = (typing.Union, type(int | None))
    return {
        field.name: typing.get_args(hint)
        if typing.get_origin(hint := hints[field.name]) in unions
        else (hint,)
        for field in dataclasses.fields(section)
    }


def declared(
    section: type, prefix: str = ""
) -> Iterator[tuple[str, dataclasses.Field[Any], tuple[Any, ...]]]:
    """Yield the dotted key, the field and the allowed types of every setting and section."""
    for field in dataclasses.fields(section):
        types = field_types(section)[field.name]
        yield prefix + field.name, field, types
        for inner in filter(dataclasses.is_dataclass, types):
            yield from declared(inner, f"{prefix}{field.name}.")  # type: ignore[arg-type]


def from_dict(section: Any, plain: Mapping[str, Any]) -> Any:
    """Rebuild a dataclass from JSON that was valid when written. What it lacks takes its default."""
    values = {}
    for name, value in plain.items():
        inner = [one for one in field_types(section)[name] if dataclasses.is_dataclass(one)]
        if inner and isinstance(value, Mapping):
            value = from_dict(inner[0], value)
        values[name] = tuple(value) if isinstance(value, list) else value
    return section(**values)
