"""From a pile's stored features to the images that are chosen of it."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from orchestrator.curation.copies import PixelComparer
from orchestrator.curation.repeats import RepeatFilter
from orchestrator.curation.selection import (
    Pick,
    choose_images,
    cluster_radius,
    strange_clusters,
    summarise_scores,
)
from search_spaces.related.neighbours import unit_rows
from storage.cache.images import Original
from storage.fs.paths import ANYWHERE
from trainables.inference.features import FeatureExtractor
from trainables.inference.model import TrainedModel
from trainables.worker import Worker

log = logging.getLogger("longtail.select")

ROWS_PER_BLOCK = 4096
# For a model without thresholds, this share of the pile counts as unlike every class.
STRANGE_SHARE = 0.05
MOST_STRANGE_IMAGES = 4000


class PileChooser:
    """Holds a few numbers for each image of the pile, and reads the features only of those that it considers."""

    def __init__(
        self,
        model: TrainedModel,
        extractor: FeatureExtractor,
        worker: Worker,
        pile: pd.DataFrame,
        labelled: pd.DataFrame,
        count: int,
    ) -> None:
        self._model = model
        self._pile = pile
        self._count = count
        self._last_layer = extractor.last_layer
        self._features_of = extractor.open(pile, ANYWHERE, worker)
        self.summary, self._centre = self._score_pile()
        self._labelled, self._labelled_unit = self._read_labelled(labelled, extractor, worker)
        originals = list(map(Original, self._labelled["url"], self._labelled["digest"]))
        comparer = PixelComparer(ANYWHERE, extractor.cache)
        self.repeats = RepeatFilter(
            pile, lambda row: self._unit([row])[0], originals, self._labelled_unit, comparer, count
        )

    def _score_pile(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return what choosing needs of each image's scores, and the centre of the features."""
        rows = map(self._features_of, range(len(self._pile)))
        summaries = []
        total = np.zeros(1)
        while block := list(itertools.islice(rows, ROWS_PER_BLOCK)):
            summaries.append(summarise_scores(self._model.scores(np.stack(block))))
            total = total + np.sum(block, axis=0)
        own_centre = self._model.head.centre
        centre = total / len(self._pile) if own_centre is None else own_centre.numpy()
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
