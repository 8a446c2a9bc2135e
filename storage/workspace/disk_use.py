"""The bytes that deleting some files really frees."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from storage.fs.paths import StoragePath


def bytes_freed_by(paths: Iterable[StoragePath]) -> int:
    """Add up these files and folders. A file with a hard link elsewhere stays on the disk, and counts for nothing."""
    total = 0
    names: Counter[tuple[int, int]] = Counter()
    for path in paths:
        if not path.local:
            with path.trying("list"):
                total += path.fs.du(path.path)
            continue
        files = [Path(folder, name) for folder, _, inside in os.walk(path.url) for name in inside]
        for stat in (file.lstat() for file in files + [Path(path.url)] * path.is_file()):
            names[stat.st_dev, stat.st_ino] += 1
            total += stat.st_size * (names[stat.st_dev, stat.st_ino] == stat.st_nlink)
    return total
