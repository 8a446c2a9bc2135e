"""The two forms in which trials read an image, made once from the original and shared through the cache."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from search_spaces.hashing import digest, fingerprint
from search_spaces.trials import BackboneSpec
from storage.cache.shards import ShardLookup, write_shard
from storage.fs.paths import StorageError, StoragePath
from storage.images import centre_crop, decode, shrink

SHARD_IMAGES = 512
FETCH_THREADS = 16


@dataclass(frozen=True)
class Resized:
    """What training crops are cut from: an encoded image, no larger than it needs to be."""

    side: int

    @property
    def name(self) -> str:
        return f"shrunk-{self.side}"

    def make(self, original: bytes) -> bytes:
        return shrink(original, self.side)


@dataclass(frozen=True)
class Cropped:
    """The evaluation crop, as raw pixels. It is cut from the original, as an exported model's user will."""

    size: int
    share: float | Literal["full"]
    interpolation: str

    @classmethod
    def of(cls, network: BackboneSpec) -> "Cropped":
        return cls(network.image_size, network.eval_crop, network.interpolation)

    @property
    def name(self) -> str:
        return f"cropped-{self.size}-{self.share}-{self.interpolation}"

    def make(self, original: bytes) -> bytes:
        return centre_crop(decode(original), self.size, self.share, self.interpolation).tobytes()


View = Resized | Cropped


def features_folder(cache: StoragePath, network: BackboneSpec) -> StoragePath:
    """Say where the cache keeps a starting network's features."""
    return cache / f"features-{fingerprint(network.identity())}"


def read_original(root: StoragePath, image: str, expected: str) -> bytes:
    """Read an image, and make sure that it is the one that the trial's id stands for."""
    data = (root / image).read()
    if digest(data) != expected:
        raise StorageError(
            f"{root / image} has changed since the run began. Run again to use it as it is now."
        )
    return data


def build_shard(
    cache: StoragePath, root: StoragePath, wanted: Mapping[tuple[str, str], Sequence[View]], threads: int
) -> None:
    """Fetch each (image, digest) once, and add to the cache all the views that are wanted of it."""

    def make(key: tuple[str, str]) -> dict[View, bytes]:
        original = read_original(root, *key)
        return {view: view.make(original) for view in wanted[key]}

    remote = not all((root / image).local for image, _ in wanted)
    packs: dict[View, dict[str, bytes]] = {}
    with ThreadPoolExecutor(max(threads, FETCH_THREADS) if remote else threads) as pool:
        for (_, key), blobs in zip(wanted, pool.map(make, wanted), strict=True):
            for view, blob in blobs.items():
                packs.setdefault(view, {})[key] = blob
    for view, pack in packs.items():
        write_shard(cache / view.name, pack)


class CachedImages:
    """One view of a list of images. What the cache lacks, or loses, is made again from the original."""

    def __init__(self, cache: StoragePath, root: StoragePath, view: View, images: pd.DataFrame) -> None:
        self.root, self.view = root, view
        # An array of bytes, since loader processes would each end up with their own copy of Python strings.
        self._images = np.array([image.encode() for image in images["image"].tolist()], dtype=bytes)
        self._digests = np.array(images["digest"].tolist(), dtype="S32")
        self._packed = ShardLookup.find(cache / view.name, images["digest"].tolist())
        missing = self._packed.missing
        for start in range(0, len(missing), SHARD_IMAGES):
            wanted = {self._key(position): [view] for position in missing[start : start + SHARD_IMAGES]}
            build_shard(cache, root, wanted, os.cpu_count() or 1)
        if len(missing):
            self._packed = ShardLookup.find(cache / view.name, images["digest"].tolist())
        self._packed.fetch()

    def _key(self, position: int) -> tuple[str, str]:
        return self._images[position].decode(), self._digests[position].decode()

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> bytes:
        return self._packed.read(position) or self.view.make(read_original(self.root, *self._key(position)))
