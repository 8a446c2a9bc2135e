"""Classes and probabilities for unlabelled samples, a chunk at a time."""

import itertools
import logging
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from orchestrator.prediction.expectation import AccuracyEstimator, Expected
from orchestrator.prediction.features import CHUNK_SAMPLES, ScoredFile, ScoresSamples
from orchestrator.prediction.unlabelled import UnlabelledImages, origins_by_image
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.collection.camera_trap_formats import Prediction
from storage.collection.inspection import read_stamp
from storage.collection.samples import box_shares, sample_names
from storage.collection.taxonomy import read_class_list, read_frequencies
from storage.fs.paths import AnyPath, DamagedFile, StoragePath, resolve_path
from storage.fs.records import read_record, write_record
from storage.progress import ProgressCallback, ignore_progress
from storage.runtime import (
    ACCEPT,
    CANDIDATE_SEPARATOR,
    REVIEW,
    UNKNOWN,
    UNKNOWN_SHARE,
    Triage,
    is_unusual,
)
from trainables.inference.model import TrainedModel

log = logging.getLogger("longtail.predict")


BOX_COLUMNS = ["x", "y", "width", "height"]


@dataclass(frozen=True, kw_only=True)
class ClassifiedChunk:
    """What became of some samples. `unreadable` has the problem of each image that has no prediction."""

    predictions: tuple[Prediction, ...]
    unreadable: dict[str, str]
    if_related: tuple[Prediction, ...] = ()  # under the model's second thresholds, if it has any
    observations: tuple[tuple[float, ...], ...] = ()


class SavedChunks:
    """A chunk is used again only if its files, the model and the options are all the same. `job` stands for those."""

    def __init__(self, output: StoragePath, job: object) -> None:
        self.folder = output.parent / f".{output.name}.longtail-partial"
        self._job = job

    def file_for(self, samples: pd.DataFrame) -> StoragePath:
        files = map(StoragePath, samples["url"])
        stamps = [read_stamp(file) if file.local else "" for file in files]
        key = fingerprint([self._job, samples[["image", "url", "box", "burst"]].to_numpy().tolist(), stamps])
        return self.folder / f"{key}.json"

    @staticmethod
    def read(file: StoragePath) -> ClassifiedChunk | None:
        with suppress(DamagedFile):
            return read_record(file, ClassifiedChunk)
        return None

    @staticmethod
    def write(file: StoragePath, chunk: ClassifiedChunk) -> None:
        write_record(file, chunk)

    def remove(self) -> None:
        self.folder.remove()


@dataclass(frozen=True)
class TriageOptions:
    """Whether to triage, and the files of the `classes` that occur or their `frequencies`. Either implies it."""

    wanted: bool = False
    classes: AnyPath | None = None
    frequencies: AnyPath | None = None

    @property
    def files(self) -> list[str]:
        return [resolve_path(file) for file in (self.classes, self.frequencies) if file]

    def open(self, model: TrainedModel) -> Triage | None:
        if not (self.wanted or self.files):
            return None
        thresholds = model.thresholds
        allowed = frequencies = None
        if self.classes:
            allowed = read_class_list(StoragePath(resolve_path(self.classes)), model.classes).tolist()
        if self.frequencies:
            frequencies = read_frequencies(
                StoragePath(resolve_path(self.frequencies)), model.classes
            ).tolist()
        try:
            return Triage(thresholds, frequencies, allowed)
        except ValueError as problem:
            raise BadInput(f"{', '.join(self.files)}: {problem}") from None


NO_TRIAGE = TriageOptions()


