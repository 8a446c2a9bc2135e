"""The features and scores of labelled or unlabelled images, for the commands that need no trial."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd

from orchestrator.execution.machines import Machines
from orchestrator.execution.preparation import feature_chunks
from orchestrator.execution.tasks import ComputeFeatures, EncodeFiles
from orchestrator.terminal import progress_bar
from storage.collection.loading import inspect_samples
from storage.collection.samples import split_sample_name
from storage.fs.paths import ANYWHERE, AnyPath, StoragePath, resolve_path
from storage.workspace.layout import Workspace
from trainables.inference.features import FeatureExtractor
from trainables.inference.model import TrainedModel

CHUNK_SAMPLES = 256


def store_features(
    extractor: FeatureExtractor, images: pd.DataFrame, root: StoragePath, machines: Machines
) -> None:
    """Extract what the store lacks. Each chunk is stored as it ends, so a stop loses little."""
    lacking = extractor.store.lacking(images[["image", "digest"]])
    if lacking.empty:
        return
    work = ComputeFeatures(replace(extractor, encoder=extractor.encoder.loaded()), root)
    chunks = feature_chunks(lacking)
    results = machines.run(work, chunks, _file_of(root, lacking["image"].iloc[0]))
    done = 0
    with progress_bar("Extracting features") as progress, closing(results):
        progress(done, len(lacking))
        for features, chunk in zip(results, chunks, strict=True):
            extractor.store.add(chunk["digest"].tolist(), *features)
            done += len(chunk)
            progress(done, len(lacking))


def _file_of(root: StoragePath, sample: str) -> StoragePath:
    return root / split_sample_name(sample)[0]


def inspect_unlabelled(samples: pd.Series, cache: StoragePath) -> pd.DataFrame:
    """Give each sample, named by its whole path as `image`, its `digest` or its `problem`."""
    with progress_bar("Checking images") as progress:
        found = inspect_samples(ANYWHERE, samples, [cache / "digests-of-unlabelled.parquet"], progress)
    return found[["digest", "problem"]].assign(image=samples)


@dataclass(frozen=True)
class ScoredFile:
    """A sample's scores and digest, or the `problem` that makes it unusable."""

    scores: np.ndarray | None
    digest: str
    problem: str
    nearness: float = 0.0  # the cosine to the nearest training image, if the model carries their features


def score_features(
    model: TrainedModel, features: np.ndarray, digests: Sequence[str], problems: Sequence[str]
) -> list[ScoredFile]:
    """Take a row of features for each sample that has no problem."""
    scores = iter(model.scores(features) if len(features) else ())
    cosines = iter(model.nearness.cosines(features).tolist() if model.nearness and len(features) else ())
    return [
        ScoredFile(None, digest, problem)
        if problem
        else ScoredFile(next(scores), digest, "", next(cosines, 0.0))
        for digest, problem in zip(digests, problems, strict=True)
    ]


class ScoresSamples(Protocol):
    """What passes unlabelled samples through a model."""

    @property
    def model(self) -> TrainedModel: ...

    def score(self, chunks: Sequence[list[str]]) -> Generator[list[ScoredFile]]: ...


@dataclass(frozen=True)
class Scorer:
    """Passes samples through a model. With a `workspace`, their features are stored there, and read if they are."""

    model: TrainedModel
    machines: Machines = Machines()
    workspace: AnyPath | None = None

    @property
    def precision(self) -> str:
        return self.machines.nearest_precision(self.model.precision)

    def score(self, chunks: Sequence[list[str]]) -> Generator[list[ScoredFile]]:
        """Yield the scores of each chunk of samples, which are named by their whole paths."""
        if not chunks:
            return
        with closing(self._from_store(chunks) if self.workspace else self._from_files(chunks)) as encoded:
            for rows, digests, problems in encoded:
                yield score_features(self.model, rows, digests, problems)

    def _from_files(self, chunks: Sequence[list[str]]) -> Generator[tuple[np.ndarray, list[str], list[str]]]:
        """Yield each chunk's readable samples' features, and all its digests and problems."""
        work = EncodeFiles(self.model.encoder(self.precision).loaded(), ANYWHERE)
        with closing(self.machines.run(work, chunks, _file_of(ANYWHERE, chunks[0][0]))) as results:
            for features, digests, problems in results:
                yield features.rows[[not problem for problem in problems]], digests, problems

    def _from_store(self, chunks: Sequence[list[str]]) -> Generator[tuple[np.ndarray, list[str], list[str]]]:
        cache = Workspace.open(resolve_path(str(self.workspace)), create=True).cache
        extractor = self.model.extractor(cache, self.precision)
        images = inspect_unlabelled(
            pd.Series([sample for chunk in chunks for sample in chunk], dtype=str), cache
        )
        readable = images[images["problem"] == ""]
        store_features(extractor, readable, ANYWHERE, self.machines)
        stored = map(extractor.open(readable, ANYWHERE, self.machines.worker_here()), range(len(readable)))
        start = 0
        for chunk in chunks:
            own = images.iloc[start : start + len(chunk)]
            start += len(chunk)
            rows = [next(stored) for problem in own["problem"] if not problem]
            yield np.array(rows), own["digest"].tolist(), own["problem"].tolist()
