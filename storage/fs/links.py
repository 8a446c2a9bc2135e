"""A stored reference from one folder to a path, which still leads there after a project is moved or copied."""

import os
from dataclasses import dataclass

from storage.fs.paths import StoragePath, resolve_path

MOST_STEPS_UP = 2


@dataclass(frozen=True)
class Link:
    """A path in full, and relative to the folder that stores the link. Only local paths have the second."""

    absolute: str
    relative: str | None = None

    @classmethod
    def to(cls, target: str, start: StoragePath) -> "Link":
        is_local = start.local and StoragePath(target).local
        is_on_same_drive = is_local and os.path.splitdrive(target)[0] == os.path.splitdrive(start.url)[0]
        return cls(
            target, os.path.relpath(target, start.url).replace(os.sep, "/") if is_on_same_drive else None
        )

    def follow(self, start: StoragePath) -> StoragePath:
        """Prefer the target that moved along with `start`, so that a copied project uses its own files."""
        if self.relative and start.local:
            moved = StoragePath(resolve_path(self.relative, start.url))
            if moved.exists():
                return moved
        return StoragePath(self.absolute)


def moved_along(path: str, then: StoragePath, now: StoragePath) -> str:
    """Say where a path is, if it has moved along with a folder from `then` to `now`. Else it stays as it is."""
    return path if then == now else Link.to(path, then).follow(now).url


def relative_if_near(path: str, start: StoragePath) -> str:
    """Write a path relative to a folder if they lie close together, as the parts of one project do."""
    relative = Link.to(path, start).relative
    shares_a_folder = relative and os.path.dirname(shared := os.path.commonpath([path, start.url])) != shared
    return relative if relative and shares_a_folder and relative.count("../") <= MOST_STEPS_UP else path
