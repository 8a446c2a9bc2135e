"""Images as vectors to compare, from thumbnails or features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

SIMILARITIES_PER_BLOCK = 1 << 24


# A thumbnail is the bytes of a small grey picture, and then those of a smaller one in RGB.
GREY_SIDE = 16
COLOUR_SIDE = 4
THUMBNAIL_BYTES = GREY_SIDE**2 + 3 * COLOUR_SIDE**2
# Colours that differ by this many levels count as much as wholly different detail.
COLOUR_LEVELS = 80
MOST_CLASSES_TESTED = 400
IMAGES_TESTED = 2000


def unit_rows(features: np.ndarray, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """Centre features, and scale each row to length 1."""
    centred = features - np.float32(centre)
    centred /= np.sqrt(np.einsum("ij,ij->i", centred, centred)).clip(min=1e-12)[:, None]
    return centred


@dataclass(frozen=True)
class Embeddings:
    """`of` gives a vector for each of some rows. If a network gave several layers, that is the last one's."""

    of: Callable[[np.ndarray], np.ndarray]
    are_features: bool
    layers: Sequence[np.ndarray] = ()

    @classmethod
    def of_features(cls, *layers: np.ndarray) -> "Embeddings":
        return cls(lambda rows: layers[-1][rows], are_features=True, layers=layers)

    @classmethod
    def of_thumbnails(cls, thumbnails: np.ndarray) -> "Embeddings":
        return cls(lambda rows: _describe(thumbnails[rows]), are_features=False)

    def in_all_layers(self) -> "Embeddings":
        """Join the layers as a probe does. The early ones show the background and the light that relatives share."""
        if len(self.layers) < 2:
            return self
        return Embeddings.of_features(
            np.hstack([unit_rows(layer, layer.mean(axis=0)) for layer in self.layers])
        )


def _describe(thumbnails: np.ndarray) -> np.ndarray:
    """Join the fine detail, whatever its brightness and contrast, to the broad colours."""
    grey = thumbnails[:, : GREY_SIDE**2].reshape(-1, GREY_SIDE, GREY_SIDE).astype(np.float32)
    places = np.arange(GREY_SIDE, dtype=np.float32)
    blur = np.exp(-0.5 * np.square((places[:, None] - places) / 1.5))
    blur /= blur.sum(axis=1, keepdims=True)
    detail = (grey - blur @ grey @ blur.T).reshape(len(grey), -1)
    # Detail of under one grey level is only rounding, and stays faint.
    detail /= np.linalg.norm(detail, axis=1, keepdims=True).clip(min=GREY_SIDE)
    colours = thumbnails[:, GREY_SIDE**2 :].astype(np.float32)
    return np.hstack([detail, colours / (COLOUR_LEVELS * colours.shape[1] ** 0.5)])


def within_class(vectors: np.ndarray) -> np.ndarray:
    """Take away what one class's vectors have in common, and scale each to length 1."""
    return unit_rows(vectors, vectors.mean(axis=0))


def shuffled_classes(table: pd.DataFrame) -> list[np.ndarray]:
    """List each class's rows in the order of their digests, which says nothing of their names or times."""
    order = np.argsort(pd.factorize(table["digest"], sort=True)[0], kind="stable")
    positions = table["label"].iloc[order].groupby(table["label"].to_numpy()[order]).indices
    return [order[own] for own in positions.values()]


def class_numbers(classes: list[np.ndarray]) -> np.ndarray:
    """Give each row the number of its class."""
    numbers = np.empty(sum(map(len, classes)), int)
    for number, rows in enumerate(classes):
        numbers[rows] = number
    return numbers


def classes_to_test(classes: list[np.ndarray], smallest: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the rows of some classes, each with how many of its first rows to test.

    Each class has the same quota, as it has the same weight in the accuracy. So the work hardly grows with them.
    """
    large_enough = [rows for rows in classes if len(rows) >= smallest]
    chosen = large_enough[:: len(large_enough) // MOST_CLASSES_TESTED + 1]
    for rows in chosen:
        yield rows, max(smallest, IMAGES_TESTED // len(chosen))
