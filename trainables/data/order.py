"""The one global order of an epoch, and its batches. The hardware decides only who computes each part.

A batch is cut into micro-batches of `training.piece_size` images, whose gradients add up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from search_spaces.trials import TrialSpec

# A class is drawn in proportion to its number of images, raised to this power.
SAMPLING_POWER = {"natural": 1.0, "sqrt": 0.5, "uniform": 0.0}


def class_frequencies(counts: np.ndarray, sampling: str) -> np.ndarray:
    """Return π: how often training sees each class."""
    weights = counts.astype(np.float64) ** SAMPLING_POWER[sampling]
    return weights / weights.sum()


def epoch_order(targets: np.ndarray, sampling: str, seed: int, epoch: int) -> np.ndarray:
    """Return an epoch's images: one shuffle, or as many draws of a class and then of an image."""
    rng = np.random.default_rng([seed, epoch])
    if sampling == "natural":
        return rng.permutation(len(targets))
    counts = np.bincount(targets)
    drawn_classes = rng.choice(len(counts), size=len(targets), p=class_frequencies(counts, sampling))
    drawn_within_class = rng.integers(counts[drawn_classes])
    images_by_class = np.argsort(targets, kind="stable")
    class_starts = np.cumsum(counts) - counts
    return images_by_class[class_starts[drawn_classes] + drawn_within_class]


def cut_into_runs(positions: range, size: int) -> list[range]:
    """Cut into runs of `size`. A remainder of one joins the run before it: batch norm needs two images."""
    starts = list(positions[::size])
    if len(starts) > 1 and positions.stop - starts[-1] == 1:
        starts.pop()
    stops = [*starts[1:], positions.stop]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]


def epoch_batches(images: int, batch_size: int, piece_size: int) -> list[list[range]]:
    """List an epoch's batches, each as the positions of its micro-batches."""
    return [cut_into_runs(batch, piece_size) for batch in cut_into_runs(range(images), batch_size)]


class BatchOrder(NamedTuple):
    """A request for one micro-batch: its images, and where they stand in the epoch and the batch."""

    epoch: int
    start: int
    rows: list[int]
    share_of_batch: float  # 0 for a filler, which only keeps an idle worker in step with the others
    is_first: bool  # of its batch, over all workers
    is_last: bool  # of its batch, on this worker


def worker_orders(
    spec: TrialSpec, targets: np.ndarray, epoch: int, rank: int, world_size: int
) -> Iterator[BatchOrder]:
    """Give each batch's micro-batches to the workers in turn, and yield this worker's."""
    training = spec.training
    rows = epoch_order(targets, training.sampling, spec.seed, epoch)
    for batch in epoch_batches(len(rows), training.batch_size, training.piece_size or training.batch_size):
        batch_images = sum(len(positions) for positions in batch)
        own = batch[rank::world_size]
        for positions in own:
            yield BatchOrder(
                epoch=epoch,
                start=positions.start,
                rows=rows[positions.start : positions.stop].tolist(),
                share_of_batch=len(positions) / batch_images,
                is_first=positions is batch[0],
                is_last=positions is own[-1],
            )
        if not own:
            yield BatchOrder(
                epoch, start=0, rows=rows[:2].tolist(), share_of_batch=0.0, is_first=False, is_last=True
            )
