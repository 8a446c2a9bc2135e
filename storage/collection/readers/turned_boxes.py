"""Boxes on images that their EXIF turns. Some tools draw on the upright picture, and others on the stored one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
from PIL import ExifTags, Image

from storage.collection.samples import box_shares, box_text
from storage.fs.paths import StoragePath

# For each orientation: whether the axes are swapped, and then whether x and y are mirrored.
TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def upright_boxes(table: pd.DataFrame, sizes: Sequence[tuple[Any, Any]], root: StoragePath) -> list[str]:
    """Move the boxes that were drawn on the stored picture, as the annotations' width and height show.

    Where a turn changes neither, the other images tell. Without any, COCO's own rule holds, which ignores EXIF.
    """
    headers = {image: _read_header(root / image) for image in table["image"][table["box"] != ""].unique()}
    rows = list(zip(map(headers.get, table["image"]), table["box"], sizes, strict=True)) if headers else []
    telling = [
        size == header[1]
        for header, box, size in rows
        if box and header and TURNS[header[0]][0] and size[0] != size[1]
    ]
    if not any(headers.values()) or (telling and not any(telling)):
        return list(table["box"])
    return [
        _turned(box, header[0]) if box and header and size == header[1] else box for header, box, size in rows
    ]


def _read_header(file: StoragePath) -> tuple[int, tuple[int, int]] | None:
    """Return a turned JPEG's orientation and stored size. A link is not followed, since that would fetch the image."""
    if not file.on_the_web:
        # A file's fault will be named when it is decoded.
        with suppress(Exception), file.open() as stream, Image.open(stream, formats=["JPEG"]) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return (orientation, image.size) if orientation in TURNS else None
    return None


def _turned(box: str, orientation: int) -> str:
    x, y, width, height = box_shares(box)
    swaps, mirrors_x, mirrors_y = TURNS[orientation]
    if swaps:
        x, y, width, height = y, x, height, width
    return box_text([1 - x - width if mirrors_x else x, 1 - y - height if mirrors_y else y, width, height])