class Predictor:
    """Classifies unlabelled samples. Unreadable files are logged, and skipped."""

    def __init__(
        self,
        scorer: ScoresSamples,
        unlabelled: UnlabelledImages,
        top: int,
        by_burst: bool = False,
        triage: Triage | None = None,
    ) -> None:
        if top < 1:
            raise BadInput(f"top is at least 1, not {top}.")
        self._scorer = scorer
        self._triage = triage
        self._estimator = AccuracyEstimator(scorer.model, triage) if triage else None
        self._classes = scorer.model.classes
        self._top = min(top, np.count_nonzero(triage.frequencies) if triage else len(self._classes))
        self._by_burst = by_burst
        self._samples = (
            unlabelled.samples.sort_values("burst", kind="stable") if by_burst else unlabelled.samples
        )
        self._has_boxes = unlabelled.detections is not None or bool((unlabelled.samples["box"] != "").any())
        self._has_no_frames = unlabelled.frames.empty
        self._origins = origins_by_image(unlabelled) if triage else None
        self.unreadable: dict[str, str] = {}
        self.classified = 0
        self.resumed = 0
        self.decisions: Counter[str] = Counter()
        self.held_back = 0
        self.expected = Expected()

    def predictions(
        self, progress: ProgressCallback = ignore_progress, saved: SavedChunks | None = None
    ) -> Iterator[Prediction]:
        """Yield each sample's likeliest classes, in order. Triage must see all images before it accepts any."""
        if not self._estimator:
            for chunk in self._counted_chunks(progress, saved):
                yield from chunk.predictions
            return
        with tempfile.TemporaryFile() as spool:
            observations: list[tuple[float, ...]] = []
            decisions: tuple[Counter[str], ...] = (Counter(), Counter())
            chunks = 0
            for chunk in self._counted_chunks(progress, saved):
                both = (chunk.predictions, chunk.if_related)
                pickle.dump(both, spool)
                chunks += 1
                observations += chunk.observations
                for counts, predictions in zip(decisions, both, strict=True):
                    counts.update(prediction.decision for prediction in predictions if prediction.decision)
            self.expected = self._estimator.estimate(observations)
            self.decisions = decisions[self.expected.are_related]
            _say_if_nothing_is_accepted(self._estimator.triages[self.expected.are_related])
            self._hold_back_if_unusual()
            spool.seek(0)
            for _ in range(chunks):
                for prediction in pickle.load(spool)[self.expected.are_related]:
                    is_held_back = self.held_back and prediction.decision == ACCEPT
                    yield replace(prediction, decision=REVIEW, held_back=True) if is_held_back else prediction

    def _hold_back_if_unusual(self) -> None:
        if not is_unusual(self.decisions[UNKNOWN], self.classified):
            return
        self.held_back = self.decisions.pop(ACCEPT, 0)
        self.decisions[REVIEW] += self.held_back
        text = (
            f"Note: {self.decisions[UNKNOWN] / self.classified:.0%} of these images are unknown, where about "
            f"{UNKNOWN_SHARE:.0%} would be usual. So they are unlike the model's collection."
        )
        if self.held_back:
            text += (
                f" The {self.held_back:,} that it would have accepted are held back for review. `longtail review` "
                "shows a sample of them, and `longtail tally` accepts them if that confirms the target precision."
            )
        log.warning("%s", text)

    def _counted_chunks(
        self, progress: ProgressCallback, saved: SavedChunks | None
    ) -> Iterator[ClassifiedChunk]:
        done = 0
        for chunk, size in self._classified_chunks(saved):
            for image, problem in chunk.unreadable.items():
                log.warning("Unreadable: %s: %s", image, problem)
            self.unreadable |= chunk.unreadable
            self.classified += len(chunk.predictions)
            done += size
            if len(self._samples) > CHUNK_SAMPLES:
                progress(done, len(self._samples))
            yield chunk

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

    def _classified_chunks(self, saved: SavedChunks | None) -> Iterator[tuple[ClassifiedChunk, int]]:
        """Yield each chunk with its number of samples: from what was saved, or else from the network."""
        chunks = list(self._chunks())
        files = [saved.file_for(samples) if saved else None for samples in chunks]
        is_saved = [bool(file and SavedChunks.read(file)) for file in files]
        missing = [samples for samples, is_done in zip(chunks, is_saved, strict=True) if not is_done]
        names = [sample_names(samples["url"], samples["box"]).tolist() for samples in missing]
        with closing(self._scorer.score(names)) as scored_chunks:
            for samples, file, is_done in zip(chunks, files, is_saved, strict=True):
                if file and is_done:
                    chunk = SavedChunks.read(file)
                    assert chunk, "it was read a moment ago"
                    self.resumed += len(chunk.predictions)
                else:
                    chunk = self._classify(samples, next(scored_chunks))
                    if file:
                        SavedChunks.write(file, chunk)
                yield chunk, len(samples)

    def _classify(self, samples: pd.DataFrame, scored_files: Sequence[ScoredFile]) -> ClassifiedChunk:
        """By burst, a sample's classes go by the mean probabilities of its burst."""
        readable = []
        unreadable = {}
        for sample, scored in zip(
            samples.assign(row=range(len(samples))).itertuples(), scored_files, strict=True
        ):
            if scored.scores is None:
                unreadable[sample.image] = scored.problem
            else:
                readable.append((sample, scored.scores.astype(float)))
        triages: Sequence[Triage | None] = self._estimator.triages if self._estimator else [None]
        predictions: tuple[list[Prediction], ...] = ([], [])
        bursts = itertools.groupby(readable, lambda pair: pair[0].burst if self._by_burst else pair[0].row)
        for _, pairs in bursts:
            together, scores = zip(*pairs, strict=True)
            for triage, own in zip(triages, predictions, strict=False):
                answer = self._answer(_pooled_scores(np.array(scores)), triage)
                own.extend(
                    replace(answer, image=sample.image, box=sample.box, burst=sample.burst)
                    for sample in together
                )
        return ClassifiedChunk(
            predictions=tuple(predictions[0]),
            unreadable=unreadable,
            if_related=tuple(predictions[1]),
            observations=tuple(self._estimator.observe(scored_files)) if self._estimator else (),
        )

    def _answer(self, scores: np.ndarray, triage: Triage | None) -> Prediction:
        """Make a prediction that does not name its sample yet."""
        classes = self._classes
        triaged = triage.apply(scores[None])[0] if triage else None
        probabilities = triaged.probabilities if triaged else softmax(scores)
        best = (triaged.order if triaged else np.argsort(-probabilities, kind="stable"))[: self._top]
        prediction = Prediction(
            image="",
            box="",
            burst="",
            labels=tuple(classes[index] for index in best),
            probabilities=tuple(round(float(probabilities[index]), 6) for index in best),
        )
        if triaged is None:
            return prediction
        candidates = tuple(classes[index] for index in triaged.candidates)
        return replace(
            prediction,
            decision=triaged.decision,
            candidates=candidates,
            rank=triaged.rank,
            taxon=triaged.taxon,
        )

    def whole_table(self) -> pd.DataFrame:
        """Classify all images, of which one must be readable."""
        predictions = list(self.predictions())
        if self.unreadable and not predictions:
            image, problem = next(iter(self.unreadable.items()))
            raise BadInput(f"No image could be read. The first, {image[:200]}: {problem}.")
        if self._has_no_frames:
            raise BadInput("There is no image to classify.")
        table = self.table(predictions)
        if self._triage:
            table.attrs["expected_accuracy"] = self.expected.accuracy
        return table

    def table(self, predictions: Sequence[Prediction]) -> pd.DataFrame:
        """Make rows of `image,predicted,probability`, the runners-up, and any box, burst and triage."""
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
        if self._triage:
            table["decision"] = [prediction.decision for prediction in predictions]
            table["candidates"] = [
                CANDIDATE_SEPARATOR.join(prediction.candidates) for prediction in predictions
            ]
        if self._triage and self._triage.thresholds.ranks:
            table["rank"] = [prediction.rank for prediction in predictions]
            table["taxon"] = [prediction.taxon for prediction in predictions]
        if self.held_back:
            table["held_back"] = ["true" if prediction.held_back else "false" for prediction in predictions]
        if self._triage and self._origins is not None:
            table["promise"] = self._triage.thresholds.precision
            if len(self._origins.columns):
                table = table.join(self._origins, on="image")
        return table


def _say_if_nothing_is_accepted(triage: Triage) -> None:
    if not any(triage.thresholds.accept_from):
        log.warning(
            "Note: This model accepts nothing, since its held-out images did not show a precision of %g%%. "
            "More of them, or a lower trust.accept, may change that.",
            triage.thresholds.precision,
        )


def _pooled_scores(scores: np.ndarray) -> np.ndarray:
    """Return scores whose softmax is the mean of these rows', at their mean level."""
    if len(scores) == 1:
        return scores[0]
    levels = logsumexp(scores, axis=1, keepdims=True)
    return logsumexp(scores - levels, axis=0) - np.log(len(scores)) + levels.mean()
