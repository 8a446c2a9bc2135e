"""How the search for related images grows with a collection."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import report
from search_spaces.related.embeddings import THUMBNAIL_BYTES, Embeddings
from search_spaces.related.finding import find_related
from search_spaces.related.groups import Groups
from search_spaces.related.implied import ImageMetadata

CLASSES = 200
WIDTH = 384


def growth(scratch: Path, collection: Path | None) -> None:
    """Search the thumbnails and then the features of 20,000 and of 200,000 generated images."""
    for kind, views in (("independent images", 1), ("images in clumps of four", 4)):
        few, many = (_seconds(images, views) for images in (20_000, 200_000))
        details = f"{many:.1f} s against {few:.1f} s"
        report(f"Searching ten times as many {kind}, times the time", many / few, 15, details, at_most=True)


def _seconds(images: int, views: int) -> float:
    rng = np.random.default_rng(0)
    scenes = np.arange(images) // views
    shares = 1 / np.arange(1, CLASSES + 1)
    labels = rng.choice(CLASSES, images // views, p=shares / shares.sum())[scenes]
    features = 0.4 * rng.standard_normal((images, WIDTH), np.float32)
    features += rng.standard_normal((images // views, WIDTH), np.float32)[scenes]
    features += rng.standard_normal((CLASSES, WIDTH), np.float32)[labels]
    thumbnails = rng.integers(256, size=(images, THUMBNAIL_BYTES), dtype=np.uint8)
    numbers = rng.permutation(images)
    table = pd.DataFrame(
        {
            "image": [f"c{label}/IMG_{number}.jpg" for label, number in zip(labels, numbers, strict=True)],
            "label": labels.astype(str),
            "digest": [f"{number:032x}" for number in rng.integers(2**62, size=images)],
        }
    )
    nothing = pd.Series("", table.index, dtype=str)
    metadata = ImageMetadata(pd.DataFrame(index=table.index), np.full(images, np.nan), nothing)
    began = time.perf_counter()
    groups = find_related(table, Groups(nothing), metadata, Embeddings.of_thumbnails(thumbnails))
    groups = find_related(table, groups, metadata, Embeddings.of_features(features))
    if bool(groups.groupings) != (views > 1):
        raise RuntimeError(f"With {views} views of each scene, the search found {groups.groupings}.")
    return time.perf_counter() - began
