"""The review page: one file that opens offline, beside a folder of the pictures that it shows."""

import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from orchestrator.rendering import render
from search_spaces.hashing import fingerprint
from storage.collection.samples import read_sample
from storage.fs.paths import StoragePath
from storage.images import UnusableImage, decode
from storage.progress import ProgressCallback

PAGE_FILE = "index.html"
PICTURES_FOLDER = "pictures"
MOST_ITEMS = 5000
LARGE_SIDE = 900
EXAMPLE_SIDE = 240
EXAMPLES_PER_CLASS = 4


@dataclass(frozen=True, kw_only=True)
class ReviewItem:
    """An image to decide on. `image` is what `corrections.csv` will call it, and `url` is where it is."""

    image: str
    url: str
    label: str = ""
    suggested: str = ""
    candidates: tuple[str, ...] = ()
    reason: str
    group: str  # items with the same text here are offered one label together


@dataclass(frozen=True, kw_only=True)
class Review:
    """What a page shows. `labelled` has the `url` and `label` of images to take examples from, the best first."""

    kind: Literal["audit", "select", "review"]
    items: Sequence[ReviewItem]
    classes: Sequence[str]
    labelled: pd.DataFrame


def write_review_page(folder: StoragePath, review: Review, progress: ProgressCallback) -> None:
    """Write the page and its pictures."""
    items = review.items[:MOST_ITEMS]
    examples = _examples(review.labelled, items)
    sides = {url: EXAMPLE_SIDE for urls in examples.values() for url in urls}
    sides |= {item.url: LARGE_SIDE for item in items}
    pictures = _write_pictures(folder, sides, progress)
    data = {
        "kind": review.kind,
        # The browser keeps the decisions under this name, so they outlive a reload but never meet another page.
        "id": fingerprint([review.kind, [(item.url, item.label, item.suggested) for item in items]]),
        "leftOut": len(review.items) - len(items),
        "classes": list(review.classes),
        "examples": [
            [label, [pictures[url] for url in urls if pictures[url]]] for label, urls in examples.items()
        ],
        "items": [vars(item) | {"url": pictures[item.url]} for item in items],
    }
    (folder / PAGE_FILE).write(render("review.html.j2", data=data))


def _examples(labelled: pd.DataFrame, items: Sequence[ReviewItem]) -> dict[str, list[str]]:
    """Pick a few images of each class that the page names. None is itself under review."""
    named = {name for item in items for name in (item.label, item.suggested, *item.candidates)}
    usable = labelled[labelled["label"].isin(named) & ~labelled["url"].isin([item.url for item in items])]
    return dict(usable.groupby("label").head(EXAMPLES_PER_CLASS).groupby("label")["url"].agg(list))


def _write_pictures(
    folder: StoragePath, sides: Mapping[str, int], progress: ProgressCallback
) -> dict[str, str]:
    """Write a small JPEG of each image, and return its path in the folder, or nothing if it cannot be read."""

    def write(url: str) -> str:
        try:
            data, digest = read_sample(StoragePath(url))
            picture = decode(data, at_least=sides[url] * 2 // 3)
        except (OSError, UnusableImage):
            return ""
        picture.thumbnail((sides[url], sides[url]))
        encoded = io.BytesIO()
        picture.save(encoded, "JPEG", quality=85)
        # Browsers go by the bytes. With no image's ending, this folder is never taken for a class.
        name = f"{PICTURES_FOLDER}/{digest}-{sides[url]}.preview"
        (folder / name).write(encoded.getvalue())
        return name

    pictures = {}
    with ThreadPoolExecutor() as pool:
        for url, name in zip(sides, pool.map(write, sides), strict=True):
            pictures[url] = name
            progress(len(pictures), len(sides))
    return pictures
