import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from timm.data import create_transform

from storage.runtime import UnusableImage, centre_crop, decode, shrink
from tests.support import picture


def encoded(image, form="PNG", **options):
    image.save(data := io.BytesIO(), form, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("image", "form", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
        (Image.new("I;16", (8, 8), 32896), "PNG", (128, 128, 128)),
        (Image.new("F", (8, 8), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("RGB", (8, 8), (0, 200, 0)), "WEBP", (0, 200, 0)),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(image, form, colour):
    shown = decode(encoded(image, form))
    assert shown.mode == "RGB"
    assert shown.getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_rotation_applies_on_every_path(form):
    stored = Image.new("RGB", (400, 200), "blue")
    exif = Image.Exif()
    stored.paste("red", (0, 0, 200, 200))
    exif[0x0112] = 6  # the stored left is the top
    data = encoded(stored, form, exif=exif)
    for shown in (
        decode(data),
        decode(data, at_least=20),
        decode(shrink(data, 50)),
        decode(shrink(data, 999)),
    ):
        assert shown.height == 2 * shown.width
        assert shown.getpixel((shown.width - 3, 3))[0] > 200


def test_shrinking_leaves_small_images_alone_and_sizes_large_ones():
    data = encoded(picture(0, 0, (400, 200)), "JPEG")
    assert shrink(data, 200) == data
    assert [decode(shrink(data, side)).size for side in (100, 30)] == [
        (200, 100),
        (60, 30),
    ]


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_truncation_is_found_even_at_the_quickest_decoding(form):
    data = encoded(picture(0, 0, (200, 200)), form)
    with pytest.raises(UnusableImage):
        decode(data[: len(data) * 9 // 10], at_least=1)


@pytest.mark.parametrize("side", [15_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    with pytest.raises(UnusableImage, match="limit of 200 megapixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("size", [(101, 77), (64, 131), (20, 20)])
@pytest.mark.parametrize("share", [0.875, 0.95, "full"])
def test_the_evaluation_crop_is_timms(size, share):
    image = picture(0, 0, size)
    how = {"crop_pct": 1.0, "crop_mode": "squash"} if share == "full" else {"crop_pct": share}
    expected = (
        create_transform(33, interpolation="bicubic", normalize=False, **how)(image).permute(1, 2, 0).numpy()
    )
    assert np.array_equal(centre_crop(image, 33, share, "bicubic"), expected)
