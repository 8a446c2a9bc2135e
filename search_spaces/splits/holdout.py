"""Which groups are held out, and for which part."""

import heapq
import math
import random

import numpy as np

from search_spaces.config.study import Split

TRAIN, VAL, TEST, UNUSED = range(4)
EXCHANGES = 20_000


def _most_groups(groups: int, max_share: float) -> int:
    return min(groups - 1, math.floor(groups * max_share + 1e-9))


def hold_out_in_class(
    sizes: np.ndarray, ties: np.ndarray, counts: dict[int, int], split: Split
) -> np.ndarray:
    """Give each group of one class its side. `counts` maps each part to the images that it needs."""
    order = np.lexsort((ties, sizes)) if split.holdout == "smallest" else np.argsort(ties)
    held = order[: min(sum(counts.values()), _most_groups(len(sizes), split.max_share))]
    sides = np.full(len(sizes), TRAIN, dtype=np.int8)
    dealt = {part: 0 for part in (TEST, VAL) if counts.get(part)}
    for group in held[np.lexsort((ties[held], -sizes[held]))]:
        part = min(dealt, key=lambda part: dealt[part] / counts[part])
        sides[group] = part
        dealt[part] += 1
    return sides


def hold_out_across_classes(
    groups: np.ndarray, labels: np.ndarray, ties: np.ndarray, counts: dict[int, int], split: Split
) -> np.ndarray:
    """Give each group one side for all classes, filling the counts of as many classes as it can."""
    most = _most_groups(len(ties), split.max_share)
    board = _Board(groups, labels, {part: count for part, count in counts.items() if count}, most)
    _fill_greedily(board, ties, most)
    _add_smallest(board, ties, most)
    _exchange(board, most, random.Random(split.seed))
    return board.sides


class _Board:
    """The groups' sides, and the images of each class that each side then has."""

    def __init__(self, groups: np.ndarray, labels: np.ndarray, counts: dict[int, int], most: int) -> None:
        classes = int(labels.max()) + 1
        pairs, sizes = np.unique(groups * classes + labels, return_counts=True)
        starts = np.flatnonzero(np.diff(pairs // classes)) + 1
        self.classes, self.sizes = np.split(pairs % classes, starts), np.split(sizes, starts)
        self.counts = counts
        self.sides = np.full(len(self.classes), TRAIN, dtype=np.int8)
        self.groups = [len(self.classes), 0, 0]
        # As within a class, a part wants as many groups as images, or its share of those that may be held out.
        self.wanted = {
            part: min(count, most * count / sum(counts.values())) for part, count in counts.items()
        }
        self.images = np.zeros((3, classes), dtype=np.int64)
        self.images[TRAIN] = np.bincount(labels)

    @property
    def held(self) -> int:
        return self.groups[VAL] + self.groups[TEST]

    def is_last(self, group: int) -> bool:
        """Say whether a group has all the training images of some class."""
        return bool((self.images[TRAIN, self.classes[group]] == self.sizes[group]).any())

    def move(self, group: int, side: int) -> None:
        self.images[self.sides[group], self.classes[group]] -= self.sizes[group]
        self.images[side, self.classes[group]] += self.sizes[group]
        self.groups[self.sides[group]] -= 1
        self.groups[side] += 1
        self.sides[group] = side

    def gain(self, group: int, part: int) -> float:
        """How much of the classes' remaining need the group would meet; none if it is a class's last."""
        classes, sizes = self.classes[group], self.sizes[group]
        if self.is_last(group):
            return 0.0
        need = np.maximum(self.counts[part] - self.images[part, classes], 0)
        return float(np.minimum(need, sizes).sum() / self.counts[part])

    def worth(self) -> tuple[float, ...]:
        """Rank arrangements: no empty part; classes that train, are filled, and nearly so; many groups held out."""
        filled = np.array([np.minimum(self.images[part] / count, 1) for part, count in self.counts.items()])
        return (
            filled.any(axis=1).sum(),
            int(np.count_nonzero(self.images[TRAIN])),
            (filled == 1).all(axis=0).sum(),
            round(filled.sum(), 9),
            sum(min(self.groups[part], wanted) for part, wanted in self.wanted.items()),
            self.images[TRAIN].sum(),
        )


def _fill_greedily(board: _Board, ties: np.ndarray, most: int) -> None:
    # Gains only fall, so a stale one is an upper bound and is recomputed when it reaches the top.
    heap = [
        (-board.gain(group, part), int(board.sizes[group].sum()), int(tie), group, part)
        for group, tie in enumerate(ties)
        for part in board.counts
    ]
    heapq.heapify(heap)
    while heap and board.held < most:
        stale, size, tie, group, part = heapq.heappop(heap)
        gain = board.gain(group, part) if board.sides[group] == TRAIN else 0
        if gain and gain == -stale:
            board.move(group, part)
        elif gain:
            heapq.heappush(heap, (-gain, size, tie, group, part))


def _add_smallest(board: _Board, ties: np.ndarray, most: int) -> None:
    """One large site can fill the counts, but says nothing of how sites differ."""
    for group in np.lexsort((ties, [sizes.sum() for sizes in board.sizes])):
        part = min(board.wanted, key=lambda part: board.groups[part] / board.counts[part])
        if board.held >= most or board.groups[part] >= board.wanted[part]:
            break
        if board.sides[group] == TRAIN and not board.is_last(group):
            board.move(group, part)


def _exchange(board: _Board, most: int, rng: random.Random) -> None:
    """Try new sides for two groups at a time, and keep what is no worse."""
    best, sides = board.worth(), [TRAIN, *board.counts]
    for _ in range(min(EXCHANGES, 20 * len(board.sides) ** 2)):
        before = {
            group: board.sides[group] for group in (int(rng.random() * len(board.sides)) for _ in range(2))
        }
        for group in before:
            board.move(group, sides[int(rng.random() * len(sides))])
        if board.held <= most and (worth := board.worth()) >= best:
            best = worth
        else:
            for group, side in before.items():
                board.move(group, side)
