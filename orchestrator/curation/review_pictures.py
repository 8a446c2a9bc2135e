"""The pictures beside a review page."""

import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from storage.collection.samples import box_shares, read_image_file, read_sample, split_sample_name
from storage.fs.paths import StoragePath
from storage.images import OWN_RANGE, UnusableImage, decode, open_image

PICTURES_FOLDER = "pictures"
LARGE_SIDE = 900
# A browser shows such an original as Longtail sees it.
BROWSER_FORMATS = {("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "L"), ("WEBP", "RGB")}


@dataclass(frozen=True)
class Pictures:
    """A sample's `digest`, its `picture`, and the `frames` to try when zooming, the most detailed first.

    All are empty if it cannot be read.
    """

    digest: str = ""
    picture: str = ""
    frames: tuple[str, ...] = ()
    box: tuple[float, ...] = ()


def write_picture(folder: StoragePath, name: str, picture: Image.Image) -> str:
    """Write a JPEG, and return its path in the folder."""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    # Browsers go by the bytes. With no image's ending, this folder is never taken for a class.
    path = f"{PICTURES_FOLDER}/{name}.preview"
    (folder / path).write(encoded.getvalue())
    return path


def write_sample_pictures(folder: StoragePath, url: str) -> Pictures:
    """Write a sample's picture. Its original is linked to where a browser can open that, and is copied otherwise."""
    frame_url, box = split_sample_name(url)
    file = StoragePath(frame_url)
    try:
        data, digest = read_sample(StoragePath(url))
        picture = write_picture(folder, digest, _reduced(data))
        frame = read_image_file(file) if box else data
        header = open_image(frame)
        frames = [write_picture(folder, f"{digest}-frame", _reduced(frame)) if box else picture]
        if file.local and (header.format, header.mode) in BROWSER_FORMATS:
            frames.insert(0, Path(file.url).as_uri())
        elif max(header.size) > LARGE_SIDE:
            frames.insert(0, write_picture(folder, f"{digest}-full", decode(frame, pixel_range=OWN_RANGE)))
    except (OSError, UnusableImage):
        return Pictures()
    return Pictures(digest, picture, tuple(frames), tuple(box_shares(box)) if box else ())


def _reduced(data: bytes) -> Image.Image:
    picture = decode(data, at_least=LARGE_SIDE * 2 // 3, pixel_range=OWN_RANGE)
    picture.thumbnail((LARGE_SIDE, LARGE_SIDE))
    return picture
