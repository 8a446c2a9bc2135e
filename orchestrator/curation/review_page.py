"""The review page: one file that opens offline, beside a folder of the pictures that it shows."""

import io
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd
from PIL import Image

from orchestrator.rendering import render
from search_spaces.hashing import fingerprint
from storage.collection.origins import origin_columns
from storage.collection.samples import box_shares, read_image_file, read_sample, split_sample_name
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback
from storage.runtime import OWN_RANGE, UnusableImage, decode, open_image
from storage.workspace.examples import Examples

PICTURES_FOLDER = "pictures"
LARGE_SIDE = 900
# A browser shows such an original as Longtail sees it.
BROWSER_FORMATS = {("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "L"), ("WEBP", "RGB")}


PAGE_FILE = "index.html"
MOST_ITEMS = 5000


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


@dataclass(frozen=True, kw_only=True)
class ReviewItem:
    """An image to decide on. `image` is what `corrections.csv` will call it, and `url` is where it is.

    Enter records `suggested`, if there is one. The `candidates` are one click away.
    """

    image: str
    url: str
    label: str = ""
    suggested: str = ""
    candidates: tuple[str, ...] = ()
    reason: str
    group: str  # items with the same text here are shown together
    opinions: tuple[str, ...] = ()  # each file's label, if they disagree


@dataclass(frozen=True, kw_only=True)
class Review:
    """What a page shows. `origins`, by whole path, go into its corrections. `left_out` counts items that it lacks."""

    kind: Literal["audit", "select", "review"]
    items: Sequence[ReviewItem]
    classes: Sequence[str]
    examples: Examples | None = None
    origins: pd.DataFrame = field(default_factory=pd.DataFrame)
    left_out: int = 0


def write_review_page(folder: StoragePath, review: Review, progress: ProgressCallback) -> None:
    """Write the page and its pictures."""
    items = review.items[:MOST_ITEMS]
    urls = list(dict.fromkeys(item.url for item in items))
    pictures: dict[str, Pictures] = {}
    with ThreadPoolExecutor() as pool:
        for url, written in zip(urls, pool.map(partial(write_sample_pictures, folder), urls), strict=True):
            pictures[url] = written
            progress(len(pictures), len(urls))
    examples = defaultdict(list)
    if review.examples:
        named = {name for item in items for name in (item.label, item.suggested, *item.candidates)}
        for label, digest, pixels in review.examples.pictures(
            named, {own.digest for own in pictures.values()}
        ):
            examples[label].append(write_picture(folder, f"{digest}-example", Image.fromarray(pixels)))
    origins = review.origins[origin_columns(review.origins)].to_dict("index")
    # The browser keeps a decision under its key. So it serves any page about the same photograph and the same dispute.
    keys = [
        fingerprint([item.image, pictures[item.url].digest, item.label, sorted(item.opinions) or False])
        for item in items
    ]
    data = {
        "key": fingerprint(keys),
        "kind": review.kind,
        "leftOut": review.left_out + len(review.items) - len(items),
        "classes": list(review.classes),
        "examples": list(examples.items()),
        "items": [
            vars(item)
            | vars(pictures[item.url])
            | {
                "key": key,
                "is_disputed": bool(item.opinions),
                "origin": origins.get(split_sample_name(item.url)[0], {}),
            }
            for item, key in zip(items, keys, strict=True)
        ],
    }
    (folder / PAGE_FILE).write(render("review.html.j2", data=data))
