"""The two forms in which trials read an image. Each is made once from the original, and shared through the cache."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from search_spaces.trials import BackboneSpec
from storage.cache.shards import ShardLookup, write_shard
from storage.collection.samples import read_sample
from storage.fs.paths import REMOTE_THREADS, StorageError, StoragePath
from storage.machine import usable_cores
from storage.progress import heartbeat
from storage.runtime import OWN_RANGE, UnusableImage, as_picture, centre_crop, decode, reduced_side, shrink

SHARD_IMAGES = 512


THUMBNAIL_SIDE = 256
IMAGES_MEASURED = 9


@dataclass(frozen=True)
class Resized:
    """What training crops are cut from: an encoded image, no larger than it needs to be."""

    side: int
    pixel_range: tuple[float, ...] = ()

    @classmethod
    def of(cls, backbone: BackboneSpec) -> "Resized":
        assert backbone.source_size, "only a method that trains on images has a source size"
        return cls(backbone.source_size, backbone.pixel_range)

    @property
    def folder_name(self) -> str:
        return "-".join(map(str, ["shrunk", self.side, *self.pixel_range]))

    def make(self, original: bytes) -> bytes:
        return shrink(original, self.side, self.pixel_range)


@dataclass(frozen=True)
class Cropped:
    """The evaluation crop, as raw pixels. It is cut from the original, as an exported model's user will."""

    size: int
    share: float | Literal["full"]
    interpolation: str
    is_reduced: bool = False
    pixel_range: tuple[float, ...] = ()

    @classmethod
    def of(cls, backbone: BackboneSpec) -> "Cropped":
        return cls(
            backbone.image_size,
            backbone.eval_crop,
            backbone.interpolation,
            backbone.decode == "reduced",
            backbone.pixel_range,
        )

    @property
    def folder_name(self) -> str:
        reduced = ["reduced"] if self.is_reduced else []
        return "-".join(
            map(str, ["cropped", self.size, self.share, self.interpolation, *reduced, *self.pixel_range])
        )

    def pixels(self, original: bytes | Image.Image | np.ndarray) -> np.ndarray:
        at_least = reduced_side(self.size, self.share) if self.is_reduced else None
        picture = as_picture(original, at_least, self.pixel_range)
        return centre_crop(picture, self.size, self.share, self.interpolation)

    def make(self, original: bytes) -> bytes:
        return self.pixels(original).tobytes()


ImageForm = Resized | Cropped


class Original(NamedTuple):
    """An image of the collection, and the digest that it had when the collection was checked."""

    image: str
    digest: str

    def read(self, root: StoragePath) -> bytes:
        """Read the file, or its box, and make sure that it is the one that a trial's id stands for."""
        data, found_digest = read_sample(root / self.image)
        if found_digest != self.digest:
            raise StorageError(
                f"{root / self.image} has changed since the run began. Run again to use it as it is now."
            )
        return data


def originals_of(images: pd.DataFrame) -> list[Original]:
    """List a table's images."""
    return [Original(*row) for row in zip(images["image"], images["digest"], strict=True)]


def usual_side(images: pd.DataFrame, root: StoragePath) -> float:
    """Measure the shorter side of a typical image."""
    sample = originals_of(images[:: math.ceil(len(images) / IMAGES_MEASURED)])
    return statistics.median(min(decode(each.read(root)).size) for each in sample)


def reading_threads(root: StoragePath, image: str, cores: int) -> int:
    """Choose how many images to read at once. Remote reads mostly wait, so they get more threads than cores."""
    return cores if (root / image).local else max(cores, REMOTE_THREADS)


def cache_images(
    cache: StoragePath, root: StoragePath, wanted: Mapping[Original, Sequence[ImageForm]], cores: int
) -> None:
    """Read each original once, and add one shard for each form that is wanted."""

    def make_forms(original: Original) -> dict[ImageForm, bytes]:
        heartbeat()
        data = original.read(root)
        return {form: form.make(data) for form in wanted[original]}

    shards: dict[ImageForm, dict[str, bytes]] = defaultdict(dict)
    threads = max(reading_threads(root, original.image, cores) for original in wanted)
    with ThreadPoolExecutor(threads) as pool:
        for original, blobs in zip(wanted, pool.map(make_forms, wanted), strict=True):
            for form, blob in blobs.items():
                shards[form][original.digest] = blob
    for form, shard in shards.items():
        write_shard(cache / form.folder_name, shard)


class CachedImages:
    """A list of images in one form. What the cache lacks, or loses, is made again from the original."""

    def __init__(self, cache: StoragePath, root: StoragePath, form: ImageForm, images: pd.DataFrame) -> None:
        self.root = root
        self.form = form
        self._cache = cache
        # Arrays of bytes, since loader processes would each end up with their own copy of Python strings.
        self._images = np.array([image.encode() for image in images["image"].tolist()], dtype=bytes)
        self._digests = np.array(images["digest"].tolist(), dtype="S32")
        self._look_up()

    def _look_up(self) -> None:
        self._lookup = ShardLookup.find(self._cache / self.form.folder_name, self._digests.tolist())
        self._lookup.fetch()

    def cache_missing(self) -> None:
        """Add to the cache those that it lacks, for images that will be read more than once."""
        missing = self._lookup.missing
        for start in range(0, len(missing), SHARD_IMAGES):
            wanted = {
                self.original(position): [self.form] for position in missing[start : start + SHARD_IMAGES]
            }
            cache_images(self._cache, self.root, wanted, cores=usable_cores())
        if len(missing):
            self._look_up()

    def name(self, position: int) -> str:
        return self._images[position].decode()

    def original(self, position: int) -> Original:
        return Original(self.name(position), self._digests[position].decode())

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> bytes:
        return self._lookup.read(position) or self.form.make(self.original(position).read(self.root))


def thumbnail_file(cache: StoragePath, original: Original) -> StoragePath:
    """Name an image's thumbnail. The ending is that of earlier workspaces, and the bytes say what it is."""
    return cache / "thumbnails" / f"{original.digest}.png"


def load_thumbnail(cache: StoragePath, root: StoragePath, original: Original) -> np.ndarray | None:
    """Return an image's thumbnail, or nothing if neither it nor the original can be read."""
    file = thumbnail_file(cache, original)
    with suppress(OSError, UnusableImage):
        return np.asarray(decode(file.read()))
    try:
        picture = decode(original.read(root), at_least=THUMBNAIL_SIDE, pixel_range=OWN_RANGE)
    except (OSError, UnusableImage):
        return None
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=90)
    file.write(encoded.getvalue())
    return np.asarray(decode(encoded.getvalue()))
