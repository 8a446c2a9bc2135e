"""The training input pipeline: from a `BatchOrder` to augmented images."""

import math
import mmap
import os
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from search_spaces.trials import TrialSpec
from storage.cache.images import CachedImages, Resized
from storage.machine import memory_limit, usable_cores
from storage.runtime import decode
from trainables.data.augment import build_policy, random_crop, random_jitter
from trainables.data.order import BatchOrder
from trainables.worker import Worker

# Of the memory that goes with a worker's cores
SHARE_OF_MEMORY = 0.15


# Making a smaller image is mostly Python's work, and threads would only queue for its lock.
SMALLEST_SIZE_FOR_THREADS = 96
PREFETCH_FACTOR = 2


def room_for_images(worker: Worker) -> int:
    """Give the bytes that one worker may fill with decoded images."""
    if not hasattr(os, "sysconf"):
        return 0
    memory = min(memory_limit(), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return int(SHARE_OF_MEMORY * memory * min(1, worker.threads / usable_cores()))


def _slot_bytes(form: Resized) -> int:
    """Leave room for a photograph of 16:9. The part of a slot that is never written takes no memory."""
    return 3 * form.side**2 * 16 // 9


def images_that_stay_decoded(form: Resized, room: int) -> int:
    """Count the images that there is room for."""
    return room // _slot_bytes(form)


class DecodedImages:
    """The first images each have a slot in memory that forked loaders share, and fill it when they are first read."""

    def __init__(self, images: CachedImages, room: int) -> None:
        assert isinstance(images.form, Resized)
        self._images = images
        self._slot_bytes = _slot_bytes(images.form)
        slots = min(len(images), images_that_stay_decoded(images.form, room))
        self._pixels = shared_bytes(slots * self._slot_bytes).reshape(slots, self._slot_bytes)
        self._sizes = shared_bytes(8 * slots).view(np.int32).reshape(slots, 2)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Image.Image:
        has_slot = position < len(self._sizes)
        width, height = self._sizes[position].tolist() if has_slot else (0, 0)
        if width and height:
            return Image.fromarray(self._pixels[position, : height * width * 3].reshape(height, width, 3))
        image = decode(self._images[position])
        length = image.width * image.height * 3
        if has_slot and length <= self._slot_bytes:
            self._pixels[position, :length] = np.asarray(image).ravel()
            # This comes last, since it tells other processes that the slot is filled.
            self._sizes[position] = image.size
        return image


def shared_bytes(size: int) -> np.ndarray:
    """Allocate memory that forked processes share. It does not count against /dev/shm."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8) if size else np.zeros(0, np.uint8)


class MicroBatch(NamedTuple):
    """The images of one forward pass, with the colour jitter that the device will apply to each."""

    pixels: Tensor
    jitter: Tensor
    targets: Tensor
    order: BatchOrder


class MicroBatchDataset:
    """Makes the micro-batch that an order asks for."""

    def __init__(
        self, spec: TrialSpec, images: DecodedImages, targets: np.ndarray, most_views: int = 1
    ) -> None:
        self.spec = spec
        self.most_views = most_views
        self.images = images
        self.targets = targets
        policy = spec.training.augment.policy
        self._policy = None if policy == "none" else build_policy(policy)

    def make(self, order: BatchOrder, map_images: Callable[..., Iterator[tuple[float, float]]]) -> MicroBatch:
        """Make a micro-batch, with `map` or a thread pool's `map` to go through its images."""
        size = self.spec.model.image_size
        augment = self.spec.training.augment
        rows = order.loaded_rows
        pixels = np.empty((len(rows), size, size, 3), np.uint8)
        # Seeded by the position in the epoch, so that neither workers nor threads change the result.
        views = ["", *(f" view {view}" for view in range(1, order.views))]
        positions = [f"{order.start + index}{view}" for view in views for index in range(len(order.rows))]
        positions += [f"{position} partner" for position in positions if order.partners]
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
    return _make_in_processes(dataset, orders, worker)


class _SharedSlots(Dataset[Any]):
    """Loader processes leave their pixels in a ring of slots, in memory that they share by forking.

    A DataLoader would send each tensor through /dev/shm and a socket under TMPDIR. Where the one is too small or the
    other too long, it drops the batch in a background thread, and training waits for ever.
    """

    def __init__(self, dataset: MicroBatchDataset, slots: int) -> None:
        self._dataset = dataset
        training, size = dataset.spec.training, dataset.spec.model.image_size
        # A micro-batch may take a last image more, and each image a partner. Unwritten pages take no memory.
        shape = (
            slots,
            2 * dataset.most_views * ((training.piece_size or training.batch_size) + 1),
            size,
            size,
            3,
        )
        self.pixels = shared_bytes(math.prod(shape)).reshape(shape)

    def __getitem__(self, request: tuple[int, BatchOrder]) -> tuple[int, np.ndarray, np.ndarray, BatchOrder]:
        number, order = request
        slot = number % len(self.pixels)
        pixels, jitter, targets, _ = self._dataset.make(order, map)
        self.pixels[slot, : len(pixels)] = pixels.numpy()
        return slot, jitter.numpy(), targets.numpy(), order


def _make_in_processes(
    dataset: MicroBatchDataset, orders: Iterable[BatchOrder], worker: Worker
) -> Iterator[MicroBatch]:
    # One slot more than the requests that are out at once, for the micro-batch that is being copied.
    slots = _SharedSlots(dataset, PREFETCH_FACTOR * worker.loader_processes + 1)
    loader = DataLoader(
        slots,
        batch_size=None,
        sampler=enumerate(orders),
        collate_fn=tuple,
        num_workers=worker.loader_processes,
        prefetch_factor=PREFETCH_FACTOR,
        generator=torch.Generator(),  # or starting it would draw from the global one
        multiprocessing_context="fork",
    )
    pins = worker.device.type == "cuda" and torch.accelerator.is_available()
    for slot, jitter, targets, order in loader:
        tensors = map(torch.from_numpy, (slots.pixels[slot, : len(targets)], jitter, targets))
        pixels, jitter, targets = (tensor.pin_memory() if pins else tensor.clone() for tensor in tensors)
        yield MicroBatch(pixels, jitter, targets, order)


def _make_on_threads(
    dataset: MicroBatchDataset, orders: Iterable[BatchOrder], threads: int
) -> Iterator[MicroBatch]:
    """Make each micro-batch with all the cores that training has, which would otherwise wait for one."""
    with ThreadPoolExecutor(threads) as pool:
        for order in orders:
            yield dataset.make(order, pool.map if threads > 1 else map)
