"""A cache of blobs by image digest, many to a file. Anything in it can be lost or damaged.

A shard is two files: `NAME.pack` holds the blobs, and `NAME.index` says where each one lies.
"""

import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from search_spaces.hashing import digest, fingerprint
from storage.fs.paths import StoragePath, user_cache
from storage.progress import heartbeat

INDEX_ENTRY = np.dtype([("digest", "S32"), ("offset", "<i8"), ("length", "<i8"), ("crc", "<u4")])
NOT_FOUND = -1
FETCH_THREADS = 8


def write_shard(folder: StoragePath, blobs: Mapping[str, bytes]) -> None:
    """Add one shard. Its index goes last, and its name is the digest of that index."""
    index = np.zeros(len(blobs), INDEX_ENTRY)
    index["digest"] = list(blobs)
    index["length"] = [len(blob) for blob in blobs.values()]
    index["offset"] = np.cumsum(index["length"]) - index["length"]
    index["crc"] = [zlib.crc32(blob) for blob in blobs.values()]
    name = digest(index.tobytes())
    for ending, data in (("pack", b"".join(blobs.values())), ("index", index.tobytes())):
        file = folder / f"{name}.{ending}"
        if not file.local:
            StoragePath(str(_local_copy(file))).write(data)
        file.write(data)


def _local_copy(file: StoragePath) -> Path:
    """Say where this node reads a file: in place, or from its copy of a bucket's."""
    if file.local:
        return Path(file.url)
    return Path(local_copies_of(file.parent).url, file.name)


def local_copies_of(folder: StoragePath) -> StoragePath:
    """Say where this node keeps its copies of a bucket's shards."""
    return StoragePath(str(user_cache() / "packs" / fingerprint(folder.url)))


def _fetch(file: StoragePath) -> Path:
    """Bring a remote file to this node, once for all the processes on it."""
    copy = _local_copy(file)
    if not file.local and not copy.exists():
        from filelock import FileLock

        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{copy}.lock"), suppress(FileNotFoundError):
            if not copy.exists():
                StoragePath(str(copy)).write(file.read())
    heartbeat()
    return copy


def _list_shards(folder: StoragePath) -> list[str]:
    files = set(folder.names())
    indexed = [file.removesuffix(".index") for file in files if file.endswith(".index")]
    return sorted(name for name in indexed if f"{name}.pack" in files)


def _read_index(folder: StoragePath, name: str, copy: Path) -> np.ndarray:
    """Read a shard's index. One that is gone or damaged has no entries."""
    with suppress(FileNotFoundError):
        data = copy.read_bytes()
        if digest(data) == name:
            return np.frombuffer(data, INDEX_ENTRY)
        _discard(folder, name)
    return np.zeros(0, INDEX_ENTRY)


def _discard(folder: StoragePath, name: str) -> None:
    for file in (folder / f"{name}.index", folder / f"{name}.pack"):
        file.remove()
        _local_copy(file).unlink(missing_ok=True)


@dataclass(frozen=True)
class ShardLookup:
    """Where the blobs of some images are: for each, the number of its shard and its entry in that index."""

    folder: StoragePath
    shard_names: list[str]
    shard_numbers: np.ndarray
    entries: np.ndarray

    @classmethod
    def find(cls, folder: StoragePath, digests: Sequence[str]) -> "ShardLookup":
        """Look up images, one index at a time, so that memory does not grow with the cache."""
        wanted, original_order = np.unique(np.array(digests, dtype="S32"), return_inverse=True)
        shard_numbers = np.full(len(wanted), NOT_FOUND, np.int32)
        entries = np.zeros(len(wanted), INDEX_ENTRY)
        names = _list_shards(folder) if len(wanted) else []
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            copies = pool.map(_fetch, [folder / f"{name}.index" for name in names])
            for number, copy in enumerate(copies):
                index = _read_index(folder, names[number], copy)
                positions = np.searchsorted(wanted, index["digest"]).clip(max=len(wanted) - 1)
                is_new = (wanted[positions] == index["digest"]) & (shard_numbers[positions] == NOT_FOUND)
                shard_numbers[positions[is_new]] = number
                entries[positions[is_new]] = index[is_new]
        return cls(folder, names, shard_numbers[original_order], entries[original_order])

    @property
    def missing(self) -> np.ndarray:
        """The positions of the images that are in no shard."""
        return np.flatnonzero(self.shard_numbers == NOT_FOUND)

    def fetch(self) -> None:
        """Bring the shards that hold these images to this node, several at a time."""
        numbers = np.unique(self.shard_numbers[self.shard_numbers != NOT_FOUND])
        files = [self.folder / f"{self.shard_names[number]}.pack" for number in numbers]
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            list(pool.map(_fetch, files))

    def read(self, position: int) -> bytes | None:
        """Return one blob, or nothing if it is absent or damaged. A damaged shard leaves the cache."""
        if self.shard_numbers[position] == NOT_FOUND:
            return None
        name = self.shard_names[self.shard_numbers[position]]
        _, offset, length, crc = self.entries[position].item()
        copy = _local_copy(self.folder / f"{name}.pack")
        with suppress(FileNotFoundError), copy.open("rb", buffering=0) as file:
            file.seek(offset)
            blob = file.read(length)
            if zlib.crc32(blob) == crc:
                return blob
            _discard(self.folder, name)
        return None


def images_not_in(folder: StoragePath, images: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows whose `digest` is in none of a folder's shards, once each."""
    distinct = images.drop_duplicates("digest")
    return distinct.iloc[ShardLookup.find(folder, distinct["digest"].tolist()).missing]
