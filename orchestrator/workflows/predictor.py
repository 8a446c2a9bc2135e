"""Classes and probabilities for the samples of a pile, a chunk at a time."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from orchestrator.workflows.pile import Pile
from orchestrator.workflows.predict_progress import ClassifiedChunk, SavedChunks
from storage.collection.samples import box_shares, sample_names
from storage.collection.writers.prediction import Prediction
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback, ignore_progress
from trainables.backbones.backbone import LoadedModel
from trainables.inference.streaming import score_files

log = logging.getLogger("longtail.predict")

CHUNK_SAMPLES = 256
BOX_COLUMNS = ["x", "y", "width", "height"]


class Predictor:
    """Classifies a pile's samples. Unreadable files are logged, and skipped."""

    def __init__(self, model: LoadedModel, pile: Pile, top: int, by_burst: bool = False) -> None:
        self._model = model
        self._top = min(top, len(model.classes))
        self._by_burst = by_burst
        self._samples = pile.samples.sort_values("burst", kind="stable") if by_burst else pile.samples
        self._has_boxes = pile.detections is not None or bool((pile.samples["box"] != "").any())
        self.unreadable: dict[str, str] = {}
        self.classified = 0
        self.resumed = 0

    def predictions(
        self, progress: ProgressCallback = ignore_progress, saved: SavedChunks | None = None
    ) -> Iterator[Prediction]:
        """Yield each sample's likeliest classes, in order."""
        done = 0
        for samples in self._chunks():
            chunk = self._read_or_classify(samples, saved) if saved else self._classify(samples)
            for image, problem in chunk.unreadable.items():
                log.warning("Unreadable: %s: %s", image, problem)
            self.unreadable |= chunk.unreadable
            self.classified += len(chunk.predictions)
            done += len(samples)
            if len(self._samples) > CHUNK_SAMPLES:
                progress(done, len(self._samples))
            yield from chunk.predictions

    def _chunks(self) -> Iterator[pd.DataFrame]:
        """Cut the samples into chunks, without cutting a burst."""
        bursts = self._samples["burst"].to_numpy()
        start = 0
        while start < len(bursts):
            end = start + CHUNK_SAMPLES
            while self._by_burst and end < len(bursts) and bursts[end] == bursts[end - 1]:
                end += 1
            yield self._samples.iloc[start:end]
            start = end

    def _read_or_classify(self, samples: pd.DataFrame, saved: SavedChunks) -> ClassifiedChunk:
        file = saved.file_for(samples)
        if chunk := saved.read(file):
            self.resumed += len(chunk.predictions)
            return chunk
        chunk = self._classify(samples)
        saved.write(file, chunk)
        return chunk

    def _classify(self, samples: pd.DataFrame) -> ClassifiedChunk:
        """By burst, a sample's classes go by the mean probabilities of its burst."""
        files = map(StoragePath, sample_names(samples["url"], samples["box"]))
        readable = []
        unreadable = {}
        for sample, scored in zip(samples.itertuples(), score_files(self._model, files), strict=True):
            if scored.scores is None:
                unreadable[sample.image] = scored.problem
            else:
                readable.append((sample, softmax(scored.scores.astype(float))))
        predictions = []
        for _, pairs in itertools.groupby(
            readable, lambda pair: pair[0].burst if self._by_burst else object()
        ):
            together, probabilities = zip(*pairs, strict=True)
            predictions += [self._predict(sample, np.mean(probabilities, axis=0)) for sample in together]
        return ClassifiedChunk(predictions=tuple(predictions), unreadable=unreadable)

    def _predict(self, sample: Any, probabilities: np.ndarray) -> Prediction:
        best = np.argsort(-probabilities, kind="stable")[: self._top]
        return Prediction(
            image=sample.image,
            box=sample.box,
            burst=sample.burst,
            labels=tuple(self._model.classes[index] for index in best),
            probabilities=tuple(round(float(probabilities[index]), 6) for index in best),
        )

    def table(self, predictions: Sequence[Prediction]) -> pd.DataFrame:
        """Make rows of `image,predicted,probability`, the runners-up, and any box and burst."""
        columns = ["image", "predicted", "probability"]
        for place in range(2, self._top + 1):
            columns += [f"predicted_{place}", f"probability_{place}"]
        rows = [
            [
                prediction.image,
                *itertools.chain(*zip(prediction.labels, prediction.probabilities, strict=True)),
            ]
            for prediction in predictions
        ]
        table = pd.DataFrame(rows, columns=columns)
        if self._has_boxes:
            boxes = [box_shares(prediction.box or "0,0,1,1") for prediction in predictions]
            table = table.join(pd.DataFrame(boxes, columns=BOX_COLUMNS))
        if self._by_burst:
            table["burst"] = [prediction.burst for prediction in predictions]
        return table
