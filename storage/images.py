"""Image bytes into the picture that a viewer shows. Every path that decodes an image comes through here.

An exported model carries a copy of this file, so it imports nothing of Longtail's.
"""

import io
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps

MAX_PIXELS = 200_000_000
# Pillow knows more formats, but some of them run other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
RESIZED_QUALITY = 95
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
# An image that is longer than this many times its width is not resized as a whole.
LONGEST_ASPECT = 32
# Reduced decoding keeps at least this many times the pixels, along a side, that the image is then resized to.
DECODING_MARGIN = 2

# For images of more than 8 bits: the values that are black and white. With none, the file format's own range holds.
PixelRange = Sequence[float] | Literal["own"]
OWN_RANGE: PixelRange = "own"
# A key of a decoded image's `info`: the darkest and the brightest of such values, and whether they had 16 bits.
DEPTH = "longtail depth"

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnusableImage(Exception):
    """These bytes cannot be shown as a picture. The message is the reason."""


def decode(data: bytes, at_least: int | None = None, pixel_range: PixelRange = ()) -> Image.Image:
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
        if pixel_range and _raw_mode(image).startswith("RGB;16"):
            return _decode_deep_colour(data, pixel_range)
        return as_upright_rgb(image, pixel_range)
    except UnusableImage:
        raise
    except Image.DecompressionBombError:
        raise UnusableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("not an image, or in a format that cannot be read") from None
    except Exception as error:  # each decoder has errors of its own
        raise UnusableImage(f"truncated or damaged: {error}") from None


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Read an image's header."""
    if data[4:12] not in HEIC_BRANDS or b"avif" in data[:40]:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnusableImage("HEIC, which needs pillow-heif: install Longtail with its [heic] extra") from None
    return HeifImageFile(io.BytesIO(data))


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation. Damaged EXIF does not make a good picture unusable."""
    image.load()
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def as_upright_rgb(image: Image.Image, pixel_range: PixelRange = ()) -> Image.Image:
    """Turn an image upright, and convert it."""
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(
            np.asarray(image, dtype=np.float32), image.mode.startswith("I;"), pixel_range
        )
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        image = _apply_cmyk_profile(image)
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def usual_white(brightest: float, has_16_bits: bool) -> int:
    """Give the value that a viewer would show as white."""
    if has_16_bits or brightest > 255:
        return 65535
    return 255 if brightest > 1 else 1


def _scale_to_8_bits(values: np.ndarray, has_16_bits: bool, pixel_range: PixelRange) -> Image.Image:
    """Scale deep values, which `convert` would clip at 255, leaving the picture white."""
    finite = values[np.isfinite(values)] if not has_16_bits else values
    # Without the few dead or hot pixels that such sensors have.
    own = np.quantile(finite, [0.0005, 0.9995]).tolist() if finite.size else [0.0, 0.0]
    values = np.nan_to_num(values)
    black, white = (
        own if isinstance(pixel_range, str) else pixel_range or (0, usual_white(values.max(), has_16_bits))
    )
    image = Image.fromarray(
        ((values - black) / ((white - black) or 1) * 255).round().clip(0, 255).astype(np.uint8)
    )
    image.info[DEPTH] = (*own, has_16_bits)
    return image


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_deep_colour(data: bytes, pixel_range: PixelRange) -> Image.Image:
    """Pillow keeps only the high byte of each colour. Told that the bytes are swapped, it keeps the low one."""
    high, low = open_image(data), open_image(data)
    swapped = "RGB;16L" if _raw_mode(low) == "RGB;16B" else "RGB;16B"
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in low.tile
    ]
    values = 256 * np.asarray(upright(high), np.float32) + np.asarray(upright(low))
    return _scale_to_8_bits(values, has_16_bits=True, pixel_range=pixel_range)


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
    if profile.profile.xcolor_space.strip() != "CMYK":
        return image
    converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return converted or image


def shrink(data: bytes, side: int, pixel_range: PixelRange = ()) -> bytes:
    """Return a JPEG with this shorter side, or the same bytes if the image is no larger."""
    image = decode(data, at_least=side + 1, pixel_range=pixel_range)
    scale = min(1, side / min(image.size))
    if scale == 1 and not pixel_range:
        return data
    size = (round(image.width * scale), round(image.height * scale))
    out = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(out, "JPEG", quality=RESIZED_QUALITY)
    return out.getvalue()


def reduced_side(size: int, share: float | Literal["full"]) -> int:
    """Give the shorter side down to which a JPEG may be decoded for this evaluation crop."""
    return DECODING_MARGIN * (size if share == "full" else int(size / share))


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
