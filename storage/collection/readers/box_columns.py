"""Boxes in a table's columns. Their headers suggest a convention, and the frames' sizes test it."""

import re
from collections.abc import Container
from contextlib import suppress

import numpy as np
import pandas as pd
from PIL import ExifTags, Image

from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.sheets import header_key
from storage.collection.samples import box_text, read_image_file
from storage.fs.paths import StoragePath
from storage.runtime import open_image

NUMBER = r"-?\d+(?:\.\d*)?(?:[eE]-?\d+)?"
# The headers of each convention, after any prefix such as `bbox_`.
CONVENTIONS = {
    "corners": (
        "xmin|minx|x1|left|xtl",
        "ymin|miny|y1|top|ytl",
        "xmax|maxx|x2|right|xbr",
        "ymax|maxy|y2|bottom|ybr",
    ),
    "centre": ("xcent(?:er|re)|cent(?:er|re)x|cx", "ycent(?:er|re)|cent(?:er|re)y|cy", "w|width", "h|height"),
    "corner": ("x|xmin|x1|left", "y|ymin|y1|top", "w|width", "h|height"),
}
# Annotators overshoot a frame's edge a little, and now and then by much.
OVERSHOOT = 0.05
LEAST_INSIDE = 0.9
WHOLE_FRAMES = Proposal({"boxes": False}, "to take whole frames, and leave out those with two labels")


def read_boxes(
    sheet: pd.DataFrame, table: pd.DataFrame, taken: Container[str], root: StoragePath, path: StoragePath
) -> tuple[list[str], list[str]] | None:
    """Return each row's box and the headers that gave it, or nothing if the table has none."""
    spare = sheet[[header for header in sheet.columns.drop_duplicates(keep=False) if header not in taken]]
    found = _by_headers(spare) or _in_one_column(spare)
    if found is None:
        _refuse_unread_boxes(spare, table, path)
        return None
    convention, headers, numbers = found
    has_box = np.isfinite(numbers).all(axis=1)
    for row in np.flatnonzero(np.isfinite(numbers).any(axis=1) & ~has_box)[:1]:
        cells = ", ".join(spare[headers].iloc[row])
        raise UnclearReading(
            f"{path}: a box of {table['image'].iloc[row]} is not four numbers: {cells}.", [WHOLE_FRAMES]
        )
    if convention == "corners":
        numbers = np.hstack([numbers[:, :2], numbers[:, 2:] - numbers[:, :2]])
    elif convention == "centre":
        numbers = np.hstack([numbers[:, :2] - numbers[:, 2:] / 2, numbers[:, 2:]])
    if np.nanmax(numbers) > 1 + OVERSHOOT:
        numbers = numbers / np.tile(_frame_sizes(spare.drop(columns=headers), table["image"], root), 2)
    known = numbers[has_box & ~np.isnan(numbers).any(axis=1)]
    is_inside = (
        (known[:, :2] > -OVERSHOOT) & (known[:, 2:] > 0) & (known[:, :2] + known[:, 2:] < 1 + OVERSHOOT)
    )
    if len(known) and is_inside.all(axis=1).mean() < LEAST_INSIDE:
        raise UnclearReading(
            f"{path}: {', '.join(headers)} look like boxes, but many of them do not lie inside their frames.",
            [WHOLE_FRAMES],
            "To use them, give their corners as xmin, ymin, xmax and ymax, in the images' pixels.",
        )
    return ["" if np.isnan(box).any() else box_text(box.tolist()) for box in numbers], headers


def _as_numbers(texts: pd.DataFrame) -> np.ndarray:
    return np.array(
        texts.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce")), float
    )


def _by_headers(sheet: pd.DataFrame) -> tuple[str, list[str], np.ndarray] | None:
    header_of = {header_key(header): header for header in sheet.columns}
    for convention, patterns in CONVENTIONS.items():
        for prefix in ("boundingbox", "bbox", "box", ""):
            keys = [
                next((key for key in header_of if re.fullmatch(f"{prefix}(?:{name})", key)), "")
                for name in patterns
            ]
            if all(keys):
                headers = [header_of[key] for key in keys]
                numbers = _as_numbers(sheet[headers])
                # A place in the world, beside the frame's own size, is no box.
                is_frame_size = (
                    convention == "corner" and not prefix and len(np.unique(numbers[:, 2:], axis=0)) == 1
                )
                if not (np.isnan(numbers).any(axis=1).all() or (is_frame_size and keys[2] == "width")):
                    return convention, headers, numbers
    return None


def _in_one_column(sheet: pd.DataFrame) -> tuple[str, list[str], np.ndarray] | None:
    """Read `[x, y, width, height]`, as COCO has it, unless the last two numbers always exceed the first two."""
    for header in (header for header in sheet.columns if header_key(header) in ("bbox", "boundingbox")):
        four = sheet[header].str.extract(r"^[\[(\s]*" + r"[,;\s]+".join([f"({NUMBER})"] * 4) + r"[\])\s]*$")
        numbers = _as_numbers(four.fillna(""))
        known = numbers[~np.isnan(numbers).any(axis=1)]
        if len(known):
            are_corners = (known[:, 2:] > known[:, :2]).all() and known[:, :2].any()
            return "corners" if are_corners else "corner", [header], numbers
    return None


def _frame_sizes(sheet: pd.DataFrame, images: pd.Series, root: StoragePath) -> np.ndarray:
    """Take each frame's width and height from the table, or else from its file."""
    header_of = {re.sub("^(image|img|frame)", "", header_key(header)): header for header in sheet.columns}
    if "width" in header_of and "height" in header_of:
        sizes = _as_numbers(sheet[[header_of["width"], header_of["height"]]])
        if (sizes > 0).all():
            return sizes
    size_of = dict.fromkeys(images, (np.nan, np.nan))
    for image in size_of:
        with suppress(Exception):  # a file's fault will be named when it is checked
            size_of[image] = _upright_size(open_image(read_image_file(root / image)))
    return np.array([size_of[image] for image in images], float)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (image.height, image.width) if is_turned else image.size


def _refuse_unread_boxes(sheet: pd.DataFrame, table: pd.DataFrame, path: StoragePath) -> None:
    """Rows of one frame that differ in their label and in four numbers are its boxes, whatever their headers."""
    if len(sheet.columns) < 4 or "label" not in table or table["image"].is_unique:
        return
    images = table["image"][table["label"].groupby(table["image"]).transform("nunique") > 1]
    rows = sheet.loc[images.index]
    varying = [
        header
        for header in rows
        if rows[header].str.fullmatch(NUMBER).all()
        and (rows[header].groupby(images).nunique() > 1).mean() > 0.5
    ]
    if len(varying) >= 4:
        raise UnclearReading(
            f"{path} has several labels for {images.nunique():,} of its images, and "
            f"{', '.join(varying)} may be their boxes.",
            [WHOLE_FRAMES],
            "To use the boxes, give their corners as xmin, ymin, xmax and ymax.",
        )
