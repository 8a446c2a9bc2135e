"""The evaluation input pipeline: centre crops, in batches."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from storage.cache.images import CachedImages, Cropped, reading_threads
from storage.collection.samples import read_sample
from storage.fs.paths import StorageError, StoragePath
from storage.progress import heartbeat
from storage.runtime import UnusableImage
from trainables.worker import Worker

SCORING_BATCH = {"cpu": 32, "cuda": 128}


class UncheckedCrops:
    """The crops of files that nothing has opened yet. Reading one notes its digest, or its problem and a blank crop."""

    def __init__(self, root: StoragePath, form: Cropped, images: Sequence[str]) -> None:
        self.root = root
        self.digests = [""] * len(images)
        self.problems = [""] * len(images)
        self._form = form
        self._images = images

    def name(self, position: int) -> str:
        return self._images[position]

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> bytes:
        try:
            data, digest = read_sample(self.root / self._images[position])
            crop = self._form.make(data)
        except (FileNotFoundError, UnusableImage, StorageError) as problem:
            self.problems[position] = "missing" if isinstance(problem, FileNotFoundError) else str(problem)
            return bytes(3 * self._form.size**2)
        self.digests[position] = digest
        return crop


Crops = CachedImages | UncheckedCrops


def load_crops(crops: Crops, rows: np.ndarray, size: int, worker: Worker) -> Iterator[Tensor]:
    """Yield some crops as batches of bytes on the worker's device. Each loads while the one before is worked on."""
    if not len(rows):
        return
    batch_size = SCORING_BATCH[worker.device.type]
    with ThreadPoolExecutor(reading_threads(crops.root, crops.name(rows[0]), worker.threads)) as pool:
        loading = pool.map(crops.__getitem__, rows[:batch_size])
        for end in range(batch_size, len(rows) + batch_size, batch_size):
            heartbeat()
            pixels = np.frombuffer(bytearray().join(loading), np.uint8).reshape(-1, size, size, 3)
            loading = pool.map(crops.__getitem__, rows[end : end + batch_size])
            yield torch.from_numpy(pixels).to(worker.device)
