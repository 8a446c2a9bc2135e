"""The one global order of an epoch, and its batches and pieces. No hardware enters into it."""

import numpy as np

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
    classes = rng.choice(len(counts), size=len(targets), p=class_frequencies(counts, sampling))
    starts = np.cumsum(counts) - counts
    return np.argsort(targets, kind="stable")[starts[classes] + rng.integers(counts[classes])]


def cut(positions: range, size: int) -> list[range]:
    """Cut into runs of `size`. A remainder of one joins the run before it: batch norm needs two images."""
    starts = list(positions[::size])
    if len(starts) > 1 and positions.stop - starts[-1] == 1:
        starts.pop()
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], positions.stop], strict=True)]


def batches(images: int, batch_size: int, piece_size: int) -> list[list[range]]:
    """List an epoch's batches, each as the positions of its pieces."""
    return [cut(batch, piece_size) for batch in cut(range(images), batch_size)]
