"""Folders on any fsspec store, with writes that appear whole or not at all."""

import errno
import io
import json
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from search_spaces.errors import BadInput
from storage.fs.listing import Listing
from storage.fs.retries import with_retries

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
S3 = ("s3", "s3a")
S3_CONNECTIONS = 64  # botocore keeps 10, and further requests wait for one
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
CREATION_GUARD = ".lock.json.guard"
# Requests to a bucket mostly wait, so many are made at once.
REMOTE_THREADS = 16
DELETE_IT = "delete it, and `longtail run` writes it again"
MAKE_IT_AGAIN = "make it again: `longtail run` repairs a workspace, and `export` or `fit` an exported model"

AnyPath = str | os.PathLike[str]

# By the URL of their folder
_listings: dict[str, Listing] = {}
os.register_at_fork(after_in_child=_listings.clear)


class StorageError(OSError):
    """A store could not be read or written."""


class StorageFailedDuringRun(StorageError):
    """A store failed once computing had begun, so the user's input is not to blame."""


class DamagedFile(StorageError):
    """A file that Longtail wrote no longer holds what it should. `finding` is the message without its advice."""

    finding = ""

    @classmethod
    def at(cls, path: "StoragePath", problem: object, advice: str = DELETE_IT) -> "DamagedFile":
        return cls._of(f"{path} is damaged ({problem})", advice)

    @classmethod
    def missing(cls, path: "StoragePath", advice: str = MAKE_IT_AGAIN) -> "DamagedFile":
        return cls._of(f"{path} is missing", advice)

    @classmethod
    def _of(cls, finding: str, advice: str) -> "DamagedFile":
        error = cls(f"{finding}. Restore it from a copy, or {advice}.")
        error.finding = finding
        return error


def is_url(location: str) -> bool:
    """Tell a URL from a local path."""
    return "://" in location


def redact(text: str) -> str:
    """Hide the credentials in any URL."""
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(
        r"(?i)([?&][\w-]*(?:token|signature|sig|key|password|credential)[\w-]*=)[^&\s]+", r"\1***", text
    )


def resolve_path(location: AnyPath, base: str = ".") -> str:
    """Turn what a user typed into a URL or an absolute path, starting from `base` if it is relative."""
    location = os.fspath(location).removeprefix("file://")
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


