"""Writing where the user said. A command replaces its own earlier output, and never an input."""

import getpass
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.fs.checksums import CHECKSUMS_FILE, checksum_of, read_checksums, write_checksums
from storage.fs.lock import hold_lock
from storage.fs.paths import StorageError, StoragePath, resolve_path, user_cache

STAGING_FOLDER = ".longtail-partial"
# While new files move in, this has the checksums of those that they replace.
EARLIER_CHECKSUMS = ".longtail-earlier.json"
CHECKSUM_ATTRIBUTE = "user.longtail.sha256"


def real_path(path: StoragePath) -> StoragePath:
    """Follow links."""
    return StoragePath(os.path.realpath(path.url)) if path.local else path


def is_within(path: StoragePath, folder: StoragePath) -> bool:
    """Say whether a path is a folder or lies inside it, whatever links lead there."""
    return f"{real_path(path).url}/".startswith(f"{real_path(folder).url.rstrip('/')}/")


class OutputFile:
    """The file of an `-o` option. To know it again, its checksum is kept in the user's cache and on the file itself."""

    def __init__(self, as_typed: str) -> None:
        self._as_typed = as_typed
        path = StoragePath(resolve_path(as_typed))
        # Such as /dev/stdout or a pipe: it holds nothing to lose, and cannot be replaced.
        self.is_stream = path.local and path.exists() and not (os.path.isfile(path.url) or path.is_folder())
        self.path = path if self.is_stream else real_path(path)
        self._memo = StoragePath(str(user_cache())) / "outputs" / f"{fingerprint(self.path.url)}.json"

    def check(self, inputs: Iterable[str | None], force: bool) -> None:
        """Refuse to replace what must stay. `inputs` are the files and folders that the command reads."""
        if self.is_stream or not self.path.exists():
            return
        if self.path.is_folder():
            raise BadInput(f"{self._as_typed} is a folder. Name a file with -o.")
        is_ours = self._is_ours()
        for url in filter(None, inputs):
            is_among_inputs = not is_ours and is_within(self.path, StoragePath(url))
            if is_among_inputs or self._is_same_file(StoragePath(url)):
                raise BadInput(
                    f"{self._as_typed} is one of the inputs, or lies among them, and is left as it is. "
                    "Name another file with -o."
                )
        if not (is_ours or force):
            raise BadInput(
                f"{self._as_typed} is not as this command wrote it, and is left as it is. Name another file with -o, "
                "or replace it with --force."
            )

    def _is_same_file(self, other: StoragePath) -> bool:
        if self.path.local and other.local:
            with suppress(OSError):
                return os.path.samefile(self.path.url, other.url)
        return self.path == other

    def _is_ours(self) -> bool:
        checksums = [hashlib.sha256().hexdigest()]  # an empty file holds nothing to lose
        with suppress(OSError):
            checksums += self._memo.read_json() or []
        with suppress(OSError, AttributeError):  # only some systems have attributes
            checksums.append(os.getxattr(self.path.url, CHECKSUM_ATTRIBUTE).decode())
        return checksum_of(self.path) in checksums

    def write(self, chunks: Iterable[bytes], scratch: StoragePath | None = None) -> None:
        """Write aside, in `scratch` if one is given, and put the file in place only once it is whole."""
        if self.is_stream:
            sys.stdout.flush()
            with open(self.path.url, "wb") as stream:
                stream.writelines(chunks)
            return
        checksum = hashlib.sha256()
        with self.path.replacing(scratch) as file:
            for chunk in chunks:
                checksum.update(chunk)
                with self.path.trying("write"):
                    file.write(chunk)
            # Both, since a kill may leave either.
            earlier = [checksum_of(self.path)] if self.path.exists() else []
            self._remember([*earlier, checksum.hexdigest()])
        self._remember([checksum.hexdigest()])
        with suppress(OSError, AttributeError):
            os.setxattr(self.path.url, CHECKSUM_ATTRIBUTE, checksum.hexdigest().encode())

    def _remember(self, checksums: list[str]) -> None:
        with suppress(OSError):  # a cache that cannot be written is no reason to stop
            self._memo.write_json(checksums)


@contextmanager
def replacing_files_in(
    folder: StoragePath, ours_without_record: Iterable[str] = (), force: bool = False
) -> Iterator[StoragePath]:
    """Yield an empty folder to write in. Its files then replace those that we wrote in `folder`. Others stay.

    `ours_without_record` names our files in a folder that has no checksums.
    """
    staging = folder / STAGING_FOLDER
    with _one_writer_at_a_time(folder):
        staging.remove()
        try:
            yield staging
            names = [name for name in staging.files() if name != CHECKSUMS_FILE]
            recorded = read_checksums(folder)
            if recorded is not None and not force:
                _refuse_to_replace(folder, [name for name in names if name not in recorded])
            write_checksums(staging, names)
            earlier = sorted({*_earlier_checksums(folder), *(recorded or {}).values()})
            (staging / EARLIER_CHECKSUMS).write_json(earlier)
            (staging / EARLIER_CHECKSUMS).move_to(folder / EARLIER_CHECKSUMS)
            remove_stale_files(folder, recorded or ours_without_record, keep=names)
            # The list goes first: if the rest is cut off, the folder is known as ours, and as not whole.
            for name in (CHECKSUMS_FILE, *names):
                (staging / name).move_to(folder / name)
            (folder / EARLIER_CHECKSUMS).remove()
        finally:
            with suppress(StorageError):
                staging.remove()


def _one_writer_at_a_time(folder: StoragePath) -> AbstractContextManager[object]:
    """On this machine a second command waits its turn. In a bucket it is refused."""
    if not folder.local:
        return hold_lock(folder / f"{STAGING_FOLDER}-lock")
    return FileLock(
        Path(
            tempfile.gettempdir(), f"longtail-{fingerprint([getpass.getuser(), real_path(folder).url])}.lock"
        )
    )


def _earlier_checksums(folder: StoragePath) -> list[str]:
    with suppress(OSError):
        return list((folder / EARLIER_CHECKSUMS).read_json() or [])
    return []


def is_as_written(folder: StoragePath, name: str) -> bool:
    """Say whether a file is as we wrote it: last time, or the time before if the last was cut off."""
    return checksum_of(folder / name) in [
        (read_checksums(folder) or {}).get(name),
        *_earlier_checksums(folder),
    ]


def _refuse_to_replace(folder: StoragePath, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise BadInput(
                f"{folder / name} is not Longtail's, and is left as it is. Move it, or add --force."
            )


def remove_stale_files(folder: StoragePath, written_before: Iterable[str], keep: Iterable[str]) -> None:
    """Delete the files that we wrote before and no longer write, and the folders that this leaves empty."""
    for name in set(written_before) - set(keep):
        file = folder / name
        if file.is_file():
            file.remove()
        if file.parent != folder and not file.parent.names():
            file.parent.remove()
