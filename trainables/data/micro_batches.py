"""The input pipeline: pieces of augmented images for training, and centre crops for scoring."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from search_spaces.trials import TrialSpec
from storage.cache.images import CachedImages
from storage.images import decode
from trainables.data.augment import random_colour, random_crop
from trainables.data.order import batches, epoch_order
from trainables.worker import Worker

SCORING_BATCH = {"cpu": 32, "cuda": 128}


class BatchOrder(NamedTuple):
    """A request for one piece: its images, and where they stand in the epoch and the batch."""

    epoch: int
    start: int
    rows: list[int]
    share: float  # of its batch's images; 0 for a stand-in that only keeps an idle worker in step
    first: bool  # of its batch, over all workers
    last: bool  # of its batch, on this worker


class MicroBatch(NamedTuple):
    """The images of one forward pass."""

    pixels: torch.Tensor
    colour: torch.Tensor
    targets: torch.Tensor
    order: BatchOrder


def epoch_orders(
    spec: TrialSpec, targets: np.ndarray, epoch: int, rank: int, workers: int
) -> Iterator[BatchOrder]:
    """Deal each batch's pieces to the workers in turn, and yield this one's."""
    training = spec.training
    rows = epoch_order(targets, training.sampling, spec.seed, epoch)
    for pieces in batches(len(rows), training.batch_size, training.piece_size or training.batch_size):
        mine, images = pieces[rank::workers], sum(map(len, pieces))
        for piece in mine:
            chosen = rows[piece.start : piece.stop].tolist()
            yield BatchOrder(
                epoch, piece.start, chosen, len(piece) / images, piece is pieces[0], piece is mine[-1]
            )
        if not mine:
            yield BatchOrder(epoch, 0, rows[:2].tolist(), 0.0, False, True)


class TrainingPieces(Dataset[MicroBatch]):
    """Makes the piece that an `Order` asks for."""

    def __init__(self, spec: TrialSpec, images: CachedImages, targets: np.ndarray) -> None:
        self.spec, self.images, self.targets = spec, images, targets

    def __getitem__(self, order: BatchOrder) -> MicroBatch:
        return self.make(order, map)

    def make(self, order: BatchOrder, each: Callable[..., Iterator[tuple[float, float]]]) -> MicroBatch:
        """Make a piece, with `each` to map over its images."""
        size, augment = self.spec.model.image_size, self.spec.training.augment
        pixels = np.empty((len(order.rows), size, size, 3), np.uint8)

        def fill(place: int) -> tuple[float, float]:
            rng = random.Random(f"{self.spec.seed} {order.epoch} {order.start + place}")
            pixels[place] = np.asarray(
                random_crop(decode(self.images[order.rows[place]]), size, augment, rng)
            )
            return random_colour(augment, rng)

        colour = torch.tensor(list(each(fill, range(len(pixels)))))
        return MicroBatch(torch.from_numpy(pixels), colour, torch.tensor(self.targets[order.rows]), order)


def _on_all_threads(
    pieces: TrainingPieces, orders: Iterable[BatchOrder], threads: int
) -> Iterator[MicroBatch]:
    """Make each piece with all the cores that training has, which would otherwise wait for one."""
    with ThreadPoolExecutor(threads) as pool:
        for order in orders:
            yield pieces.make(order, pool.map if threads > 1 else map)


def _as_it_is(piece: MicroBatch) -> MicroBatch:
    return piece


def load_pieces(pieces: TrainingPieces, orders: Iterable[BatchOrder], worker: Worker) -> Iterator[MicroBatch]:
    """Yield pieces in order. Beside a GPU, other processes make them ahead, across the ends of epochs."""
    if not worker.loaders:
        return _on_all_threads(pieces, orders, worker.threads)
    loader = DataLoader(
        pieces,
        batch_size=None,
        sampler=orders,
        collate_fn=_as_it_is,  # type: ignore[arg-type]
        num_workers=worker.loaders,
        pin_memory=worker.device.type == "cuda",
        multiprocessing_context="fork" if hasattr(os, "fork") else None,
    )
    return iter(loader)


def load_crops(crops: CachedImages, rows: np.ndarray, size: int, worker: Worker) -> Iterator[torch.Tensor]:
    """Yield evaluation crops in batches, reading each while the one before is scored."""
    step = SCORING_BATCH[worker.device.type]

    def read(start: int) -> torch.Tensor:
        data = bytearray().join(crops[row] for row in rows[start : start + step])
        return torch.from_numpy(np.frombuffer(data, np.uint8).reshape(-1, size, size, 3))

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(read, 0)
        for start in range(0, len(rows), step):
            batch, ahead = ahead.result(), pool.submit(read, start + step)
            yield batch
