"""The review page: one file that opens offline, beside a folder of the pictures that it shows."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import pandas as pd
from PIL import Image

from orchestrator.curation.review_pictures import Pictures, write_picture, write_sample_pictures
from orchestrator.rendering import render
from search_spaces.hashing import fingerprint
from storage.collection.origins import origin_columns
from storage.collection.samples import split_sample_name
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback
from storage.workspace.examples import Examples

PAGE_FILE = "index.html"
MOST_ITEMS = 5000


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
    is_disputed: bool = False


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
    data = {
        "kind": review.kind,
        "leftOut": review.left_out + len(review.items) - len(items),
        "classes": list(review.classes),
        "examples": list(examples.items()),
        "items": [
            vars(item)
            | vars(pictures[item.url])
            | {
                # The browser keeps a decision under this key. So it serves any page about the same photograph.
                "key": fingerprint([item.image, pictures[item.url].digest, item.label, item.is_disputed]),
                "origin": origins.get(split_sample_name(item.url)[0], {}),
            }
            for item in items
        ],
    }
    (folder / PAGE_FILE).write(render("review.html.j2", data=data))
