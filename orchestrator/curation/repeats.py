"""Turning down a pile's images that would add nothing: copies, and further frames of one burst."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from orchestrator.curation.copies import NEIGHBOURS, PixelComparer
from storage.cache.images import Original
from storage.collection.bursts import LONGEST_GAP, exif_time, parse_times
from storage.fs.paths import StoragePath

# Cosines of centred features. Under the first, two images are no copies.
LEAST_COSINE = 0.5
# From these on, two frames without a time are taken for one burst.
BURST_COSINE = 0.9
BURST_SIMILARITY = 0.5


class RepeatFilter:
    """Remembers each image that it admits. All images are named by their whole paths or URLs."""

    def __init__(
        self,
        pile: pd.DataFrame,
        features_of: Callable[[int], np.ndarray],
        labelled: list[Original],
        labelled_unit: np.ndarray,
        comparer: PixelComparer,
        most: int,
    ) -> None:
        self._pile = pile
        self._features_of = features_of
        self._comparer = comparer
        self._originals = list(labelled)
        self._unit = np.concatenate([labelled_unit, np.zeros((most, labelled_unit.shape[1]), np.float32)])
        self._scenes: set[str] = set()
        self._times: dict[str, list[pd.Timestamp]] = {}
        self.turned_down = 0

    def admit(self, row: int) -> bool:
        sample = self._pile.loc[row]
        original = Original(sample["image"], sample["digest"])
        scene = f"{sample['camera']}\n{sample['burst']}" if sample["burst"] else sample["url"]
        time = parse_times(pd.Series([sample["time"] or exif_time(StoragePath(sample["url"]))])).iloc[0]
        is_in_burst = pd.notna(time) and any(
            abs(time - other) <= LONGEST_GAP for other in self._times.get(sample["camera"], ())
        )
        unit = self._features_of(row)
        if scene in self._scenes or is_in_burst or self._repeats_pixels(original, unit):
            self.turned_down += 1
            return False
        self._scenes.add(scene)
        if pd.notna(time):
            self._times.setdefault(sample["camera"], []).append(time)
        self._unit[len(self._originals)] = unit
        self._originals.append(original)
        return True

    def _repeats_pixels(self, original: Original, unit: np.ndarray) -> bool:
        cosines = self._unit[: len(self._originals)] @ unit
        close = np.flatnonzero(cosines >= LEAST_COSINE)
        for index in close[np.argsort(-cosines[close])[:NEIGHBOURS]]:
            match = self._comparer.compare(original, self._originals[index])
            if match.is_copy or (cosines[index] >= BURST_COSINE and match.similarity >= BURST_SIMILARITY):
                return True
        return False
