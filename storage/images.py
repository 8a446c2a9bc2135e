"""Image bytes into the picture that a viewer shows. Every path that decodes an image comes through here."""

import io
import math
import warnings
from typing import Literal

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 200_000_000
# Pillow knows more formats, but some of them run other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
SHRUNK_QUALITY = 95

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
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UnusableImage(too_large)
        if at_least:
            image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Image.DecompressionBombError:
        raise UnusableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("not an image, or in a format that cannot be read") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, ImageCms.PyCMSError) as error:
        raise UnusableImage(f"truncated or damaged: {error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # `convert` would clip these at 255 and leave the picture white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = (
            65535
            if image.mode.startswith("I;")
            else 1
            if values.max() <= 1
            else 255
            if values.max() <= 255
            else 65535
        )
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if profile.profile.xcolor_space.strip() == "CMYK":
            image = (
                ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def shrink(data: bytes, side: int) -> bytes:
    """Return a JPEG with this shorter side, or the same bytes if the image is no larger."""
    image = decode(data, at_least=side + 1)
    scale = side / min(image.size)
    if scale >= 1:
        return data
    size = (round(image.width * scale), round(image.height * scale))
    out = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(out, "JPEG", quality=SHRUNK_QUALITY)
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
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.asarray(image.resize((width, height), resample).crop((left, top, left + size, top + size)))
