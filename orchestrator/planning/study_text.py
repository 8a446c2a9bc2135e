"""Settings as a study file should spell them."""

import os
from dataclasses import asdict
from typing import Any

from search_spaces.config.keys import flatten
from search_spaces.config.study import Source
from storage.fs.paths import StoragePath

MOST_STEPS_UP = 2


def path_as_written(path: str, study_file: StoragePath) -> str:
    """Write a path relative to the study file, if they lie close together."""
    if not (StoragePath(path).local and study_file.local):
        return path
    relative = os.path.relpath(path, study_file.parent.url).replace(os.sep, "/")
    return path if relative.count("../") > MOST_STEPS_UP else relative


def collection_keys(source: Source, study_file: StoragePath) -> str | dict[str, Any]:
    """List the `collection` keys that differ from their defaults. A path that is alone needs no key."""
    defaults = flatten(asdict(Source()))
    keys = {key: value for key, value in flatten(asdict(source)).items() if value != defaults[key]}
    keys |= source.changed_paths(lambda path: path_as_written(path, study_file))
    return keys["path"] if list(keys) == ["path"] else keys
