"""Successive halving: candidates pause at rungs, and only the best go on. Their results alone decide which."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from search_spaces.config.training import Training

FIRST_RUNG = 0.08  # of a trial's expected length
# A trial that stops early is expected to run for this many times its patience.
PATIENCES = 3
# Of n candidates, this many times √n pass the first rung, and half as many each later one.
SURVIVORS = 2.5
# A first rung that lies beyond this share of the epochs leaves less to change, so proportionally fewer pass it.
LATE_RUNG = 0.16
FEWEST_SURVIVORS = 2


class Rung(NamedTuple):
    """After this `epoch`, this many go on."""

    epoch: int
    survivors: int


class Curve(NamedTuple):
    """A candidate's selection score at each epoch, with minus its validation loss for ties."""

    scores: Sequence[tuple[float, float]]
    has_ended: bool = False


class Standing(NamedTuple):
    """The `epoch` that a candidate is to run to now, if not to its end, and whether it will go no further."""

    epoch: int | None
    is_pruned: bool = False


def first_rung(training: Training, updates_per_epoch: int) -> int:
    """Give the earliest epoch by which to judge. A warm-up, one epoch or a few updates say too little."""
    length = training.all_epochs
    if training.patience:
        length = min(length, PATIENCES * training.patience)
    warmup = training.warmup_epochs if training.warmup != "none" else 0
    return max(
        2, warmup + 1, round(FIRST_RUNG * length), math.ceil(training.min_updates / 4 / updates_per_epoch)
    )


def rungs_of(candidates: int, first: int, all_epochs: int) -> list[Rung]:
    """Double the epochs and halve the survivors. A rung that would prune nothing is left out."""
    rungs = []
    epoch, share = first, SURVIVORS * math.sqrt(candidates) * min(1, LATE_RUNG * all_epochs / first)
    while epoch < all_epochs and candidates > FEWEST_SURVIVORS:
        if (survivors := max(FEWEST_SURVIVORS, int(share))) < candidates:
            rungs.append(Rung(epoch, survivors))
            candidates = survivors
        epoch, share = 2 * epoch, share / 2
    return rungs


def standings(curves: Sequence[Curve | None], rungs: Sequence[Rung], is_whole: bool = True) -> list[Standing]:
    """Decide each rung that all its candidates have reached. One that ties with the last survivor goes on too.

    A candidate that has failed has no curve. Until the field `is_whole`, more candidates are to come.
    """
    found = [Standing(None)] * len(curves)
    alive = {number: curve for number, curve in enumerate(curves) if curve is not None}
    for epoch, survivors in rungs:
        if not is_whole or any(len(curve.scores) < epoch and not curve.has_ended for curve in alive.values()):
            return [Standing(epoch) if number in alive else each for number, each in enumerate(found)]
        best = {
            number: max(curve.scores[:epoch], default=(-math.inf, 0.0)) for number, curve in alive.items()
        }
        bar = min(sorted(best.values(), reverse=True)[:survivors], default=(0.0, 0.0))
        for number in [number for number in alive if best[number] < bar]:
            found[number] = Standing(epoch, is_pruned=True)
            del alive[number]
    return found
