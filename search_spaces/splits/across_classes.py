"""`split.scope: collection`: each group keeps to one side for all classes, as camera sites need."""

import heapq
import random
from functools import reduce
from typing import NamedTuple

import numpy as np

from search_spaces.config.study import Split
from search_spaces.splits.parts import TEST, TRAIN, VAL
from search_spaces.splits.photographer_rule import most_held_out_groups

MOST_EXCHANGES = 20_000


def hold_out_across_classes(
    groups: np.ndarray,
    labels: np.ndarray,
    tie_breaks: np.ndarray,
    images_wanted: dict[int, int],
    split: Split,
) -> np.ndarray:
    """Give each group one side, filling the held-out parts of as many classes as it can."""
    images_wanted = {part: count for part, count in images_wanted.items() if count}
    most_held_out = int(most_held_out_groups(len(tie_breaks), split.max_share))
    assignment = _Assignment(groups, labels, images_wanted, most_held_out)
    _fill_greedily(assignment, tie_breaks)
    _add_smallest_groups(assignment, tie_breaks)
    _try_exchanges(assignment, random.Random(split.seed))
    return assignment.sides


class _Quality(NamedTuple):
    """How good an assignment is. Earlier fields matter more."""

    parts_with_images: int
    classes_that_train: int
    classes_filled: int
    total_share_filled: float
    wanted_groups_held_out: float
    training_images: int


class _Assignment:
    """The groups' sides, and the images of each class that each side then has."""

    def __init__(
        self, groups: np.ndarray, labels: np.ndarray, images_wanted: dict[int, int], most_held_out: int
    ) -> None:
        self.images_wanted = images_wanted
        self.most_held_out = most_held_out
        # As within a class, a part wants as many groups as images, or its share of those that may be held out.
        all_wanted = sum(images_wanted.values())
        self.groups_wanted = {
            part: min(count, most_held_out * count / all_wanted) for part, count in images_wanted.items()
        }

        classes = int(labels.max()) + 1
        pairs, pair_sizes = np.unique(groups * classes + labels, return_counts=True)
        group_starts = np.flatnonzero(np.diff(pairs // classes)) + 1
        # For each group: the classes that it has, and its images of each.
        self.classes_of = np.split(pairs % classes, group_starts)
        self.sizes_of = np.split(pair_sizes, group_starts)

        self.sides = np.full(len(self.classes_of), TRAIN, dtype=np.int8)
        self.groups_on = {TRAIN: len(self.sides), VAL: 0, TEST: 0}
        self.images_on = np.zeros((3, classes), dtype=np.int32)
        self.images_on[TRAIN] = np.bincount(labels)

    @property
    def held_out(self) -> int:
        return self.groups_on[VAL] + self.groups_on[TEST]

    def is_last_to_train(self, group: int) -> bool:
        """Say whether a group has all the training images of some class."""
        return bool((self.images_on[TRAIN, self.classes_of[group]] == self.sizes_of[group]).any())

    def move(self, group: int, side: int) -> None:
        old_side = int(self.sides[group])
        if side == old_side:
            return
        self.images_on[old_side][self.classes_of[group]] -= self.sizes_of[group]
        self.images_on[side][self.classes_of[group]] += self.sizes_of[group]
        self.groups_on[old_side] -= 1
        self.groups_on[side] += 1
        self.sides[group] = side

    def gain(self, group: int, part: int) -> float:
        """Measure how much of the classes' remaining need a training group would meet in this part."""
        if self.sides[group] != TRAIN or self.is_last_to_train(group):
            return 0.0
        wanted = self.images_wanted[part]
        still_needed = np.maximum(wanted - self.images_on[part, self.classes_of[group]], 0)
        return float(np.minimum(still_needed, self.sizes_of[group]).sum() / wanted)

    def quality(self) -> _Quality:
        filled = {part: np.minimum(self.images_on[part], count) for part, count in self.images_wanted.items()}
        shares = [int(filled[part].sum(dtype=np.int32)) / count for part, count in self.images_wanted.items()]
        groups = sum(min(self.groups_on[part], wanted) for part, wanted in self.groups_wanted.items())
        return _Quality(
            parts_with_images=sum(share > 0 for share in shares),
            classes_that_train=int(np.count_nonzero(self.images_on[TRAIN])),
            classes_filled=int(
                np.count_nonzero(reduce(np.add, filled.values()) == sum(self.images_wanted.values()))
            ),
            total_share_filled=round(sum(shares), 9),
            wanted_groups_held_out=groups,
            training_images=int(self.images_on[TRAIN].sum(dtype=np.int32)),
        )


def _fill_greedily(assignment: _Assignment, tie_breaks: np.ndarray) -> None:
    """Hold out the group that meets the most need, again and again."""
    # Gains only fall, so an old one is an upper bound, and is computed again only when it reaches the top.
    heap = [
        (-assignment.gain(group, part), int(assignment.sizes_of[group].sum()), int(tie_break), group, part)
        for group, tie_break in enumerate(tie_breaks)
        for part in assignment.images_wanted
    ]
    heapq.heapify(heap)
    while heap and assignment.held_out < assignment.most_held_out:
        negative_old_gain, size, tie_break, group, part = heapq.heappop(heap)
        gain = assignment.gain(group, part)
        if gain == 0:
            continue
        if gain == -negative_old_gain:
            assignment.move(group, part)
        else:
            heapq.heappush(heap, (-gain, size, tie_break, group, part))


def _add_smallest_groups(assignment: _Assignment, tie_breaks: np.ndarray) -> None:
    """Hold out more groups: one large site can fill the counts, but says nothing of how sites differ."""
    group_sizes = [sizes.sum() for sizes in assignment.sizes_of]
    for group in np.lexsort((tie_breaks, group_sizes)):
        part = min(
            assignment.groups_wanted,
            key=lambda part: assignment.groups_on[part] / assignment.images_wanted[part],
        )
        has_enough = assignment.groups_on[part] >= assignment.groups_wanted[part]
        if has_enough or assignment.held_out >= assignment.most_held_out:
            break
        if assignment.sides[group] == TRAIN and not assignment.is_last_to_train(group):
            assignment.move(group, part)


def _try_exchanges(assignment: _Assignment, rng: random.Random) -> None:
    """Try new sides for two groups at a time, and keep what is no worse."""

    def random_below(limit: int) -> int:
        # Of Python's generators, only `random()` is promised to stay the same from version to version.
        return int(rng.random() * limit)

    best = assignment.quality()
    sides = [TRAIN, *assignment.images_wanted]
    groups = len(assignment.sides)
    for _ in range(min(MOST_EXCHANGES, 20 * groups**2)):
        pair = [random_below(groups), random_below(groups)]
        old_sides = {group: int(assignment.sides[group]) for group in pair}
        new_sides = {group: sides[random_below(len(sides))] for group in old_sides}
        more_held_out = list(old_sides.values()).count(TRAIN) - list(new_sides.values()).count(TRAIN)
        if new_sides == old_sides or assignment.held_out + more_held_out > assignment.most_held_out:
            continue
        for group, side in new_sides.items():
            assignment.move(group, side)
        if (quality := assignment.quality()) >= best:
            best = quality
        else:
            for group, side in old_sides.items():
                assignment.move(group, side)
