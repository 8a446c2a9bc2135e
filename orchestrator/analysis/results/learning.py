"""Whether a trial has learnt. This marks a figure, and chooses nothing."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from search_spaces.config.training import Training
from storage.workspace.records import HistoryRow, TrialResult
from trainables.metrics import FAR_BELOW, share_of_way_from_chance

# In standard errors. The best of many epochs is often two above chance by luck alone.
CLEARLY = 3
# A few held-out images can prove nothing, so a model that is this far on from chance needs no proof.
PLAINLY_LEARNT = 0.5
FAR_BELOW_POINTS = 10
# What the last quarter of the epochs must have brought for a trial to be still improving
LOSS_FALL = 0.03
ACCURACY_RISE = 1.0
TRAINING_LOSS_FALL = 0.1


class Problem(Enum):
    """Why a cell's figures need care."""

    DIVERGED = auto()
    DIVERGED_AT_ONCE = auto()
    AT_CHANCE = auto()
    FROZEN_AT_CHANCE = auto()
    BELOW_PROBE = auto()
    STILL_IMPROVING = auto()
    EDITED_CODE = auto()
    SUPERSEDED = auto()


# As in the column `learning`. All other problems are `failed`.
MARKS = {
    Problem.DIVERGED: "diverged",
    Problem.DIVERGED_AT_ONCE: "diverged",
    Problem.STILL_IMPROVING: "unfinished",
    Problem.EDITED_CODE: "other code",
    Problem.SUPERSEDED: "superseded",
}


class Caveat(NamedTuple):
    """A problem, and the epochs, accuracies or files that its explanation names."""

    problem: Problem
    values: tuple[object, ...]

    @property
    def word(self) -> str:
        return MARKS.get(self.problem, "failed")


class HeldOut(NamedTuple):
    """A class-averaged accuracy, and the images of each class that it was measured on."""

    accuracy: float
    counts: np.ndarray


def divergence(result: TrialResult) -> Caveat | None:
    """Mark a trial whose loss was not finite."""
    if result.outcome != "diverged":
        return None
    problem = Problem.DIVERGED if result.has_model else Problem.DIVERGED_AT_ONCE
    return Caveat(problem, (result.epochs, result.best_epoch))


def at_chance(parts: Sequence[HeldOut], classes: int, trains: bool = True) -> Caveat | None:
    """Mark a trial that neither its validation images nor its test images show to be better than guessing."""
    chance = 100 / classes
    for accuracy, counts in parts:
        present = counts[counts > 0]
        standard_error = math.sqrt(chance * (100 - chance) * (1 / present).sum()) / len(present)
        is_clear = accuracy > chance + CLEARLY * standard_error
        if is_clear or share_of_way_from_chance(accuracy, chance) > PLAINLY_LEARNT:
            return None
    return Caveat(Problem.AT_CHANCE if trains else Problem.FROZEN_AT_CHANCE, (chance,)) if parts else None


def below_probe(by_class: np.ndarray, train_counts: np.ndarray, probe: float | None) -> Caveat | None:
    """Mark a trial that is far worse than a classifier on the backbone that it started from.

    One that knows its common classes has learnt, however it neglects the rare ones: that is what a study measures.
    """
    is_measured = ~np.isnan(by_class)
    if probe is None or not is_measured.any():
        return None
    chance = 100 / len(by_class)
    accuracy = by_class[is_measured].mean()
    shares = train_counts[is_measured] / train_counts[is_measured].sum()
    progress = max(
        share_of_way_from_chance(accuracy, chance),
        share_of_way_from_chance(by_class[is_measured] @ shares, 100 * shares.max()),
    )
    if progress >= FAR_BELOW * share_of_way_from_chance(probe, chance) or probe - accuracy < FAR_BELOW_POINTS:
        return None
    return Caveat(Problem.BELOW_PROBE, (probe,))


def has_fixed_schedule(training: Training) -> bool:
    """Say whether the epochs are part of the recipe. Otherwise `max_epochs` is only a limit on the time."""
    schedule = training.schedule
    has_last_step = (
        schedule.kind == "step" and max(schedule.milestones, default=math.inf) < training.max_epochs
    )
    return (
        has_last_step
        or schedule.kind == "cosine"
        or training.select == "last5"
        or bool(training.classifier_stage)
    )


def cut_short(history: Sequence[HistoryRow], training: Training, classes: int) -> Caveat | None:
    """Mark a trial that ran out of epochs while it was still clearly improving."""
    if has_fixed_schedule(training) or len(history) < training.max_epochs:
        return None
    guessing = HistoryRow(
        train_loss=math.log(classes), val_loss=math.log(classes), val_accuracy=100 / classes
    )
    last_quarter = max(1, len(history) // 4)
    before, after = history[:-last_quarter] or [guessing], history[-last_quarter:]

    def falls(name: str, share: float) -> bool:
        earlier, later = (min(getattr(row, name) or 0.0 for row in rows) for rows in (before, after))
        return bool(later < (1 - share) * earlier)

    earlier_best, later_best = (max(row.val_accuracy or 0.0 for row in rows) for rows in (before, after))
    is_improving = falls("val_loss", LOSS_FALL) and later_best > earlier_best + ACCURACY_RISE
    # While rare classes are still never predicted, the loss is above guessing's, and the accuracy stands still.
    is_improving |= falls("val_loss", 0) and all((row.val_loss or 0.0) > math.log(classes) for row in history)
    if history[-1].val_loss is None:
        is_improving = falls("train_loss", TRAINING_LOSS_FALL)
    return Caveat(Problem.STILL_IMPROVING, (training.max_epochs,)) if is_improving else None
