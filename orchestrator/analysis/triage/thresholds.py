"""Fitting the thresholds of triage, on images that the scoring model did not train on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr

from trainables.inference.triage import MOST_CANDIDATES, REVIEW, Calibration, HigherRank, Thresholds

UNKNOWN_SHARE = 0.05
# Many images of other classes score just above the unknown ones, and with a high probability. So these get a look too.
UNFAMILIAR_SHARE = 0.1
CANDIDATE_COVERAGE = 0.9
# Classes of like size share a threshold until together they have this many predictions.
PREDICTIONS_PER_THRESHOLD = 200
# Whatever room the promise leaves, a prediction that is more likely wrong than right is not accepted.
LEAST_ACCEPTED = 0.5
# A class leaves a shared threshold if chance would make it do so badly less often than this.
TOO_UNLIKELY = 0.05
SCORES_PER_BLOCK = 1 << 22

Basis = Literal["own", "shared", "none"]


def weigh_to_frequencies(targets: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Weigh images so that classes are as frequent as in the collection."""
    return frequencies[targets] / np.bincount(targets)[targets]


def gather_evidence(
    scores: np.ndarray, targets: np.ndarray, calibration: Calibration, ranks: Sequence[HigherRank]
) -> pd.DataFrame:
    """Reduce each image's scores to the few numbers that thresholds go by."""
    rows_per_block = max(1, SCORES_PER_BLOCK // scores.shape[1])
    blocks = [slice(start, start + rows_per_block) for start in range(0, len(scores), rows_per_block)]
    evidence = pd.concat([_evidence(scores[block], targets[block], calibration, ranks) for block in blocks])
    return evidence.reset_index(drop=True).assign(
        weight=weigh_to_frequencies(targets, np.array(calibration.frequencies))
    )


def _evidence(
    scores: np.ndarray, targets: np.ndarray, calibration: Calibration, ranks: Sequence[HigherRank]
) -> pd.DataFrame:
    rows = np.arange(len(scores))
    predicted = scores.argmax(axis=1)
    probabilities = calibration.probabilities(scores)
    lifts = probabilities / np.array(calibration.frequencies)
    most = min(MOST_CANDIDATES, lifts.shape[1])
    largest_lifts = -np.partition(-lifts, most - 1, axis=1)[:, :most]
    own_lift = lifts[rows, targets]
    columns = {
        "target": targets,
        "predicted": predicted,
        "correct": predicted == targets,
        "probability": probabilities[rows, predicted],
        "largest_score": scores.max(axis=1),
        # A class that no list would be long enough for is never a candidate.
        "own_lift": np.where(own_lift >= largest_lifts.min(axis=1), own_lift, -1),
        "largest_lifts": list(largest_lifts),
    }
    for rank in ranks:
        taxa, columns[f"{rank.name} probability"] = rank.likeliest(probabilities)
        columns[f"{rank.name} correct"] = taxa == np.array(rank.taxa)[targets]
    return pd.DataFrame(columns)


class FittedThresholds(NamedTuple):
    """Thresholds, and for each class whose predictions its `accept_from` rests on."""

    thresholds: Thresholds
    bases: list[Basis]


def fit_thresholds(
    evidence: pd.DataFrame,
    calibration: Calibration,
    ranks: Sequence[HigherRank],
    train_counts: np.ndarray,
    precision: float,
) -> FittedThresholds:
    """Choose every threshold from one table of evidence. `precision` is in percent."""
    weights = evidence["weight"].to_numpy()
    usual_weight = float(weights @ weights / weights.sum())
    unknown_below = _low_quantile(evidence["largest_score"].to_numpy(), weights, UNKNOWN_SHARE)
    review_below = _low_quantile(evidence["largest_score"].to_numpy(), weights, UNFAMILIAR_SHARE)
    familiar = evidence[evidence["largest_score"] >= review_below]
    rule = _PrecisionRule(precision / 100, usual_weight)
    accept_from, bases = _accept_from(familiar, train_counts, rule)
    thresholds = Thresholds(
        precision=precision,
        calibration=calibration,
        accept_from=tuple(accept_from),
        unknown_below=unknown_below,
        review_below=review_below,
        candidates_from=max(
            0.0, _low_quantile(evidence["own_lift"].to_numpy(), weights, 1 - CANDIDATE_COVERAGE)
        ),
    )
    unsure = evidence[decisions_on(evidence, thresholds) == REVIEW]
    fitted_ranks = []
    for rank in ranks:
        probability = unsure[f"{rank.name} probability"]
        sure_from = rule.lowest_threshold(probability, unsure[f"{rank.name} correct"], unsure["weight"])
        fitted_ranks.append(replace(rank, sure_from=sure_from))
        unsure = unsure if sure_from is None else unsure[probability < sure_from]
    return FittedThresholds(replace(thresholds, ranks=tuple(fitted_ranks)), bases)


def decisions_on(evidence: pd.DataFrame, thresholds: Thresholds) -> np.ndarray:
    """Decide for each row of evidence."""
    return thresholds.decide(
        *(evidence[name].to_numpy() for name in ("predicted", "probability", "largest_score"))
    )


def _low_quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """Find the highest value that a new image falls below at most this often, or else the lowest of all."""
    order = np.argsort(values, kind="stable")
    up_to_each = np.cumsum(weights[order]) / (weights.sum() + weights.mean())
    return float(values[order][max(0, int(np.searchsorted(up_to_each, share, side="right")) - 1)])


class _PrecisionRule(NamedTuple):
    """Predictions must reach `precision` even with one more mistake, of the `usual_weight`, than they show."""

    precision: float
    usual_weight: float

    def lowest_threshold(self, probability: pd.Series, correct: pd.Series, weight: pd.Series) -> float | None:
        order = np.argsort(-probability.to_numpy(), kind="stable")
        probabilities = probability.to_numpy()[order]
        weights = weight.to_numpy()[order]
        hits = np.cumsum(weights * correct.to_numpy()[order])
        is_precise = hits >= self.precision * (np.cumsum(weights) + self.usual_weight) - 1e-12
        ends_a_tie = np.diff(probabilities, append=-1) < 0
        passing = probabilities[is_precise & ends_a_tie & (probabilities >= LEAST_ACCEPTED)]
        return float(passing[-1]) if len(passing) else None

    def threshold_of(self, evidence: pd.DataFrame) -> float | None:
        return self.lowest_threshold(evidence["probability"], evidence["correct"], evidence["weight"])


def _accept_from(
    evidence: pd.DataFrame, train_counts: np.ndarray, rule: _PrecisionRule
) -> tuple[list[float | None], list[Basis]]:
    classes = len(train_counts)
    predicted = evidence["predicted"].to_numpy()
    accept_from = np.full(classes, np.nan)
    is_shared = np.zeros(classes, bool)
    for band in _bands_of_like_classes(np.bincount(predicted, minlength=classes), train_counts):
        accept_from[band] = rule.threshold_of(evidence[np.isin(predicted, band)])
        is_shared[band] = len(band) > 1
    is_accepted = evidence["probability"].to_numpy() >= accept_from[predicted]
    accepted = np.bincount(predicted[is_accepted], minlength=classes)
    hits = np.bincount(predicted[is_accepted & evidence["correct"].to_numpy()], minlength=classes)
    does_clearly_worse = (hits < accepted - 1) & (bdtr(hits, accepted, rule.precision) < TOO_UNLIKELY)
    for index in np.flatnonzero(is_shared & does_clearly_worse):
        accept_from[index] = rule.threshold_of(evidence[predicted == index])
        is_shared[index] = False
    bases: list[Basis] = np.select([np.isnan(accept_from), is_shared], ["none", "shared"], "own").tolist()
    return [None if np.isnan(value) else float(value) for value in accept_from], bases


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
