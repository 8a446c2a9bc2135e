"""Small copies of the photographs that reports and review pages show, so that those can be made without them."""

import io
from contextlib import suppress

import numpy as np

from storage.cache.images import Original
from storage.fs.paths import StoragePath
from storage.images import OWN_RANGE, UnusableImage, decode

THUMBNAIL_SIDE = 256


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
