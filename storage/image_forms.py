"""Images as a program holds them: paths, encoded bytes, PIL images and arrays, one or many.

An exported model carries a copy of this file, so it imports nothing of Longtail's but the decoding.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from storage.images import PixelRange, UnusableImage, as_upright_rgb, decode

OneImage = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
CHANNELS = (1, 3, 4)
FORMS = "a path, a file's bytes, a PIL image, or an array of height × width × channels"


class NotImages(ValueError):
    """A value is in none of the forms that images are taken in."""


def list_of_images(images: Any) -> list[OneImage]:
    """Take one image or many. A table or a mapping has them under `image`, or in its only column."""
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    if isinstance(images, bytearray | memoryview):
        return [bytes(images)]
    if isinstance(images, Mapping) or hasattr(images, "columns"):
        keys = list(images.keys())
        if "image" not in keys and len(keys) != 1:
            raise NotImages(f"A table of images needs a column `image`. This one has {keys}.")
        return list_of_images(images["image" if "image" in keys else keys[0]])
    if (pixels := _as_numbers(images)) is not None:
        return _split_array(pixels)
    if not isinstance(images, Iterable):
        raise NotImages(f"An image is {FORMS}, not {type(images).__name__}.")
    return [image for item in images for image in list_of_images(item)]


def _as_numbers(value: Any) -> np.ndarray | None:
    """Return an array or a tensor as it is, and nested lists of numbers if they are one image's."""
    depth = 0
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
        depth += 1
    if depth and isinstance(first, int | float):
        if depth > 3 or (depth == 3 and len(value[0][0]) not in CHANNELS):
            return None
        try:
            return np.array(value) + 0
        except (TypeError, ValueError):
            raise NotImages("The rows of an image's pixels must be numbers, as many in each.") from None
    array = np.asarray(value) if hasattr(value, "__array__") else None
    return array if array is not None and array.dtype.kind in "biuf" else None


def _split_array(pixels: np.ndarray) -> list[OneImage]:
    is_one = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)
    is_many_grey = pixels.ndim == 3 and not is_one and len(pixels) not in CHANNELS
    if pixels.size and is_one:
        return [pixels]
    if pixels.size and (is_many_grey or (pixels.ndim == 4 and pixels.shape[3] in CHANNELS)):
        return list(pixels)
    raise NotImages(
        f"An array of shape {pixels.shape} is not clearly an image. Put the channels last, as height × width × 3, "
        "and give grey images in a list."
    )


def as_picture(
    image: bytes | Image.Image | np.ndarray, at_least: int | None = None, pixel_range: PixelRange = ()
) -> Image.Image:
    """Return upright RGB, as `decode` does for a file."""
    if isinstance(image, bytes):
        return decode(image, at_least, pixel_range)
    if isinstance(image, np.ndarray):
        return as_upright_rgb(image_of_array(image, is_deep=bool(pixel_range)), pixel_range)
    try:
        return as_upright_rgb(image.copy(), pixel_range)
    except (OSError, ValueError) as error:
        raise UnusableImage(f"truncated, damaged or closed: {error}") from None


def image_of_array(pixels: np.ndarray, is_deep: bool) -> Image.Image:
    """Whole numbers run to 255, and fractions to 1. Only grey values may be deeper, as a 16-bit file's are."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 2):
        return Image.fromarray(pixels)
    if pixels.ndim == 2 and (is_deep or pixels.max() > 255):
        return Image.fromarray(pixels.astype(np.float32))
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise UnusableImage("its values are neither from 0 to 255 nor from 0 to 1. Do not normalise them")
    scale = 255 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 1
    return Image.fromarray(np.round(pixels.astype(np.float32) * scale).astype(np.uint8))
