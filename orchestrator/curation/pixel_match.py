"""Whether two pictures are one photograph: saved again, resized, brightened, mirrored, cropped or turned a little.

One is laid over the other wherever it fits best, and their fine detail is compared. A hash would miss the crops.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

# Sides in pixels: of the pictures as they are kept, as they are searched, and as they are compared in the end.
KEPT_SIDE = 128
SEARCH_SIDE = 20
DETAIL_SIDE = 48
# A crop's side, as a share of the largest that would fit.
CROP_SHARES = np.geomspace(1, 0.45, 15)
WORTH_A_CLOSER_LOOK = 0.8
# Of a box's left, top, right and bottom: two shifts, a change of scale, and each edge alone.
BOX_MOVES = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-1, -1, 1, 1], *np.eye(4)])
# The turns that are tried first, in degrees, and the box of a picture that none of them empties.
TURNS = (-18, -13, -8, -3, 3, 8, 13, 18)
MIDDLE = np.array([0.2, 0.2, 0.8, 0.8])
WORTH_TURNING_FINELY = 0.5
# Most copies pass 0.97. Two products of one shape on a plain background often pass 0.85, by their outlines alone.
LEAST_SIMILARITY = 0.93
# Two frames of a fixed camera agree everywhere but at the animal. So no patch may differ by more than this, as a
# mean square in units of the detail's variance.
PATCH_SIDE = 6
LARGEST_PATCH_DIFFERENCE = 2.0
# In grey levels. Blank frames all look alike, and are no copies of one another.
LEAST_DETAIL = 0.5


class Match(NamedTuple):
    """The correlation of two pictures' detail, and how much they differ where they differ most."""

    similarity: float
    patch_difference: float

    @property
    def is_copy(self) -> bool:
        return self.similarity >= LEAST_SIMILARITY and self.patch_difference <= LARGEST_PATCH_DIFFERENCE


class _Placement(NamedTuple):
    """`inner` lies in this box of `outer`: left, top, right and bottom."""

    correlation: float
    outer: Image.Image
    inner: Image.Image
    box: np.ndarray


def small_grey(picture: Image.Image) -> Image.Image:
    """Reduce a picture to what `match_pixels` needs."""
    return ImageOps.contain(picture.convert("L"), (KEPT_SIDE, KEPT_SIDE), Image.Resampling.BILINEAR)


def match_pixels(first: Image.Image, second: Image.Image) -> Match:
    """Compare two results of `small_grey`."""
    whole_frame = np.array([0, 0, *first.size], float)
    whole = max(
        _compare(_detail(first, whole_frame), _detail(other)) for other in (second, ImageOps.mirror(second))
    )
    if whole.similarity > 0.95:
        return whole
    if (turned := _match_turned(first, second)).is_copy:
        return turned
    placement = max(_search(first, second), _search(second, first), key=lambda found: found.correlation)
    return max(whole, _refine(placement)) if placement.correlation >= WORTH_A_CLOSER_LOOK else whole


def _match_turned(first: Image.Image, second: Image.Image) -> Match:
    """Turn one about its centre, and compare the middles, since the corners of a turned picture are blank."""
    if abs(first.width - second.width) + abs(first.height - second.height) > 4:
        return Match(0.0, np.inf)

    def middle(picture: Image.Image) -> np.ndarray:
        return _detail(picture, np.tile(picture.size, 2) * MIDDLE)

    wanted = [middle(second)]
    wanted.append(wanted[0][:, ::-1])

    def match_at(degrees: float) -> tuple[Match, float]:
        turned = middle(first.rotate(degrees, Image.Resampling.BILINEAR))
        return max(_compare(turned, other) for other in wanted), degrees

    best, degrees = max(map(match_at, TURNS))
    if best.similarity > WORTH_TURNING_FINELY:
        for step in (2, 1, 0.5):
            best, degrees = max((best, degrees), match_at(degrees - step), match_at(degrees + step))
    return best


def _search(outer: Image.Image, inner: Image.Image) -> _Placement:
    """Slide a tiny copy of `inner`, and its mirror image, over `outer` at each scale."""
    width, height = (max(2, round(side * SEARCH_SIDE / max(inner.size))) for side in inner.size)
    tiny = _resized(inner, (width, height))
    patterns = np.stack([tiny.ravel(), tiny[:, ::-1].ravel()], axis=1) - tiny.mean()
    patterns /= np.linalg.norm(patterns, axis=0) + 1e-6
    largest_fit = min(outer.width / inner.width, outer.height / inner.height)
    placements = []
    for share in CROP_SHARES:
        covered = np.array(inner.size) * largest_fit * share
        size = np.clip(np.round(np.array(outer.size) / covered * (width, height)), (width, height), KEPT_SIDE)
        scaled = _resized(outer, (int(size[0]), int(size[1])))
        windows = sliding_window_view(scaled - scaled.mean(), (height, width))
        rows = windows.reshape(-1, height * width)
        correlations = rows @ patterns / _lengths_about_mean(rows)[:, None]
        top, left, is_mirrored = np.unravel_index(correlations.argmax(), (*windows.shape[:2], 2))
        box = np.array([left, top, left + width, top + height]) * np.tile(outer.size / size, 2)
        placements.append(
            _Placement(correlations.max(), outer, ImageOps.mirror(inner) if is_mirrored else inner, box)
        )
    return max(placements, key=lambda placement: placement.correlation)


def _lengths_about_mean(rows: np.ndarray) -> np.ndarray:
    """Give each row's length after centring, without a centred copy. A blank row counts as faint noise."""
    width = rows.shape[1]
    squares = np.einsum("ij,ij->i", rows, rows) - np.square(rows @ np.ones(width, rows.dtype)) / width
    return np.sqrt(squares.clip(min=LEAST_DETAIL**2 * width))


def _refine(placement: _Placement) -> Match:
    """Move and stretch the box in ever smaller steps, for as long as the detail agrees better."""
    outer = placement.outer
    wanted = _detail(placement.inner)
    limits = np.tile(outer.size, 2)
    box = placement.box.clip(0, limits)
    best = _compare(_detail(outer, box), wanted)
    for share in (0.02, 0.02, 0.01, 0.005):
        steps = BOX_MOVES * share * np.tile(box[2:] - box[:2], 2)
        for step in (*steps, *-steps):
            while True:
                moved = (box + step).clip(0, limits)
                match = _compare(_detail(outer, moved), wanted) if (moved[2:] > moved[:2]).all() else best
                if match.similarity <= best.similarity:
                    break
                box = moved
                best = match
    return best


def _resized(picture: Image.Image, size: tuple[int, int], box: np.ndarray | None = None) -> np.ndarray:
    region = None if box is None else (box[0], box[1], box[2], box[3])
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR, region), np.float32)


def _detail(picture: Image.Image, box: np.ndarray | None = None) -> np.ndarray:
    """Take away the broad shapes, which two photographs of one species often share."""
    grey = _resized(picture, (DETAIL_SIDE, DETAIL_SIDE), box)
    detail = grey - gaussian_filter(grey, sigma=2)
    return detail / detail.std() if detail.std() >= LEAST_DETAIL else np.zeros_like(detail)


def _compare(detail: np.ndarray, other: np.ndarray) -> Match:
    patches = DETAIL_SIDE // PATCH_SIDE
    differences = (
        np.square(detail - other).reshape(patches, PATCH_SIDE, patches, PATCH_SIDE).mean(axis=(1, 3))
    )
    return Match(float((detail * other).mean()), float(differences.max()))
