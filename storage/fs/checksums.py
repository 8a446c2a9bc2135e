"""`checksums.json`: which files Longtail wrote in a folder, and what each held."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

import safetensors

from storage.fs.paths import MAKE_IT_AGAIN, DamagedFile, StoragePath

CHECKSUMS_FILE = "checksums.json"
# Sound weights have no run of zero bytes that is this long, or this large a share of their file.
LONGEST_ZERO_RUN = 1 << 20
LARGEST_ZERO_SHARE = 0.05
SHORTEST_SUSPECT_RUN = 256


def checksum_of(file: StoragePath) -> str:
    """Return a file's SHA-256, as `sha256sum` prints it."""
    if listing := file.listing:
        with file.trying("read"):
            return listing.checksum(file.path)
    with file.open() as stream, file.trying("read"):
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_checksums(folder: StoragePath, names: Iterable[str]) -> None:
    """Record these files of a folder, by their relative paths."""
    checksums = {name: checksum_of(folder / name) for name in sorted(names) if name != CHECKSUMS_FILE}
    (folder / CHECKSUMS_FILE).write_json(checksums)


def read_checksums(folder: StoragePath) -> dict[str, str] | None:
    """Return a folder's checksums. A list that is damaged is as good as none."""
    with suppress(DamagedFile):
        checksums = (folder / CHECKSUMS_FILE).read_json()
        if isinstance(checksums, dict) and all(map(_stays_inside, checksums)):
            return checksums
    return None


def _stays_inside(name: str) -> bool:
    return not {"", ".", ".."}.intersection(name.split("/"))


def check_files(folder: StoragePath, names: Iterable[str] | None = None) -> bool:
    """Raise `DamagedFile` if any recorded file, or any of these, has changed. Say whether there was a record."""
    checksums = read_checksums(folder)
    if checksums is None:
        return False
    for name in checksums.keys() if names is None else checksums.keys() & set(names):
        try:
            is_intact = checksum_of(folder / name) == checksums[name]
        except FileNotFoundError:
            raise DamagedFile.missing(folder / name) from None
        if not is_intact:
            raise DamagedFile.at(folder / name, "it has changed since it was written", MAKE_IT_AGAIN)
    return True


def check_weights_file(file: StoragePath) -> None:
    """Check a safetensors file by its checksum. Without one, look for the marks of a file cut short or zeroed."""
    if check_files(file.parent, [file.name]):
        return
    with file.parsing() as stream:
        data = stream.getvalue()
        safetensors.deserialize(data)
        suspect_run = min(LONGEST_ZERO_RUN, max(SHORTEST_SUSPECT_RUN, int(LARGEST_ZERO_SHARE * len(data))))
        if bytes(suspect_run) in data:
            raise ValueError("a part of it is all zeros")
