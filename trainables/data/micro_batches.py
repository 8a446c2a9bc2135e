"""The training input pipeline: from a `BatchOrder` to augmented images."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from search_spaces.trials import TrialSpec
from trainables.data.augment import build_policy, random_crop, random_jitter
from trainables.data.decoded import DecodedImages
from trainables.data.order import BatchOrder
from trainables.worker import Worker

# Making a smaller image is mostly Python's work, and threads would only queue for its lock.
SMALLEST_SIZE_FOR_THREADS = 96


class MicroBatch(NamedTuple):
    """The images of one forward pass, with the colour jitter that the device will apply to each."""

    pixels: Tensor
    jitter: Tensor
    targets: Tensor
    order: BatchOrder


class MicroBatchDataset(Dataset[MicroBatch]):
    """Makes the micro-batch that an order asks for."""

    def __init__(self, spec: TrialSpec, images: DecodedImages, targets: np.ndarray) -> None:
        self.spec = spec
        self.images = images
        self.targets = targets
        policy = spec.training.augment.policy
        self._policy = None if policy == "none" else build_policy(policy)

    def __getitem__(self, order: BatchOrder) -> MicroBatch:
        return self.make(order, map)

    def make(self, order: BatchOrder, map_images: Callable[..., Iterator[tuple[float, float]]]) -> MicroBatch:
        """Make a micro-batch, with `map` or a thread pool's `map` to go through its images."""
        size = self.spec.model.image_size
        augment = self.spec.training.augment
        rows = order.rows + order.partners
        pixels = np.empty((len(rows), size, size, 3), np.uint8)
        # Seeded by the position in the epoch, so that neither workers nor threads change the result.
        positions = [f"{order.start + index}" for index in range(len(order.rows))]
        positions += [f"{position} partner" for position in positions[: len(order.partners)]]
        rngs = [random.Random(f"{self.spec.seed} {order.epoch} {position}") for position in positions]

        def augment_image(index: int) -> tuple[float, float]:
            pixels[index] = np.asarray(random_crop(self.images[rows[index]], size, augment, rngs[index]))
            return random_jitter(augment, rngs[index])

        jitter = torch.tensor(list(map_images(augment_image, range(len(pixels)))))
        if self._policy:
            with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
                for crop, rng in zip(pixels, rngs, strict=True):
                    torch.default_generator.manual_seed(rng.getrandbits(32))
                    crop[:] = np.asarray(self._policy(Image.fromarray(crop)))
        return MicroBatch(torch.from_numpy(pixels), jitter, torch.tensor(self.targets[rows]), order)


def load_micro_batches(
    dataset: MicroBatchDataset, orders: Iterable[BatchOrder], worker: Worker
) -> Iterator[MicroBatch]:
    """Yield micro-batches in order. Beside a GPU, other processes make them ahead, across the ends of epochs."""
    if not worker.loader_processes:
        is_small = dataset.spec.model.image_size < SMALLEST_SIZE_FOR_THREADS
        return _make_on_threads(dataset, orders, 1 if is_small else worker.threads)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=orders,
        collate_fn=_unchanged,  # type: ignore[arg-type]
        num_workers=worker.loader_processes,
        pin_memory=worker.device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one
        multiprocessing_context="fork" if hasattr(os, "fork") else None,
    )
    return iter(loader)


def _make_on_threads(
    dataset: MicroBatchDataset, orders: Iterable[BatchOrder], threads: int
) -> Iterator[MicroBatch]:
    """Make each micro-batch with all the cores that training has, which would otherwise wait for one."""
    with ThreadPoolExecutor(threads) as pool:
        for order in orders:
            yield dataset.make(order, pool.map if threads > 1 else map)


def _unchanged(micro_batch: MicroBatch) -> MicroBatch:
    return micro_batch
