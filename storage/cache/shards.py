"""A cache of blobs by image digest, packed many to a file. Anything in it can be lost or damaged."""

import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from search_spaces.hashing import digest, fingerprint
from storage.fs.paths import StoragePath, user_cache

ENTRY = np.dtype([("digest", "S32"), ("offset", "<i8"), ("length", "<i8"), ("crc", "<u4")])
FETCH_THREADS = 8


def write_shard(folder: StoragePath, blobs: Mapping[str, bytes]) -> None:
    """Add one pack. Its index goes last, and is named by its own digest."""
    entries = np.zeros(len(blobs), ENTRY)
    entries["digest"] = list(blobs)
    entries["length"] = [len(blob) for blob in blobs.values()]
    entries["offset"] = np.cumsum(entries["length"]) - entries["length"]
    entries["crc"] = [zlib.crc32(blob) for blob in blobs.values()]
    name = digest(entries.tobytes())
    for suffix, data in (("pack", b"".join(blobs.values())), ("index", entries.tobytes())):
        if not folder.local:
            StoragePath(str(_on_this_node(folder / f"{name}.{suffix}"))).write(data)
        (folder / f"{name}.{suffix}").write(data)


def _on_this_node(file: StoragePath) -> Path:
    return Path(file.url) if file.local else user_cache() / "packs" / fingerprint(file.parent.url) / file.name


def _fetch(file: StoragePath) -> Path:
    """Bring a remote file to this node, once for all the processes on it."""
    copy = _on_this_node(file)
    if not file.local and not copy.exists():
        from filelock import FileLock

        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{copy}.lock"), suppress(FileNotFoundError):
            if not copy.exists():
                StoragePath(str(copy)).write(file.read())
    return copy


@dataclass(frozen=True)
class ShardLookup:
    """Where the blobs of some images are. `pack` is -1 for those that are in none."""

    folder: StoragePath
    names: list[str]
    pack: np.ndarray
    entries: np.ndarray

    @classmethod
    def find(cls, folder: StoragePath, digests: Sequence[str]) -> "ShardLookup":
        """Look up images, one index at a time, so that memory does not grow with the cache."""
        wanted, positions = np.unique(np.array(digests, dtype="S32"), return_inverse=True)
        pack, entries = np.full(len(wanted), -1, np.int32), np.zeros(len(wanted), ENTRY)
        files = set(folder.names()) if len(wanted) else set()
        names = sorted(
            f.removesuffix(".index") for f in files if f.endswith(".index") and f[:-5] + "pack" in files
        )
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            for number, copy in enumerate(pool.map(_fetch, [folder / f"{name}.index" for name in names])):
                with suppress(FileNotFoundError):
                    data = copy.read_bytes()
                    if digest(data) != names[number]:
                        _discard(folder, names[number])
                        continue
                    index = np.frombuffer(data, ENTRY)
                    at = np.searchsorted(wanted, index["digest"]).clip(max=len(wanted) - 1)
                    hit = (wanted[at] == index["digest"]) & (pack[at] < 0)
                    pack[at[hit]], entries[at[hit]] = number, index[hit]
        return cls(folder, names, pack[positions], entries[positions])

    @property
    def missing(self) -> np.ndarray:
        return np.flatnonzero(self.pack < 0)

    def fetch(self) -> "ShardLookup":
        """Bring the packs that hold these images to this node, several at a time."""
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            list(
                pool.map(
                    _fetch, [self.folder / f"{self.names[n]}.pack" for n in np.unique(self.pack) if n >= 0]
                )
            )
        return self

    def read(self, position: int) -> bytes | None:
        """Return one blob, or nothing if it is absent or damaged. A damaged pack leaves the cache."""
        if self.pack[position] < 0:
            return None
        name, (_, offset, length, crc) = self.names[self.pack[position]], self.entries[position].item()
        with suppress(FileNotFoundError), _on_this_node(self.folder / f"{name}.pack").open("rb", 0) as file:
            file.seek(offset)
            blob = file.read(length)
            if zlib.crc32(blob) == crc:
                return blob
            _discard(self.folder, name)
        return None


def _discard(folder: StoragePath, name: str) -> None:
    for file in (folder / f"{name}.index", folder / f"{name}.pack"):
        file.remove()
        _on_this_node(file).unlink(missing_ok=True)
