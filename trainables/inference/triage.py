"""From a model's scores to what to do with each image: accept it, review it, or take it for an unknown class.

An exported model carries a copy of this file, so it imports nothing of Longtail's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TRIAGE_FILE = "triage.json"
ACCEPT = "accept"
REVIEW = "review"
UNKNOWN = "unknown"
MOST_CANDIDATES = 20
CANDIDATE_SEPARATOR = "; "
# This share of the collection's own images is called unknown. A pile with three times as many is unlike it.
UNKNOWN_SHARE = 0.05
UNUSUAL_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A class's probability is in proportion to frequency × exp(scale × score + offset)."""

    scale: float
    offsets: tuple[float, ...]  # these undo the model's lean toward the classes that it trained on most
    frequencies: tuple[float, ...]  # the collection's own

    def probabilities(self, scores: np.ndarray, frequencies: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            log_frequencies = np.log(self.frequencies if frequencies is None else frequencies)
        logits = self.scale * scores.astype(float) + np.add(self.offsets, log_frequencies)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def lifts(self, scores: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """Say how many times likelier each image makes each class than it is to begin with (Ding et al. 2025)."""
        frequencies = np.array(self.frequencies)
        return np.where(is_allowed, self.probabilities(scores, frequencies * is_allowed) / frequencies, -1)


@dataclass(frozen=True, kw_only=True)
class HigherRank:
    """A rank such as genus: each class's name there, if it has one, and the probability from which a name is sure."""

    name: str
    taxa: tuple[str, ...]
    sure_from: float | None = None

    def likeliest(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's likeliest taxon, and its probability."""
        names, taxon_of_class = np.unique(self.taxa, return_inverse=True)
        sums = np.array([np.bincount(taxon_of_class, row) for row in probabilities]).reshape(-1, len(names))
        sums[:, names == ""] = 0
        return names[sums.argmax(axis=1)], sums.max(axis=1)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """`triage.json`. `precision` is what accepted predictions are to reach, in percent."""

    precision: float
    calibration: Calibration
    accept_from: tuple[float | None, ...]  # for each class, a probability; None accepts nothing
    unknown_below: float  # a largest raw score
    review_below: float  # a somewhat higher one, under which nothing is accepted
    candidates_from: float  # a lift
    even_from: float = 0.0  # the least probability to accept, if all classes were equally common
    ranks: tuple[HigherRank, ...] = ()  # from the lowest up

    def decide(
        self,
        predicted: np.ndarray,
        probability: np.ndarray,
        even_probability: np.ndarray,
        largest_score: np.ndarray,
    ) -> np.ndarray:
        accept_from = np.array([np.inf if value is None else value for value in self.accept_from])
        is_sure = (probability >= accept_from[predicted]) & (largest_score >= self.review_below)
        is_sure &= even_probability >= self.even_from
        decisions = np.where(is_sure, ACCEPT, REVIEW)
        return np.where(largest_score < self.unknown_below, UNKNOWN, decisions)


def is_unusual(unknown: int, images: int) -> bool:
    """Say whether a pile has so many unknown images that the promise has no ground. Chance must not explain them."""
    beyond_chance = UNKNOWN_SHARE * images + 4 * (UNKNOWN_SHARE * images) ** 0.5 + 1
    return bool(unknown > max(UNUSUAL_SHARE * images, beyond_chance))


class Triaged(NamedTuple):
    """One image. `order` and `candidates` are class numbers, the likeliest first."""

    order: np.ndarray
    probabilities: np.ndarray
    decision: str
    candidates: np.ndarray
    rank: str
    taxon: str


class Triage:
    """Applies thresholds where classes are as frequent as in the collection, or as `frequencies` says.

    The predicted class is the model's own choice among those that are `allowed`, so that a rare class is not passed
    over for being rare. Its probabilities are the model's own too. Only given `frequencies` change both.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        frequencies: Sequence[float] | None = None,
        allowed: Sequence[bool] | None = None,
    ) -> None:
        self.thresholds = thresholds
        self.has_own_frequencies = frequencies is not None
        self.frequencies = np.array(
            thresholds.calibration.frequencies if frequencies is None else frequencies, float
        )
        if allowed is not None:
            self.frequencies *= np.array(allowed)
        if not self.frequencies.any():
            raise ValueError("None of the model's classes is left to predict.")

    def apply(self, scores: np.ndarray) -> list[Triaged]:
        """Take a row of scores for each image."""
        thresholds = self.thresholds
        is_allowed = self.frequencies > 0
        probabilities = thresholds.calibration.probabilities(scores, self.frequencies)
        allowed_scores = np.where(is_allowed, scores, -np.inf)
        merit = np.where(is_allowed, probabilities, -1) if self.has_own_frequencies else allowed_scores
        orders = np.argsort(-merit, axis=1, kind="stable")[:, : is_allowed.sum()]
        predicted = orders[:, 0]
        rows = np.arange(len(scores))
        lifts = thresholds.calibration.lifts(scores, is_allowed)
        even_probability = lifts[rows, predicted] / (lifts * is_allowed).sum(axis=1)
        largest_scores = allowed_scores.max(axis=1)
        decisions = thresholds.decide(
            predicted, probabilities[rows, predicted], even_probability, largest_scores
        )
        odds = np.exp(allowed_scores.astype(float) - largest_scores[:, None])
        shown = probabilities if self.has_own_frequencies else odds / odds.sum(axis=1, keepdims=True)
        taxa = self._lowest_sure_taxa(probabilities, decisions)
        return [
            Triaged(orders[row], shown[row], str(decisions[row]), self._candidates(lifts[row]), *taxa[row])
            for row in range(len(scores))
        ]

    def _candidates(self, lifts: np.ndarray) -> np.ndarray:
        likeliest = np.argsort(-lifts, kind="stable")[:MOST_CANDIDATES]
        return likeliest[lifts[likeliest] >= self.thresholds.candidates_from]

    def _lowest_sure_taxa(self, probabilities: np.ndarray, decisions: np.ndarray) -> list[tuple[str, str]]:
        found = [("", "")] * len(decisions)
        for rank in reversed(self.thresholds.ranks):
            if rank.sure_from is not None:
                taxa, probability = rank.likeliest(probabilities)
                for row in np.flatnonzero((decisions == REVIEW) & (probability >= rank.sure_from)):
                    found[row] = (rank.name, str(taxa[row]))
        return found
