"""Streaming image files through a finished model, for `evaluate` and `predict`."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from storage.cache.images import Cropped
from storage.collection.samples import read_sample
from storage.fs.paths import REMOTE_THREADS, StorageError, StoragePath
from storage.images import UnusableImage
from trainables.backbones.backbone import LoadedModel
from trainables.backbones.classifier import move_to
from trainables.data.augment import ColourTransform
from trainables.data.crops import SCORING_BATCH, load_in_batches
from trainables.precision import infer
from trainables.worker import Worker


@dataclass(frozen=True)
class ScoredFile:
    """A file's scores and digest, or the `problem` that makes it unusable."""

    scores: np.ndarray | None = None
    digest: str = ""
    problem: str = ""


class _LoadedFile(NamedTuple):
    pixels: np.ndarray | None
    digest: str = ""
    problem: str = ""


def _load(file: StoragePath, form: Cropped) -> _LoadedFile:
    try:
        data, found_digest = read_sample(file)
        return _LoadedFile(form.pixels(data), digest=found_digest)
    except FileNotFoundError:
        return _LoadedFile(None, problem="missing")
    except (UnusableImage, StorageError) as problem:
        return _LoadedFile(None, problem=str(problem))


def score_files(model: LoadedModel, files: Iterable[StoragePath], worker: Worker) -> Iterator[ScoredFile]:
    """Score files in order. Memory holds two batches."""
    remaining = iter(files)
    first = list(itertools.islice(remaining, 1))
    threads = worker.threads if all(file.local for file in first) else max(worker.threads, REMOTE_THREADS)
    device = worker.device
    network = move_to(model.network, device).eval()
    normalise = ColourTransform(model.backbone.mean, model.backbone.std).to(device)
    # On a CPU, a model gives the very probabilities that it gives in its own library.
    dtype = worker.mixed_dtype(network) if device.type == "cuda" else None
    load = partial(_load, form=Cropped.of(model.backbone))
    all_files = itertools.chain(first, remaining)
    for batch in load_in_batches(load, all_files, SCORING_BATCH[device.type], threads):
        usable = [loaded.pixels for loaded in batch if loaded.pixels is not None]
        scores: deque[np.ndarray] = deque()
        if usable:
            pixels = torch.from_numpy(np.stack(usable)).to(device)
            scores.extend(infer(network, normalise(pixels), dtype).cpu().numpy())
        for loaded in batch:
            if loaded.pixels is None:
                yield ScoredFile(problem=loaded.problem)
            else:
                yield ScoredFile(scores.popleft(), loaded.digest)