def as_texts(paths: AnyPath | Sequence[AnyPath]) -> list[str]:
    """List one path or several, as text."""
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def user_cache() -> Path:
    """Return this machine's folder for copies of remote things."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"


@cache
def _filesystem(protocol: str, process: int, **options: Any) -> Any:
    """Open a store once in each process: its connections do not survive a fork."""
    if protocol in S3:
        configured = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": S3_CONNECTIONS} | configured
    try:
        # A cached listing would hide what another process has written since.
        return fsspec.filesystem(protocol, use_listings_cache=False, **options)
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
        return self.listing or _filesystem(self._protocol, os.getpid())

    @property
    def listing(self) -> Listing | None:
        """The listing that it lies in, if there is one now."""
        inside = f"{self.url}/"
        return next((each for url, each in list(_listings.items()) if inside.startswith(f"{url}/")), None)

    @contextmanager
    def listed(self) -> Iterator[None]:
        """List a bucket's folder once for all the threads of this process. No other may write there meanwhile."""
        if self.local or self.listing:
            yield
            return
        with self.trying("list"):
            _listings[self.url] = Listing(self.fs, self._reading_fs, self.path, user_cache() / "small-files")
        try:
            yield
        finally:
            _listings.pop(self.url, None)

    @property
    def _reading_fs(self) -> Any:
        """With more concurrency, s3fs first asks for a file's size, and reads a large one outside its retries."""
        is_plain_s3 = self._protocol in S3 and not self.listing
        return _filesystem("s3", os.getpid(), max_concurrency=1) if is_plain_s3 else self.fs

    def has_appeared(self) -> bool:
        """Say whether another process has written this file. It asks the store, whatever has been listed."""
        if self.local:
            return self.exists()
        with self.trying("reach"):
            return bool(_filesystem(self._protocol, os.getpid()).exists(self.path))

    @property
    def _protocol(self) -> str:
        return self.url.partition("://")[0]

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

    @contextmanager
    def parsing(self, advice: str = MAKE_IT_AGAIN) -> Iterator[io.BytesIO]:
        """Yield the bytes of a file that Longtail wrote. If it is absent or makes no sense, raise `DamagedFile`."""
        try:
            data = self.read()
        except FileNotFoundError:
            raise DamagedFile.missing(self) from None
        try:
            yield io.BytesIO(data)
        except (MemoryError, BadInput):
            raise
        except Exception as error:  # each parser has errors of its own
            cause = str(error).partition("\n")[0][:200] if data else "it is empty"
            raise DamagedFile.at(self, cause, advice) from None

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

    def read(self) -> bytes:
        with self.trying("read"):
            return bytes(self._ask(self._reading_fs.cat_file))

    def read_json(self, advice: str = DELETE_IT) -> Any:
        """Return the file's value, or nothing if it is absent."""
        try:
            data = self.read()
        except FileNotFoundError:
            return None
        try:
            return json.loads(data)
        except ValueError:
            raise DamagedFile.at(self, "it is not JSON" if data else "it is empty", advice) from None

    def write(self, data: bytes | memoryview | str) -> None:
        """Replace the file in one step. A bucket does that by itself."""
        data = data.encode() if isinstance(data, str) else data
        if self.local:
            with self.replacing() as file, self.trying("write"):
                file.write(data)
        else:
            with self.trying("write"):
                self.fs.pipe_file(self.path, bytes(data))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, and say whether this call did. Of several at once, only one does."""
        with self.trying("write"):
            if self.local:
                from filelock import FileLock

                with FileLock(f"{self.parent.url}/{CREATION_GUARD}"):
                    if is_new := not self.exists():
                        self.write(data)
                return is_new
            with suppress(FileExistsError):
                self.fs.pipe_file(self.path, data, mode="create")
                return True
        return False

    @contextmanager
    def replacing(self, scratch: "StoragePath | None" = None) -> Iterator[IO[bytes]]:
        """Yield a file to write bit by bit. It takes this one's place in one step, and only if all goes well."""
        folder = (scratch or self.parent).url if self.local else tempfile.gettempdir()
        partial = Path(f"{folder}/.{uuid.uuid4().hex}.partial")
        with self.trying("write"):
            os.makedirs(folder, exist_ok=True)
            file = partial.open("wb")
        try:
            yield file
            with self.trying("write"):
                file.flush()
                os.fsync(file.fileno())
                file.close()
                if self.local:
                    partial.replace(self.url)
                else:
                    self.fs.put_file(str(partial), self.path)
        finally:
            with suppress(OSError):  # on a full disk, closing fails as writing did
                file.close()
            partial.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Delete what writers that were killed have left in this folder."""
        for name in filter(PARTIAL_NAME.fullmatch, self.names()):
            (self / name).remove()

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    def remove(self) -> None:
        """Delete a file, or a folder with all in it, if it is there."""
        with suppress(FileNotFoundError), self.trying("delete"):
            if self.local:
                self.fs.rm(self.path, recursive=True)
                return
            # A bucket's `rm` would take `[` and `*` in the path as a pattern.
            with ThreadPoolExecutor(REMOTE_THREADS) as pool:
                list(pool.map(self.fs.rm_file, self.fs.find(self.path)))

    def move_to(self, target: "StoragePath") -> None:
        """Move a file within its store, replacing any that is there."""
        with target.trying("write"):
            if self.local:
                os.makedirs(target.parent.url, exist_ok=True)
                os.replace(self.url, target.url)
            else:
                target.fs.cp_file(self.path, target.path)
                self.fs.rm_file(self.path)

    def link_to(self, target: "StoragePath") -> None:
        """Give a file a second name in its store: a hard link where the disk allows, and else a copy."""
        target.remove()
        with target.trying("write"):
            if not self.local:
                return target.fs.cp_file(self.path, target.path)
            os.makedirs(target.parent.url, exist_ok=True)
            with suppress(OSError):
                return os.link(self.url, target.url)
        return target.write(self.read())

    def files(self) -> list[str]:
        """List the files under a folder, at any depth, by their relative paths."""
        with self.trying("list"):
            return sorted(path[len(self.path) :].lstrip("/") for path in self.fs.find(self.path))

    def copy_into(self, folder: "StoragePath") -> None:
        """Copy the files of this folder and of those under it."""
        for name in self.names():
            if (self / name).is_folder():
                (self / name).copy_into(folder / name)
            elif not name.startswith("."):
                (folder / name).write((self / name).read())


# The root of files that are named by their whole paths or URLs
ANYWHERE = StoragePath("/")


def decode_text(data: bytes, path: StoragePath) -> str:
    """Decode a file that a user saved."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8, which Excel calls CSV UTF-8."
        ) from None
