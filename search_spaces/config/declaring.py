"""Declaring a setting once, with its default, its limits and its help.

Sections are plain dataclasses, so that a trial can read them without pydantic. A default is part of the
workspace format: trial ids leave out the settings that have theirs, so one must never change.
"""

from dataclasses import field
from typing import Any, ClassVar


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. pydantic reads the description and the limits from the field's metadata."""
    metadata = {"description": description, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    """A mapping in a study file."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}
