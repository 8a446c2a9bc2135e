"""Small square copies of the photographs that a report shows, so that it can be rebuilt without them."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image

from storage.cache.images import Original
from storage.fs.paths import StoragePath
from storage.images import UnusableImage, centre_crop, decode

THUMBNAIL_SIDE = 256


def load_thumbnail(cache: StoragePath, root: StoragePath, original: Original) -> np.ndarray | None:
    """Return an image's thumbnail, or nothing if neither it nor the original can be read."""
    file = cache / "thumbnails" / f"{original.digest}.png"
    with suppress(OSError, UnusableImage):
        return np.asarray(decode(file.read()))
    try:
        picture = decode(original.read(root), at_least=THUMBNAIL_SIDE)
    except (OSError, UnusableImage):
        return None
    pixels = centre_crop(picture, THUMBNAIL_SIDE, 1.0, "bicubic")
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    file.write(encoded.getvalue())
    return pixels
