"""Samples: whole images, or boxes in them. A box is named as in a media fragment: `a.jpg#xywh=0.1,0.2,0.3,0.4`."""

import io
import os
import re
from collections.abc import Iterable

import pandas as pd

from search_spaces.hashing import digest
from storage.collection.readers.listing import UNLISTED
from storage.fs.paths import StorageError, StoragePath
from storage.runtime import DEPTH, decode, open_image, upright

BOX_MARK = "#xywh="
SHARE = r"(?:0(?:\.\d+)?|1(?:\.0+)?)"
BOX = ",".join([SHARE] * 4)
SAMPLE_NAME = re.compile(rf"(?s)(?P<file>.*){BOX_MARK}(?P<box>{BOX})")

# Why a frame of a camera trap is left out
EMPTY_FRAME = "an empty frame"
PERSON_OR_VEHICLE = "a person or a vehicle"
MACHINE_LABEL = "labelled only by a machine"


def box_text(box: Iterable[float]) -> str:
    """Write x, y, width and height, as shares of the frame from its top left, and cut off at its edges."""
    x, y, width, height = box
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in (x, y, x + width, y + height))
    if not (right - left >= 1e-4 and bottom - top >= 1e-4):
        return ""
    return ",".join(f"{round(share, 4):g}" for share in (left, top, right - left, bottom - top))


def box_shares(box: str) -> list[float]:
    """Undo `box_text`."""
    return [float(share) for share in box.split(",")]


def sample_names(images: pd.Series, boxes: pd.Series) -> pd.Series:
    """Name each image's box, or the whole image where it has none."""
    if not (boxes != "").any():
        return images
    return images.where((boxes == "") | (images == ""), images + BOX_MARK + boxes)


def split_sample_name(name: str) -> tuple[str, str]:
    """Return a sample's file, and its box or nothing."""
    match = SAMPLE_NAME.fullmatch(name) if BOX_MARK in name else None
    return (match["file"], match["box"]) if match else (name, "")


def sample_digest(file_digest: str, box: str) -> str:
    """Return what stands for a sample's pixels."""
    return digest(f"{file_digest}{BOX_MARK}{box}".encode()) if box and file_digest else file_digest


def read_image_file(file: StoragePath) -> bytes:
    """Read a file that should be an image. A pipe or a device would never end, so it is not opened."""
    if file.local and not os.path.isfile(file.url):
        if "\ufffd" in file.url:
            raise StorageError("its name is not UTF-8. Rename it")
        if file.name == UNLISTED:
            raise StorageError("its folder cannot be listed")
        if os.path.exists(file.url):
            raise StorageError("it is not a regular file")
    return file.read()


def read_sample(sample: StoragePath) -> tuple[bytes, str]:
    """Return a sample as the bytes of an image, with its digest."""
    url, box = split_sample_name(sample.url)
    data = read_image_file(StoragePath(url))
    return cut_box(data, box) if box else data, sample_digest(digest(data), box)


def cut_box(data: bytes, box: str) -> bytes:
    """Cut out the square around a box, moved or shortened to stay in the frame, so that no animal is squeezed."""
    image = decode(data)
    is_deep = DEPTH in image.info
    if is_deep:  # its values are kept, for the collection's range to scale
        image = upright(open_image(data))
    x, y, width, height = box_shares(box)
    side = max(width * image.width, height * image.height, 1)
    starts = []
    ends = []
    for centre, length in ((x + width / 2, image.width), (y + height / 2, image.height)):
        extent = round(min(side, length))
        starts.append(min(max(round(centre * length - extent / 2), 0), length - extent))
        ends.append(starts[-1] + extent)
    encoded = io.BytesIO()
    image.crop((starts[0], starts[1], ends[0], ends[1])).save(
        encoded, "TIFF" if is_deep else "PNG", compress_level=1
    )
    return encoded.getvalue()
