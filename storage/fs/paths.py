"""Folders on any fsspec store, with writes that appear whole or not at all."""

import errno
import io
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from search_spaces.errors import BadInput
from storage.fs.retries import with_retries

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class StorageError(OSError):
    """A store could not be read or written."""


class StorageFailedDuringRun(StorageError):
    """A store failed once computing had begun, so the user's input is not to blame."""


class DamagedFile(StorageError):
    """A file that Longtail wrote no longer holds what it should."""

    @classmethod
    def at(cls, path: "StoragePath", problem: object) -> "DamagedFile":
        return cls(f"{path} is damaged ({problem}). Restore it, or delete it to redo it.")


def is_url(location: str) -> bool:
    """Tell a URL from a local path."""
    return "://" in location


def redact(text: str) -> str:
    """Hide the credentials in any URL."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(
        r"(?i)([?&][\w-]*(?:token|signature|sig|key|password|credential)[\w-]*=)[^&\s]+", r"\1***", text
    )


def resolve_path(location: str, base: str = ".") -> str:
    """Turn what a user typed into a URL or an absolute path, starting from `base` if it is relative."""
    location = location.removeprefix("file://")
    if location.startswith("memory://"):
        raise BadInput(f"{location}: memory:// is private to one process. Use a folder or a bucket.")
    if redact(location) != location:
        raise BadInput(f"{redact(location)} holds a credential. Give credentials through the environment.")
    if is_url(location):
        return location.rstrip("/")
    is_real_name = os.sep == "/" and "\\" in location and os.path.exists(os.path.join(base, location))
    location = os.path.expanduser(location if is_real_name else location.replace("\\", "/"))
    if os.name != "nt" and re.match(r"[A-Za-z]:/", location):
        raise BadInput(f"{location} is a Windows path, and this is not Windows. Give a path on this machine.")
    if is_url(base) and not os.path.isabs(location):
        scheme, _, path = base.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(path, location))}"
    return Path(os.path.abspath(os.path.join(base, location))).as_posix()


def user_cache() -> Path:
    """Return this machine's folder for copies of remote things."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"


@cache
def _filesystem(protocol: str, process: int) -> Any:
    """Open a store once in each process: its connections do not survive a fork."""
    try:
        # A cached listing would hide what another process has written since.
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError as error:
        fix = f"Install Longtail with its [{EXTRAS[protocol]}] extra." if protocol in EXTRAS else str(error)
        raise BadInput(f"{protocol}:// needs a package that is not installed. {fix}") from None
    except ValueError:
        raise BadInput(f"{protocol}:// is not a kind of store that fsspec knows.") from None


@dataclass(frozen=True)
class StoragePath:
    """A file or a folder, by absolute path or URL."""

    url: str

    def __truediv__(self, name: str) -> "StoragePath":
        if is_url(name) or os.path.isabs(name):
            return StoragePath(name)
        return StoragePath(f"{self.url.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def local(self) -> bool:
        return not is_url(self.url)

    @property
    def on_the_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @property
    def ending(self) -> str:
        """What follows the name's last dot, in lower case."""
        return self.name.rpartition(".")[2].lower()

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "StoragePath":
        return StoragePath(posixpath.dirname(self.url))

    @property
    def fs(self) -> Any:
        if self.local:
            return LocalFileSystem()
        protocol = self.url.partition("://")[0]
        return _filesystem(protocol, os.getpid())

    @property
    def path(self) -> str:
        """The path as its filesystem spells it."""
        return str(self.fs._strip_protocol(self.url))

    @contextmanager
    def trying(self, verb: str) -> Iterator[None]:
        """Give every store's own errors one type and a clear message. Absence stays `FileNotFoundError`."""
        try:
            yield
        except (FileNotFoundError, StorageError, BadInput):
            raise
        except Exception as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full. Free some space and run again" if full else redact(str(error))
            raise StorageError(f"Cannot {verb} {self}: {cause}") from error

    def _ask(self, request: Callable[[str], Any]) -> Any:
        """Make a request about this path. A bucket's client retries by itself, and the web's does not."""
        return with_retries(lambda: request(self.path)) if self.on_the_web else request(self.path)

    def kind(self) -> str | None:
        """Return `file`, `directory`, or nothing if it is absent."""
        if self.local and not os.path.exists(self.url):
            return None
        with suppress(FileNotFoundError), self.trying("reach"):
            return str(self._ask(self.fs.info)["type"])
        return None

    def exists(self) -> bool:
        return self.kind() is not None

    def is_file(self) -> bool:
        return self.kind() == "file"

    def is_folder(self) -> bool:
        return self.kind() == "directory"

    def folder(self) -> "StoragePath":
        """Return this folder, or the one that this file is in."""
        return self if self.is_folder() else self.parent

    def names(self) -> list[str]:
        """List a folder's entries; none if it is absent."""
        with suppress(FileNotFoundError), self.trying("list"):
            paths = os.listdir(self.url) if self.local else self.fs.ls(self.path, detail=False)
            paths = [path.rstrip("/") for path in paths]
            return sorted(posixpath.basename(path) for path in paths if path != self.path)
        return []

    def open(self) -> Any:
        with self.trying("read"):
            return io.BytesIO(self.read()) if self.on_the_web else self.fs.open(self.path, "rb")

    def open_to_write(self) -> Any:
        """Open for text that is written bit by bit."""
        with self.trying("write"):
            if self.local:
                os.makedirs(self.parent.url, exist_ok=True)
            return self.fs.open(self.path, "w", encoding="utf-8", newline="")

    def read(self) -> bytes:
        with self.trying("read"):
            return bytes(self._ask(self.fs.cat_file))

    def read_json(self) -> Any:
        """Return the file's value, or nothing if it is absent."""
        try:
            return json.loads(self.read())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise DamagedFile.at(self, error) from None

    def write(self, data: bytes | memoryview | str) -> None:
        """Replace the file in one step. A bucket does that by itself."""
        data = data.encode() if isinstance(data, str) else data
        with self.trying("write"):
            if not self.local:
                self.fs.pipe_file(self.path, bytes(data))
                return
            os.makedirs(self.parent.url, exist_ok=True)
            partial = Path(f"{self.parent.url}/.{uuid.uuid4().hex}.partial")
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.url)
            finally:
                partial.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    def remove(self) -> None:
        """Delete a file, or a folder with all in it, if it is there."""
        with suppress(FileNotFoundError), self.trying("delete"):
            self.fs.rm(self.path, recursive=True)

    def copy_into(self, folder: "StoragePath") -> None:
        """Copy the files of this folder and of those under it."""
        for name in self.names():
            if (self / name).is_folder():
                (self / name).copy_into(folder / name)
            elif not name.startswith("."):
                (folder / name).write((self / name).read())


def decode_text(data: bytes, path: StoragePath) -> str:
    """Decode a file that a user saved."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
