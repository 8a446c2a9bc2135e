"""The evaluation input pipeline: centre crops, in batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from storage.cache.images import CachedImages, reading_threads
from trainables.worker import Worker

SCORING_BATCH = {"cpu": 32, "cuda": 128}

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def load_in_batches(
    load: Callable[[Item], Loaded], items: Iterable[Item], batch_size: int, threads: int
) -> Iterator[list[Loaded]]:
    """Yield batches of loaded items, loading each batch while the caller works on the one before."""
    remaining = iter(items)
    with ThreadPoolExecutor(threads) as pool:

        def start_next_batch() -> Iterator[Loaded]:
            return pool.map(load, list(itertools.islice(remaining, batch_size)))

        loading = start_next_batch()
        while batch := list(loading):
            loading = start_next_batch()
            yield batch


def load_crops(crops: CachedImages, rows: np.ndarray, size: int, worker: Worker) -> Iterator[Tensor]:
    """Yield some of a list's evaluation crops, as batches of bytes on the worker's device."""
    if not len(rows):
        return
    threads = reading_threads(crops.root, crops.original(rows[0]).image, worker.threads)
    for blobs in load_in_batches(crops.__getitem__, rows, SCORING_BATCH[worker.device.type], threads):
        pixels = np.frombuffer(bytearray().join(blobs), np.uint8).reshape(-1, size, size, 3)
        yield torch.from_numpy(pixels).to(worker.device)
