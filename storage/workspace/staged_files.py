"""Users' files that trials read. The workspace has a copy of each, for workers that cannot see the original."""

from search_spaces.errors import BadInput
from search_spaces.hashing import digest
from storage.fs.paths import StoragePath


def stage_file(url: str, file_digest: str, cache: StoragePath) -> None:
    """Copy a file into the workspace."""
    _copy_of(file_digest, cache).write(read_staged_file(url, file_digest, cache))


def read_staged_file(url: str, file_digest: str, cache: StoragePath) -> bytes:
    """Read the copy or the original, whichever has the digest that the trial's id stands for."""
    for file in (_copy_of(file_digest, cache), StoragePath(url)):
        if file.exists() and digest(data := file.read()) == file_digest:
            return data
    raise BadInput(f"{StoragePath(url)} has changed or gone since the trial was planned. Run again.")


def _copy_of(file_digest: str, cache: StoragePath) -> StoragePath:
    return cache / "weights" / file_digest
