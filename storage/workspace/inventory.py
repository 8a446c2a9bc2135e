"""What the caches hold, in a workspace and in the user's own folder."""

from collections.abc import Iterable
from typing import NamedTuple

from storage.cache.shards import local_copies_of
from storage.fs.paths import StoragePath, user_cache
from storage.workspace.disk_use import bytes_freed_by
from storage.workspace.layout import Workspace

# By the start of their names. Thumbnails are not here: a report needs them once the photographs are gone.
WORKSPACE_CACHES = {
    "features-": "features",
    "digests": "digests of the images",
    "pixel-matches": "comparisons of similar images",
    "weights": "copies of starting weights",
}
KEPT_IN_WORKSPACE = ("thumbnails", "report.stamp")
# Not here: the checksums of earlier outputs, and MLflow's stores for buckets, which may hold registered models.
USER_CACHES = {
    "digests": "digests of collections",
    "packs": "copies of buckets' images and features",
    "small-files": "copies of the small files of buckets' trials",
    "unpacked": "images unpacked from Parquet files",
    "files": "copies of the files that recipes read",
    "logs": "Ray's logs of runs in buckets",
}


class Cache(NamedTuple):
    """A file or a folder, with its size in bytes."""

    holds: str
    path: StoragePath
    size: int


def workspace_caches(workspace: Workspace) -> list[Cache]:
    """List a workspace's caches, and this machine's copies of them."""
    found = []
    for name in workspace.cache.names():
        if name not in KEPT_IN_WORKSPACE:
            holds = next(
                (text for start, text in WORKSPACE_CACHES.items() if name.startswith(start)), "resized images"
            )
            found.append((holds, workspace.cache / name))
            if not workspace.path.local:
                found.append((f"this machine's copy of {holds}", local_copies_of(workspace.cache / name)))
    return _measure(found)


def kept_states(workspace: Workspace) -> list[StoragePath]:
    """List what finished trials keep only so that training could go on. An unfinished one's checkpoint is not here."""
    folders = map(workspace.trial, workspace.results())
    return [path for folder in folders for path in (folder.state, folder.resume) if path.exists()]


def user_caches() -> list[Cache]:
    """List this user's caches."""
    return _measure((holds, StoragePath(str(user_cache())) / name) for name, holds in USER_CACHES.items())


def _measure(found: Iterable[tuple[str, StoragePath]]) -> list[Cache]:
    return [Cache(holds, path, bytes_freed_by([path])) for holds, path in found if path.exists()]
