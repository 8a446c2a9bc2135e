"""Image bytes into the picture that a viewer shows. Every path that decodes an image comes through here.

An exported model carries a copy of this file for MLflow, so it imports nothing of Longtail's.
"""

import io
import math
import warnings
from contextlib import suppress
from typing import Literal

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 200_000_000
# Pillow knows more formats, but some of them run other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
RESIZED_QUALITY = 95
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
# An image that is longer than this many times its width is not resized as a whole.
LONGEST_ASPECT = 32

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnusableImage(Exception):
    """These bytes cannot be shown as a picture. The message is the reason."""


def decode(data: bytes, at_least: int | None = None) -> Image.Image:
    """Return upright RGB. With `at_least`, a JPEG may be decoded smaller, down to that shorter side."""
    if not data:
        raise UnusableImage("empty file")
    too_large = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        image = open_image(data)
        if image.width * image.height > MAX_PIXELS:
            raise UnusableImage(too_large)
        if at_least:
            image.draft(None, (at_least, at_least))
        return as_upright_rgb(image)
    except UnusableImage:
        raise
    except Image.DecompressionBombError:
        raise UnusableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("not an image, or in a format that cannot be read") from None
    except Exception as error:  # each decoder has errors of its own
        raise UnusableImage(f"truncated or damaged: {error}") from None


def open_image(data: bytes) -> Image.Image:
    """Read an image's header."""
    if data[4:12] not in HEIC_BRANDS or b"avif" in data[:40]:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnusableImage("HEIC, which needs pillow-heif: install Longtail with its [heic] extra") from None
    return HeifImageFile(io.BytesIO(data))


def as_upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation, and convert. Damaged EXIF does not make a good picture unusable."""
    image.load()
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(image)
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        image = _apply_cmyk_profile(image)
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey values, which `convert` would clip at 255, leaving the picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    is_16_bit = image.mode.startswith("I;")
    if is_16_bit or values.max() > 255:
        white = 65535
    elif values.max() > 1:
        white = 255
    else:
        white = 1
    return Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
    if profile.profile.xcolor_space.strip() != "CMYK":
        return image
    converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return converted or image


def shrink(data: bytes, side: int) -> bytes:
    """Return a JPEG with this shorter side, or the same bytes if the image is no larger."""
    image = decode(data, at_least=side + 1)
    scale = side / min(image.size)
    if scale >= 1:
        return data
    size = (round(image.width * scale), round(image.height * scale))
    out = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(out, "JPEG", quality=RESIZED_QUALITY)
    return out.getvalue()


def centre_crop(
    image: Image.Image, size: int, share: float | Literal["full"], interpolation: str
) -> np.ndarray:
    """Cut the evaluation crop, pixel for pixel as timm's transform does."""
    resample = Image.Resampling[interpolation.upper()]
    if share == "full":
        return np.asarray(image.resize((size, size), resample))
    short = math.floor(size / share)
    long = int(short * max(image.size) / min(image.size))
    width, height = (short, long) if image.width <= image.height else (long, short)
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    if long > LONGEST_ASPECT * short:  # so that memory follows the crop
        scale = image.width / width, image.height / height
        box = (left * scale[0], top * scale[1], (left + size) * scale[0], (top + size) * scale[1])
        return np.asarray(image.resize((size, size), resample, box=box))
    resized = image.resize((width, height), resample)
    return np.asarray(resized.crop((left, top, left + size, top + size)))
