"""Opening every image once, to learn its digest, whether it can be used, and what may relate it to others."""

import math
import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from search_spaces.hashing import digest
from search_spaces.related.embeddings import COLOUR_SIDE, GREY_SIDE
from storage.collection.bursts import exif_origin
from storage.collection.samples import read_image_file
from storage.fs.paths import StorageError, StoragePath, is_url
from storage.fs.tables import read_parquet, write_parquet
from storage.machine import usable_cores
from storage.progress import ProgressCallback
from storage.runtime import DEPTH, OWN_RANGE, UnusableImage, decode, usual_white

STEPS = 8


IMAGES_PER_PROGRESS_STEP = 1024
MOST_THREADS = 32
# What stores say of a file that changes whenever the file does.
STAMP_KEYS = ("size", "mtime", "created", "ETag", "etag", "md5Hash", "generation", "Last-Modified")


def shared_range(inspections: pd.DataFrame) -> tuple[float, ...]:
    """Return the values that are to be black and white, or nothing if the file format's own range serves.

    They are rounded outward, so that a few more images seldom change them, and with them every trial.
    """
    deep = inspections[inspections["brightest"].notna()]
    low, high = float(deep["darkest"].min()), float(deep["brightest"].max())
    if deep.empty or low == high:
        return ()
    whites = {usual_white(*pair) for pair in zip(deep["brightest"], deep["has_16_bits"], strict=True)}
    if low >= 0 and len(whites) == 1 and min(whites) / 2 <= high - low <= min(whites):
        return ()
    step = 2.0 ** math.floor(math.log2((high - low) / STEPS))
    return step * math.floor(low / step), step * math.ceil(high / step)


class Inspection(NamedTuple):
    """What opening a file showed. It holds for as long as the file has the same `stamp`."""

    url: str
    stamp: str
    digest: str
    problem: str
    thumbnail: bytes = b""
    # From its EXIF
    taken: str = ""
    taken_by: str = ""
    # Only if it has more than 8 bits
    darkest: float | None = None
    brightest: float | None = None
    has_16_bits: bool = False


def inspect_images(
    root: StoragePath, images: Sequence[str], caches: Sequence[StoragePath], progress: ProgressCallback
) -> pd.DataFrame:
    """Return each image's `Inspection`. Only files that changed are read; the first cache is kept current."""
    in_first_cache = _read_caches(caches[:1])
    known = _read_caches(caches[1:]) | in_first_cache
    inspections: list[Inspection] = []
    is_local = (root / images[0]).local
    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores()) if is_local else MOST_THREADS) as pool:
        is_bucket = not (root.local or root.on_the_web)
        stamps = _list_stamps(root, images, pool) if is_bucket else {}

        def inspect_one(image: str) -> Inspection:
            file = root / image
            return _inspect(file, stamps.get(image) or read_stamp(file), known.get(file.url))

        try:
            for start in range(0, len(images), IMAGES_PER_PROGRESS_STEP):
                inspections += pool.map(inspect_one, images[start : start + IMAGES_PER_PROGRESS_STEP])
                progress(len(inspections), len(images))
        finally:  # also when interrupted, so that the next check resumes from here
            pool.shutdown(cancel_futures=True)
            if caches:
                _update_cache(caches[0], in_first_cache, inspections)
    return pd.DataFrame(inspections, columns=Inspection._fields).drop(columns=["url", "stamp"])


def _inspect(file: StoragePath, stamp: str, earlier: Inspection | None) -> Inspection:
    # A file that could not be decoded is tried again, since a plugin may have been installed since.
    if earlier and stamp and earlier.stamp == stamp and earlier.thumbnail:
        return earlier
    try:
        data = read_image_file(file)
    except FileNotFoundError:
        return Inspection(file.url, stamp, digest="", problem=_describe_missing(file))
    except StorageError as error:
        unreadable = Inspection(
            file.url, stamp="", digest="", problem=f"cannot be read: {error.__cause__ or error}"
        )
        if file.local:
            return unreadable
        # What was read before still stands. A new image is left out until its server answers.
        if file.on_the_web:
            return earlier or unreadable
        raise  # a bucket's bad moment must not become an exclusion, which would change the split
    try:
        image = decode(data, at_least=2 * GREY_SIDE, pixel_range=OWN_RANGE)
    except UnusableImage as problem:
        return Inspection(file.url, stamp, digest(data), str(problem))
    return Inspection(
        file.url, stamp, digest(data), "", _thumbnail(image), *exif_origin(image), *image.info.get(DEPTH, ())
    )


def _thumbnail(image: Image.Image) -> bytes:
    small = image.resize((GREY_SIDE, GREY_SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    return small.convert("L").tobytes() + small.reduce(GREY_SIDE // COLOUR_SIDE).tobytes()


def _describe_missing(file: StoragePath) -> str:
    """Cameras write `.JPG`, and a table that was made on Windows or a Mac can say `.jpg` unnoticed."""
    stem, ending = posixpath.splitext(file.url)
    if file.local and os.path.isfile(stem + ending.swapcase()):
        return f"missing, but there is one that ends in {ending.swapcase()}"
    return "missing"


def _read_caches(caches: Sequence[StoragePath]) -> dict[str, Inspection]:
    known: dict[str, Inspection] = {}
    for cache in caches:
        with suppress(FileNotFoundError, StorageError):  # a damaged cache is rebuilt
            table = read_parquet(cache)
            table = table.astype(object).where(table.notna(), None)
            rows = zip(*(table[name].tolist() for name in Inspection._fields if name in table), strict=True)
            known |= {row[0]: Inspection(*row) for row in rows}
    return known


def _update_cache(cache: StoragePath, cached: dict[str, Inspection], inspections: list[Inspection]) -> None:
    # A file that could not be read has no digest, and is tried again next time.
    changed = {
        inspection.url: inspection
        for inspection in inspections
        if inspection.digest and cached.get(inspection.url) != inspection
    }
    if changed:
        with suppress(OSError):  # a cache that cannot be written only makes the next check slower
            write_parquet(cache, pd.DataFrame(list((cached | changed).values()), columns=Inspection._fields))


def _stamp_of(file_info: dict[str, Any]) -> str:
    return " ".join(str(file_info[key]) for key in STAMP_KEYS if file_info.get(key) is not None)


def read_stamp(file: StoragePath) -> str:
    """Return what changes whenever the file does, or nothing if that cannot be told."""
    with suppress(Exception):  # each store has errors of its own, and reading the file will report them
        return _stamp_of(file.fs.info(os.path.realpath(file.url) if file.local else file.path))
    return ""


def _list_stamps(root: StoragePath, images: Sequence[str], pool: ThreadPoolExecutor) -> dict[str, str]:
    """Ask a bucket for whole folders, which takes a thousandth of the requests."""

    def stamps_in(name: str) -> dict[str, str]:
        folder = root / name if name else root
        with suppress(FileNotFoundError), folder.trying("list"):
            entries = folder.fs.ls(folder.path, detail=True)
            return {
                posixpath.join(name, posixpath.basename(entry["name"])): _stamp_of(entry) for entry in entries
            }
        return {}

    folders = {posixpath.dirname(image) for image in images if not is_url(image)}
    return {image: stamp for listing in pool.map(stamps_in, folders) for image, stamp in listing.items()}
