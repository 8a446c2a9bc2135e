"""A bucket's folder, listed once, so that looking for a file or reading one again costs no request."""

import base64
import hashlib
import io
import posixpath
import threading
from bisect import bisect_left, insort
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any

LARGEST_COPIED = 4 << 20
# Beside a larger file: its ETag and its SHA-256, so that checking it needs no download while the ETag stays.
RECEIPT_ENDING = ".sha256"


class Listing:
    """Stands in for an fsspec filesystem under one folder, while no other process writes there.

    Small files are copied to the folder `copies` and named by their MD5, which a bucket's listing gives. So no copy
    can be out of date. A store that lists no MD5 is asked once for each listing.
    """

    def __init__(self, fs: Any, reading_fs: Any, folder: str, copies: Path) -> None:
        self._fs = fs
        self._reading_fs = reading_fs
        self._copies = copies
        self._lock = threading.Lock()
        found = fs.find(folder, detail=True)
        self._files = {path: info | {"md5": _listed_md5(info)} for path, info in found.items()}
        self._paths = sorted(self._files)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)

    def find(self, path: str) -> list[str]:
        with self._lock:
            later = islice(self._paths, bisect_left(self._paths, f"{path}/"), None)
            inside = list(takewhile(lambda each: each.startswith(f"{path}/"), later))
        return [path] * (path in self._files) + inside

    def ls(self, path: str, detail: bool = False) -> list[Any]:
        if detail:
            return list(self._fs.ls(path, detail=True))
        return list(
            {f"{path}/{each[len(path) + 1 :].partition('/')[0]}" for each in self.find(path) if each != path}
        )

    def info(self, path: str) -> dict[str, Any]:
        if info := self._files.get(path):
            return dict(info)
        if self.find(path):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ukey(self, path: str) -> str:
        self.info(path)
        return str(self._fs.ukey(path))

    def cat_file(self, path: str) -> bytes:
        info = self._files.get(path)
        if info is None:
            raise FileNotFoundError(path)
        with suppress(OSError):
            if _md5(data := (self._copies / info["md5"]).read_bytes()) == info["md5"]:
                return data
        data = self._reading_fs.cat_file(path)
        info["md5"] = self._keep_copy(data)
        return data

    def open(self, path: str, mode: str) -> IO[bytes]:
        is_small = self.info(path)["size"] <= LARGEST_COPIED
        return io.BytesIO(self.cat_file(path)) if is_small else self._fs.open(path, mode)

    def pipe_file(self, path: str, data: bytes, **options: Any) -> None:
        md5 = self._keep_copy(data)
        answer = self._fs.pipe_file(path, data, **options)
        known = {"md5": md5} if md5 else {"sha256": hashlib.sha256(data).hexdigest()}
        self._add(path, len(data), known | (answer if isinstance(answer, dict) else {}))

    def put_file(self, source: str, path: str) -> None:
        self._fs.put_file(source, path)
        self._add(path, Path(source).stat().st_size, {})

    def cp_file(self, source: str, path: str) -> None:
        self._fs.cp_file(source, path)
        info = self._fs.info(path)
        self._add(path, info["size"], info | {"md5": _listed_md5(info)})

    def rm_file(self, path: str) -> None:
        self._fs.rm_file(path)
        with self._lock:
            if self._files.pop(path, None):
                del self._paths[bisect_left(self._paths, path)]

    def checksum(self, path: str) -> str:
        """Give a file's SHA-256."""
        info = self.info(path)
        if info["size"] <= LARGEST_COPIED:
            return hashlib.sha256(self.cat_file(path)).hexdigest()
        version = _version(info) or _version(self._fs.info(path))
        receipt = f"{posixpath.dirname(path)}/.{posixpath.basename(path)}{RECEIPT_ENDING}"
        with suppress(FileNotFoundError):
            checksum, _, of_version = self.cat_file(receipt).decode(errors="replace").partition(" ")
            if version and of_version == version:
                return checksum
        if not (checksum := info.get("sha256", "")):
            with self._fs.open(path, "rb") as stream:
                checksum = hashlib.file_digest(stream, "sha256").hexdigest()
        self.pipe_file(receipt, f"{checksum} {version}".encode())
        return checksum

    def _add(self, path: str, size: int, known: dict[str, Any]) -> None:
        with self._lock:
            if path not in self._files:
                insort(self._paths, path)
            self._files[path] = {"md5": ""} | known | {"name": path, "type": "file", "size": size}

    def _keep_copy(self, data: bytes) -> str:
        if len(data) > LARGEST_COPIED:
            return ""
        md5 = _md5(data)
        with suppress(OSError):
            self._copies.mkdir(parents=True, exist_ok=True)
            (self._copies / md5).write_bytes(data)
        return md5


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def _version(info: dict[str, Any]) -> str:
    """S3's ETag, or Google's hash."""
    return str(info.get("ETag") or info.get("crc32c") or "").strip('"')


def _listed_md5(info: dict[str, Any]) -> str:
    md5 = base64.b64decode(info["md5Hash"]).hex() if "md5Hash" in info else _version(info)
    return md5 if md5.isalnum() else ""
