"""The one global order of an epoch, and its batches. The hardware decides only who computes each part.

A batch is cut into micro-batches of `training.piece_size` images, whose gradients add up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from search_spaces.config.training import Training
from trainables.recipes.recipe import Recipe


class Draw(NamedTuple):
    """An epoch's images. If the recipe asks for them, each has a partner that is loaded with it."""

    epoch: int
    rows: np.ndarray
    partners: np.ndarray
    views: int = 1


def draw_epoch(recipe: Recipe, targets: np.ndarray, seed: int, epoch: int) -> Draw:
    """Ask the recipe for an epoch's images."""
    generator = recipe.generator(seed, epoch)

    def ask(hook: str) -> np.ndarray:
        rows = np.array(
            torch.as_tensor(
                getattr(recipe.giver_of(hook), hook)(torch.tensor(targets), epoch, generator)
            ).tolist()
        )
        if rows.ndim != 1 or rows.dtype.kind != "i" or rows.min() < 0 or rows.max() >= len(targets):
            raise ValueError(
                f"{hook} must give a list of rows, which are whole numbers from 0 to {len(targets) - 1}"
            )
        return rows

    rows = ask("sample")
    return Draw(
        epoch,
        rows,
        np.resize(ask("partners"), len(rows)) if recipe.giver_of("partners") else rows[:0],
        recipe.views,
    )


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
    partners: list[int]
    share_of_batch: float  # 0 for a filler, which only keeps an idle worker in step with the others
    is_first: bool  # of its batch, over all workers
    is_last: bool  # of its batch, on this worker
    views: int = 1

    @property
    def loaded_rows(self) -> list[int]:
        """The row of each crop: all images' first view, then their second, and then the same for the partners."""
        return self.rows * self.views + self.partners * self.views


def worker_orders(
    draw: Draw, training: Training, rank: int = 0, world_size: int = 1, first_batch: int = 0
) -> Iterator[BatchOrder]:
    """Give each batch's micro-batches to the workers in turn, and yield this worker's."""
    batches = epoch_batches(len(draw.rows), training.batch_size, training.piece_size or training.batch_size)
    for batch in batches[first_batch:]:
        batch_images = sum(len(positions) for positions in batch)
        own = batch[rank::world_size]
        for positions in own or [range(2)]:
            yield BatchOrder(
                epoch=draw.epoch,
                start=positions.start,
                rows=draw.rows[positions.start : positions.stop].tolist(),
                partners=draw.partners[positions.start : positions.stop].tolist(),
                share_of_batch=len(positions) / batch_images if own else 0.0,
                is_first=positions is batch[0],
                is_last=not own or positions is own[-1],
                views=draw.views,
            )
