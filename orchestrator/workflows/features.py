"""The features of a collection or a pile, for the commands that need no trial."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.execution.machines import Machines
from orchestrator.execution.preparation import feature_chunks
from orchestrator.terminal import progress_bar
from storage.collection.loading import inspect_samples
from storage.collection.samples import sample_names, split_sample_name
from storage.fs.paths import ANYWHERE, StoragePath
from trainables.inference.features import FeatureExtractor
from trainables.inference.model_features import ModelFeatures
from trainables.inference.streaming import ScoredFile

MOST_IMAGES_PER_CHUNK = 1024


def store_features(
    extractor: FeatureExtractor, images: pd.DataFrame, root: StoragePath, machines: Machines
) -> None:
    """Extract what the store lacks. Each chunk is stored as it ends, so a stop loses little."""
    lacking = extractor.store.lacking(images[["image", "digest"]])
    if lacking.empty:
        return
    encoder = extractor.load_encoder()
    loaded = replace(extractor, load_encoder=lambda: encoder)  # so that other nodes need no model folder
    chunks = [lacking.iloc[rows] for rows in feature_chunks(len(lacking), largest=MOST_IMAGES_PER_CHUNK)]
    example = root / split_sample_name(lacking["image"].iloc[0])[0]
    results = machines.map_chunks(lambda chunk, worker: loaded.compute(chunk, root, worker), chunks, example)
    done = 0
    with progress_bar("Extracting features") as progress, closing(results):
        progress(done, len(lacking))
        for chunk, (features, precision) in zip(chunks, results, strict=True):
            extractor.store.add(chunk["digest"].tolist(), features, precision)
            done += len(chunk)
            progress(done, len(lacking))


def read_features(
    extractor: FeatureExtractor, images: pd.DataFrame, root: StoragePath, machines: Machines
) -> np.ndarray:
    """Return a row for each image."""
    store_features(extractor, images, root, machines)
    return extractor.load(images, root, machines.worker_here()).numpy()


def inspect_pile(samples: pd.DataFrame, cache: StoragePath) -> pd.DataFrame:
    """Give each of a pile's samples its whole path as `image`, and its `digest` or its `problem`."""
    names = sample_names(samples["url"], samples["box"])
    with progress_bar("Checking images") as progress:
        found = inspect_samples(ANYWHERE, names, [cache / "digests-of-piles.parquet"], progress)
    return pd.DataFrame(found, samples.index, columns=["digest", "problem"]).assign(image=names)


def score_from_store(model: ModelFeatures, samples: pd.DataFrame, machines: Machines) -> Iterator[ScoredFile]:
    """Score a pile's samples in order, by way of the feature store."""
    images = inspect_pile(samples, model.extractor.cache)
    readable = images[images["problem"] == ""]
    store_features(model.extractor, readable, ANYWHERE, machines)
    rows = model.extractor.stream(readable, ANYWHERE, machines.worker_here())
    for digest, problem in zip(images["digest"], images["problem"], strict=True):
        yield (
            ScoredFile(problem=problem) if problem else ScoredFile(model.scores(next(rows)[None])[0], digest)
        )
