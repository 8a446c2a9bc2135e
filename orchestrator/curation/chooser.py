"""From the stored features of unlabelled images to those that are chosen."""

import itertools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from orchestrator.curation.copies import NEIGHBOURS, PixelComparer
from orchestrator.curation.selection import (
    Pick,
    choose_images,
    cluster_radius,
    strange_clusters,
    summarise_scores,
)
from search_spaces.related.embeddings import unit_rows
from storage.cache.images import Original
from storage.collection.bursts import LONGEST_GAP, exif_time, parse_times
from storage.fs.paths import ANYWHERE, StoragePath
from trainables.inference.features import FeatureExtractor
from trainables.inference.model import TrainedModel
from trainables.worker import Worker

# Cosines of centred features. Under the first, two images are no copies.
LEAST_COSINE = 0.5
# From these on, two frames without a time are taken for one burst.
BURST_COSINE = 0.9
BURST_SIMILARITY = 0.5


log = logging.getLogger("longtail.select")

ROWS_PER_BLOCK = 4096
# For a model without thresholds, this share of the unlabelled images counts as unlike every class.
STRANGE_SHARE = 0.05
MOST_STRANGE_IMAGES = 4000


class RepeatFilter:
    """Remembers each image that it admits. All images are named by their whole paths or URLs."""

    def __init__(
        self,
        unlabelled: pd.DataFrame,
        features_of: Callable[[int], np.ndarray],
        labelled: list[Original],
        labelled_unit: np.ndarray,
        comparer: PixelComparer,
        most: int,
    ) -> None:
        self._unlabelled = unlabelled
        self._features_of = features_of
        self._comparer = comparer
        self._originals = list(labelled)
        self._unit = np.concatenate([labelled_unit, np.zeros((most, labelled_unit.shape[1]), np.float32)])
        self._scenes: set[str] = set()
        self._times: dict[str, list[pd.Timestamp]] = {}
        self.turned_down = 0

    def admit(self, row: int) -> bool:
        sample = self._unlabelled.loc[row]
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


class ImageChooser:
    """Holds a few numbers for each unlabelled image, and reads the features only of those that it considers."""

    def __init__(
        self,
        model: TrainedModel,
        extractor: FeatureExtractor,
        worker: Worker,
        unlabelled: pd.DataFrame,
        labelled: pd.DataFrame,
        count: int,
    ) -> None:
        self._model = model
        self._unlabelled = unlabelled
        self._count = count
        self._last_layer = extractor.last_layer
        self._features_of = extractor.open(unlabelled, ANYWHERE, worker)
        self.summary, self._centre = self._score_unlabelled()
        self._labelled, self._labelled_unit = self._read_labelled(labelled, extractor, worker)
        originals = list(map(Original, self._labelled["url"], self._labelled["digest"]))
        comparer = PixelComparer(ANYWHERE, extractor.cache)
        self.repeats = RepeatFilter(
            unlabelled, lambda row: self._unit([row])[0], originals, self._labelled_unit, comparer, count
        )

    def _score_unlabelled(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return what choosing needs of each image's scores, and the centre of the features."""
        rows = map(self._features_of, range(len(self._unlabelled)))
        summaries = []
        total = np.zeros(1)
        while block := list(itertools.islice(rows, ROWS_PER_BLOCK)):
            summaries.append(summarise_scores(self._model.scores(np.stack(block))))
            total = total + np.sum(block, axis=0)
        own_centre = self._model.head.centre
        centre = total / len(self._unlabelled) if own_centre is None else own_centre.numpy()
        return pd.concat(summaries, ignore_index=True), self._last_layer(centre)

    def _read_labelled(
        self, labelled: pd.DataFrame, extractor: FeatureExtractor, worker: Worker
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Keep the labelled images whose features can be had."""
        try:
            features = extractor.load(labelled.assign(image=labelled["url"]), ANYWHERE, worker).numpy()
        except OSError as problem:
            log.warning(
                "Note: near-copies of labelled images may be chosen, since those cannot be read (%s).",
                problem,
            )
            return labelled[:0], np.zeros((0, len(self._centre)), np.float32)
        return labelled, unit_rows(self._last_layer(features).reshape(-1, len(self._centre)), self._centre)

    def _unit(self, rows: Sequence[int]) -> np.ndarray:
        features = np.array([self._features_of(row) for row in rows], np.float32)
        return unit_rows(self._last_layer(features).reshape(-1, len(self._centre)), self._centre)

    def choose(self, classes: pd.DataFrame) -> list[Pick]:
        largest = self.summary["largest_score"]
        model = self._model
        bar = model.thresholds.review_below if model.has_thresholds else largest.quantile(STRANGE_SHARE)
        strange = largest[largest < bar].nsmallest(MOST_STRANGE_IMAGES).index.to_numpy()
        radius = cluster_radius(self._labelled_unit, self._labelled["label"])
        clusters = [strange[members] for members in strange_clusters(self._unit(strange), radius)]
        return choose_images(self.summary, classes, clusters, self._count, self.repeats.admit)
