"""The built-in ways of drawing an epoch's images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# A class is drawn in proportion to its number of images, raised to this power.
SAMPLING_POWER = {"natural": 1.0, "sqrt": 0.5, "uniform": 0.0}


def class_frequencies(counts: np.ndarray, sampling: str) -> np.ndarray:
    """Return π: how often training sees each class."""
    weights = counts.astype(np.float64) ** SAMPLING_POWER[sampling]
    return weights / weights.sum()


def draw_rows(targets: np.ndarray, sampling: str, rng: np.random.Generator) -> np.ndarray:
    """Return an epoch's images: one shuffle, or as many draws of a class and then of an image."""
    if sampling == "natural":
        return rng.permutation(len(targets))
    counts = np.bincount(targets)
    drawn_classes = rng.choice(len(counts), size=len(targets), p=class_frequencies(counts, sampling))
    drawn_within_class = rng.integers(counts[drawn_classes])
    images_by_class = np.argsort(targets, kind="stable")
    class_starts = np.cumsum(counts) - counts
    return images_by_class[class_starts[drawn_classes] + drawn_within_class]


@dataclass(frozen=True)
class ClassSampling:
    """`training.sampling`. Its order follows from the trial's seed and the epoch alone."""

    sampling: str
    seed: int

    def sample(self, targets: Tensor, epoch: int, generator: torch.Generator) -> np.ndarray:
        return draw_rows(targets.numpy(), self.sampling, np.random.default_rng([self.seed, epoch]))
