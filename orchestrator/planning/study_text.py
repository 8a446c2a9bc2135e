"""Settings as a study file should spell them."""

from dataclasses import asdict
from typing import Any

from search_spaces.config.keys import flatten
from search_spaces.config.study import Source
from storage.fs.links import relative_if_near
from storage.fs.paths import StoragePath


def collection_keys(source: Source, study_file: StoragePath) -> str | dict[str, Any]:
    """List the `collection` keys that differ from their defaults. A path that is alone needs no key."""
    defaults = flatten(asdict(Source()))
    keys = {key: value for key, value in flatten(asdict(source)).items() if value != defaults[key]}
    keys |= source.changed_paths(lambda path: relative_if_near(path, study_file.parent))
    return keys["path"] if list(keys) == ["path"] else keys
