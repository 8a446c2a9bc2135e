"""Opening every image once, to learn its digest and whether it can be used."""

import os
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pandas as pd

from search_spaces.hashing import digest
from storage.fs.paths import StorageError, StoragePath
from storage.fs.tables import read_parquet, write_parquet
from storage.images import UnusableImage, decode

Progress = Callable[[int, int], None]
CHUNK = 1024
REMOTE_THREADS = 32
STAMP_KEYS = ("size", "mtime", "created", "ETag", "etag", "md5Hash", "generation", "Last-Modified")


def inspect_images(
    root: StoragePath, images: Sequence[str], caches: Sequence[StoragePath], progress: Progress
) -> pd.DataFrame:
    """Return each image's `digest` and `problem`. Only files that changed are read; the first cache is kept current."""
    kept = _load(caches[:1])
    known = _load(caches[1:]) | kept
    found: list[tuple[str, str, str, str]] = []
    threads = min(32, os.cpu_count() or 1) if root.local and "://" not in images[0] else REMOTE_THREADS
    with ThreadPoolExecutor(threads) as pool:
        listed = {} if root.local or _on_the_web(root) else _list_stamps(root, images, pool)

        def inspect(image: str) -> tuple[str, str, str, str]:
            place = root / image
            before = known.get(place.url)
            stamp = listed.get(image) or _stamp(place)
            if before and stamp and before[1] == stamp:
                return before
            try:
                return place.url, stamp, *_open(place)
            except StorageError as error:
                if not _on_the_web(place):
                    raise
                # What was read before still stands. A new image is left out until its server answers.
                return before or (place.url, "", "", f"cannot be read: {error.__cause__}")

        try:
            for start in range(0, len(images), CHUNK):
                found += pool.map(inspect, images[start : start + CHUNK])
                progress(len(found), len(images))
        finally:
            pool.shutdown(cancel_futures=True)
            # Also when interrupted, so that the next check goes on from here. A failed read may pass next time.
            fresh = {row[0]: row for row in found if row[2] and kept.get(row[0]) != row}
            if caches and fresh:
                rows = list((kept | fresh).values())
                write_parquet(caches[0], pd.DataFrame(rows, columns=["url", "stamp", "digest", "problem"]))
    return pd.DataFrame([row[2:] for row in found], columns=["digest", "problem"])


def _load(caches: Sequence[StoragePath]) -> dict[str, tuple[str, str, str, str]]:
    known: dict[str, tuple[str, str, str, str]] = {}
    for cache in caches:
        with suppress(FileNotFoundError, StorageError):  # a damaged cache is rebuilt
            columns = [column.tolist() for _, column in read_parquet(cache).items()]
            known |= {row[0]: row for row in zip(*columns, strict=True)}
    return known


def _on_the_web(place: StoragePath) -> bool:
    return place.url.startswith(("http://", "https://"))


def _describe(info: dict[str, Any]) -> str:
    return " ".join(str(info[key]) for key in STAMP_KEYS if info.get(key) is not None)


def _stamp(place: StoragePath) -> str:
    """Return what changes whenever the file does, or nothing if that cannot be told."""
    with suppress(OSError):
        return _describe(place.fs.info(os.path.realpath(place.url) if place.local else place.path))
    return ""


def _list_stamps(root: StoragePath, images: Sequence[str], pool: ThreadPoolExecutor) -> dict[str, str]:
    """Ask a bucket for whole folders, which takes a thousandth of the requests."""

    def stamps(name: str) -> dict[str, str]:
        folder = root / name if name else root
        with suppress(FileNotFoundError), folder.trying("list"):
            entries = folder.fs.ls(folder.path, detail=True)
            return {posixpath.join(name, posixpath.basename(one["name"])): _describe(one) for one in entries}
        return {}

    folders = {posixpath.dirname(image) for image in images if "://" not in image}
    return {image: stamp for listing in pool.map(stamps, folders) for image, stamp in listing.items()}


def _open(place: StoragePath) -> tuple[str, str]:
    """Return the digest and the problem. A server's bad moment raises: an exclusion would change the split."""
    try:
        data = place.read()
    except FileNotFoundError:
        return "", "missing"
    except StorageError as error:
        if not place.local:
            raise
        return "", f"cannot be read: {error.__cause__}"
    try:
        decode(data, at_least=1)
    except UnusableImage as problem:
        return digest(data), str(problem)
    return digest(data), ""
