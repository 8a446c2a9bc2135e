"""Fitting the thresholds of triage, on images that the scoring model did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr

from storage.runtime import REVIEW, UNKNOWN_SHARE, Calibration, HigherRank, Thresholds

# Many images of other classes score just above the unknown ones, and with a high probability. So these get a look too.
UNFAMILIAR_SHARE = 0.1
CANDIDATE_COVERAGE = 0.9
# Classes of like size share a threshold until together they have this many predictions.
PREDICTIONS_PER_THRESHOLD = 200
# Whatever room the promise leaves, a prediction that is more likely wrong than right is not accepted.
LEAST_ACCEPTED = 0.5
# A class leaves a shared threshold if chance would make it do so badly less often than this.
TOO_UNLIKELY = 0.05

Basis = Literal["own", "shared", "none"]


class Promise(NamedTuple):
    """The least precision of accepted predictions, and the most escapes averaged over classes. Both are shares."""

    precision: float
    escape: float

    def tightened(self, factor: float) -> "Promise":
        """Allow only this share of the mistakes."""
        return Promise(1 - factor * (1 - self.precision), factor * self.escape)


class FittedThresholds(NamedTuple):
    """Thresholds, and for each class whose predictions its `accept_from` rests on."""

    thresholds: Thresholds
    bases: list[Basis]

    def accepting_nothing(self) -> "FittedThresholds":
        classes = len(self.bases)
        return FittedThresholds(replace(self.thresholds, accept_from=(None,) * classes), ["none"] * classes)


@dataclass(frozen=True, kw_only=True)
class ThresholdFitter:
    """What stays the same for one model, whichever of its held-out images set the thresholds."""

    calibration: Calibration
    ranks: Sequence[HigherRank]
    train_counts: np.ndarray
    is_measured: np.ndarray

    def fit(self, evidence: pd.DataFrame, aim: Promise) -> FittedThresholds:
        """Choose every threshold from one table of evidence."""
        known = evidence[~evidence["is_stand_in"]]
        weights = known["weight"].to_numpy()
        largest_scores = known["largest_score"].to_numpy()
        review_below = _low_quantile(largest_scores, weights, UNFAMILIAR_SHARE)
        rule = _PrecisionRule(aim.precision, usual_weight(weights))
        can_be_accepted = (evidence["largest_score"] >= review_below) & self.is_measured[
            evidence["predicted"]
        ]
        accept_from, bases = self._accept_from(evidence[can_be_accepted], rule)
        is_sure = can_be_accepted & (evidence["probability"] >= accept_from[evidence["predicted"]])
        even_from = _even_from(evidence, is_sure.to_numpy(), aim)
        thresholds = Thresholds(
            precision=100 * aim.precision,
            calibration=self.calibration,
            accept_from=tuple(None if np.isnan(value) else float(value) for value in accept_from),
            even_from=even_from or 0.0,
            unknown_below=_low_quantile(largest_scores, weights, UNKNOWN_SHARE),
            review_below=review_below,
            candidates_from=max(
                0.0, _low_quantile(known["own_lift"].to_numpy(), weights, 1 - CANDIDATE_COVERAGE)
            ),
        )
        fitted = FittedThresholds(thresholds, bases)
        return fitted.accepting_nothing() if even_from is None else fitted

    def with_ranks(self, thresholds: Thresholds, evidence: pd.DataFrame, precision: float) -> Thresholds:
        """Add, from the lowest rank up, the probability from which an image to review gets a sure name there."""
        known = evidence[~evidence["is_stand_in"]]
        rule = _PrecisionRule(precision, usual_weight(known["weight"].to_numpy()))
        unsure = known[decisions_on(known, thresholds) == REVIEW]
        ranks = []
        for rank in self.ranks:
            probability = unsure[f"{rank.name} probability"]
            columns = (probability, unsure[f"{rank.name} correct"], unsure["weight"])
            sure_from = rule.lowest_threshold(*(column.to_numpy() for column in columns))
            ranks.append(replace(rank, sure_from=sure_from))
            unsure = unsure if sure_from is None else unsure[probability < sure_from]
        return replace(thresholds, ranks=tuple(ranks))

    def _accept_from(self, evidence: pd.DataFrame, rule: "_PrecisionRule") -> tuple[np.ndarray, list[Basis]]:
        classes = len(self.train_counts)
        names = ("predicted", "probability", "correct", "weight", "is_stand_in")
        predicted, probability, correct, weight, is_stand_in = (evidence[name].to_numpy() for name in names)

        def threshold_of(rows: np.ndarray) -> float | None:
            return rule.lowest_threshold(probability[rows], correct[rows], weight[rows])

        accept_from = np.full(classes, np.nan)
        is_shared = np.zeros(classes, bool)
        predictions = np.bincount(predicted[~is_stand_in], minlength=classes)
        for band in _bands_of_like_classes(predictions, self.train_counts):
            accept_from[band] = threshold_of(np.isin(predicted, band))
            is_shared[band] = len(band) > 1
        is_accepted = (probability >= accept_from[predicted]) & ~is_stand_in
        accepted = np.bincount(predicted[is_accepted], minlength=classes)
        hits = np.bincount(predicted[is_accepted & correct], minlength=classes)
        does_clearly_worse = (hits < accepted - 1) & (bdtr(hits, accepted, rule.precision) < TOO_UNLIKELY)
        for index in np.flatnonzero(is_shared & does_clearly_worse):
            accept_from[index] = threshold_of(predicted == index)
            is_shared[index] = False
        accept_from[~self.is_measured] = np.nan
        return accept_from, np.select([np.isnan(accept_from), is_shared], ["none", "shared"], "own").tolist()


def usual_weight(weights: np.ndarray) -> float:
    """Return the weight of an image that is drawn by weight."""
    return float(weights @ weights / weights.sum())


def decisions_on(evidence: pd.DataFrame, thresholds: Thresholds) -> np.ndarray:
    """Decide for each row of evidence."""
    names = ("predicted", "probability", "even_probability", "largest_score")
    return thresholds.decide(*(evidence[name].to_numpy() for name in names))


def _low_quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """Find the highest value that a new image falls below at most this often, or else the lowest of all."""
    order = np.argsort(values, kind="stable")
    up_to_each = np.cumsum(weights[order]) / (weights.sum() + weights.mean())
    return float(values[order][max(0, int(np.searchsorted(up_to_each, share, side="right")) - 1)])


class _PrecisionRule(NamedTuple):
    """Predictions must reach `precision` even with one more mistake, of the `usual_weight`, than they show."""

    precision: float
    usual_weight: float
    most_mistakes: float = np.inf

    def lowest_threshold(
        self, probability: np.ndarray, correct: np.ndarray, weight: np.ndarray, least: float = LEAST_ACCEPTED
    ) -> float | None:
        order = np.argsort(-probability, kind="stable")
        probabilities = probability[order]
        hits = np.cumsum((weight * correct)[order])
        total = np.cumsum(weight[order]) + self.usual_weight
        is_precise = (hits >= self.precision * total - 1e-12) & (total - hits <= self.most_mistakes + 1e-12)
        ends_a_tie = np.diff(probabilities, append=-1) < 0
        passing = probabilities[is_precise & ends_a_tie & (probabilities >= least)]
        return float(passing[-1]) if len(passing) else None


def _even_from(evidence: pd.DataFrame, is_sure: np.ndarray, aim: Promise) -> float | None:
    """Keep the promise where all classes are equally common too, so that a rare one cannot hide among a common one."""
    weights = evidence["even_weight"].to_numpy()
    rule = _PrecisionRule(aim.precision, usual_weight(weights), most_mistakes=aim.escape * weights.sum())
    sure = evidence[is_sure]
    return rule.lowest_threshold(
        sure["even_probability"].to_numpy(), sure["correct"].to_numpy(), weights[is_sure], least=0
    )


def _bands_of_like_classes(predictions: np.ndarray, train_counts: np.ndarray) -> list[np.ndarray]:
    """A class with enough predictions stands alone. The others go together by size, and equal sizes stay together."""
    has_enough = predictions >= PREDICTIONS_PER_THRESHOLD
    sizes, size_of_class = np.unique(train_counts, return_inverse=True)
    predictions_by_size = np.bincount(size_of_class, predictions * ~has_enough)
    band_of_size = np.zeros(len(sizes), int)
    band = in_band = 0
    left = predictions_by_size.sum()
    for index, count in enumerate(predictions_by_size):
        if in_band >= PREDICTIONS_PER_THRESHOLD and left >= PREDICTIONS_PER_THRESHOLD:
            band += 1
            in_band = 0
        band_of_size[index] = band
        in_band += count
        left -= count
    shared = [
        np.flatnonzero(~has_enough & (band_of_size[size_of_class] == number)) for number in range(band + 1)
    ]
    return [*np.flatnonzero(has_enough)[:, None], *shared]
