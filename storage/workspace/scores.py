"""Scores of images by classes, which need not all be in memory or on disk at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

SCORES_PER_BLOCK = 1 << 22
# Fewer scores than this are always kept as they are, and a calibration needs no more.
MANY_SCORES = 1 << 24
FEWEST_SAMPLED_ROWS = 1000
Rows = slice | np.ndarray


class LazyScores(ABC):
    """Like a matrix, but it computes only the rows that are asked for."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, rows: Rows) -> np.ndarray: ...

    def __len__(self) -> int:
        return self.shape[0]


Scores = np.ndarray | LazyScores


@dataclass(frozen=True, eq=False)
class FactoredScores(LazyScores):
    """A linear classifier's scores, as what enters it and its weights. Those grow with images plus classes."""

    inputs: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.inputs), len(self.bias)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        scores = self.inputs[rows] @ self.weight.T
        scores += self.bias
        return scores


def is_worth_factoring(images: int, classes: int, width: int) -> bool:
    """Say whether there are many scores, and their factors take less room."""
    return images * classes > max(MANY_SCORES, (images + classes) * width)


def with_offsets(scores: Scores, offsets: np.ndarray) -> Scores:
    """Add a number to each class's scores."""
    if isinstance(scores, FactoredScores):
        return replace(scores, bias=scores.bias + offsets)
    return scores[:] + offsets


def some_rows(scores: Scores, rows: np.ndarray) -> Scores:
    """Keep some images' scores."""
    return replace(scores, inputs=scores.inputs[rows]) if isinstance(scores, FactoredScores) else scores[rows]


def blocks_of_rows(scores: Scores) -> Iterator[slice]:
    """Cut the rows into runs that each fit in memory easily. There is at least one."""
    step = max(1, SCORES_PER_BLOCK // scores.shape[1])
    return (slice(start, start + step) for start in range(0, max(1, len(scores)), step))


def reduce_rows(scores: Scores, reduce: Callable[[np.ndarray, slice], np.ndarray]) -> np.ndarray:
    """Make one value of each row. `reduce` is given a block of scores, and which rows those are."""
    return np.concatenate([reduce(scores[rows], rows) for rows in blocks_of_rows(scores)])


def sample_of_rows(scores: Scores, most_scores: int = MANY_SCORES) -> np.ndarray:
    """Choose all the rows, or a random sample of them if they have more scores than this."""
    size = max(FEWEST_SAMPLED_ROWS, most_scores // scores.shape[1])
    return np.sort(np.random.default_rng(0).permutation(len(scores))[:size])


def as_arrays(parts: Mapping[str, Scores]) -> dict[str, np.ndarray]:
    """Name the arrays of `scores.safetensors`."""
    arrays: dict[str, np.ndarray] = {}
    for part, scores in parts.items():
        if isinstance(scores, FactoredScores):
            arrays |= {f"{part}.{name}": array for name, array in vars(scores).items()}
        else:
            arrays[part] = scores[:]
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Scores]:
    """Undo `as_arrays`."""
    parts: dict[str, Scores] = {name: array for name, array in arrays.items() if "." not in name}
    for part in {name.partition(".")[0] for name in arrays} - set(parts):
        parts[part] = FactoredScores(*(arrays[f"{part}.{name}"] for name in ("inputs", "weight", "bias")))
    return parts
