"""Fitting the thresholds of triage, on images that the scoring model did not train on.

Predictions are ranked in a way that does not depend on the promise, and accepted from the top. So a stricter promise
never accepts more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from storage.runtime import ACCEPT, REVIEW, UNKNOWN_SHARE, Calibration, HigherRank, Thresholds

# Images of other classes often have a high probability, but a low score. Low scores go to review until only the first
# share of those would pass, unless that costs more than the second share of the known images.
UNSEEN_PASSING = 0.05
MOST_UNFAMILIAR = 0.2
# A low score lies at least this many logits below the median. Two folds' models differ by less, even on like images.
LEAST_SCORE_GAP = 0.2
CANDIDATE_COVERAGE = 0.9
# Whatever room the promise leaves, a prediction that is more likely wrong than right is not accepted.
LEAST_ACCEPTED = 0.5
# The first mistake of a class may be a wrong label, and counts for at most this share of all images.
LARGEST_WEIGHT = 0.01

Basis = Literal["own", "shared", "none"]


class Promise(NamedTuple):
    """The least precision of accepted predictions, and the most escapes averaged over classes. Both are shares."""

    precision: float
    escape: float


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
    is_measured: np.ndarray

    def fit_and_judge(self, evidence: pd.DataFrame, promise: Promise) -> tuple[FittedThresholds, np.ndarray]:
        """Fit to all the evidence. Also say of each row whether the other folds' thresholds accept it."""
        is_accepted = np.zeros(len(evidence), bool)
        for fold in evidence["fold"].unique():
            is_judged = (evidence["fold"] == fold).to_numpy()
            if not is_judged.all():
                thresholds = self.fit(evidence[~is_judged], promise).thresholds
                is_accepted[is_judged] = decisions_on(evidence[is_judged], thresholds) == ACCEPT
        fitted = self.fit(evidence, promise)
        if is_accepted.any() and any(fitted.thresholds.accept_from):
            return fitted, is_accepted
        return fitted.accepting_nothing(), np.zeros_like(is_accepted)

    def fit(self, evidence: pd.DataFrame, promise: Promise) -> FittedThresholds:
        """Choose every threshold from one table of evidence, which has each row's `fold` too."""
        known = evidence[~evidence["is_stand_in"]]
        weights = known["weight"].to_numpy()
        largest = known["largest_score"].to_numpy()
        unknown_below, most = (
            min(_low_quantile(largest, weights, share), float(np.median(largest)) - LEAST_SCORE_GAP)
            for share in (UNKNOWN_SHARE, MOST_UNFAMILIAR)
        )
        unseen = _low_quantile(
            known["rival_score"].to_numpy(), known["even_weight"].to_numpy(), 1 - UNSEEN_PASSING
        )
        review_below = float(np.clip(unseen, unknown_below, most))
        may_pass = (evidence["largest_score"] >= review_below) & self.is_measured[evidence["predicted"]]
        least = _lowest_threshold(
            evidence,
            np.where(may_pass, self._confidence(evidence), 0),
            evidence["correct"].to_numpy(),
            promise,
        )
        reliability = self._reliability(evidence)
        accept_from = (least or np.inf) / reliability
        is_withdrawn = ~self.is_measured | (accept_from > 1)
        thresholds = Thresholds(
            precision=100 * promise.precision,
            calibration=self.calibration,
            accept_from=tuple(
                None if is_out else float(value)
                for is_out, value in zip(is_withdrawn, accept_from, strict=True)
            ),
            even_from=least or 0.0,
            unknown_below=unknown_below,
            review_below=review_below,
            candidates_from=max(
                0.0, _low_quantile(known["own_lift"].to_numpy(), weights, 1 - CANDIDATE_COVERAGE)
            ),
        )
        return FittedThresholds(
            thresholds, np.select([is_withdrawn, reliability < 1], ["none", "own"], "shared").tolist()
        )

    def _reliability(self, evidence: pd.DataFrame) -> np.ndarray:
        """Give each class 1, less the share of its predictions that are wrong beyond their probabilities and chance."""
        likely = evidence[(evidence["probability"] >= LEAST_ACCEPTED) & ~evidence["is_stand_in"]]
        weights = likely["weight"].to_numpy() / usual_weight(evidence["weight"].to_numpy())
        predictions, made, allowed = (
            np.bincount(likely["predicted"], weights * counted, len(self.is_measured))
            for counted in (1, ~likely["correct"], 1 - likely["probability"])
        )
        excess = (made - allowed - 2 * np.sqrt(allowed + 1)).clip(min=0)
        return 1 - excess / (predictions + 1)

    def _confidence(self, evidence: pd.DataFrame) -> np.ndarray:
        """Give the highest threshold that accepts each row. Its class's reliability comes from the other folds."""
        confidence = evidence["probability"].to_numpy().copy()
        for fold in evidence["fold"].unique():
            is_own = (evidence["fold"] == fold).to_numpy()
            if not is_own.all():
                confidence[is_own] *= self._reliability(evidence[~is_own])[evidence["predicted"][is_own]]
        return np.minimum(confidence, evidence["even_probability"].to_numpy())

    def with_ranks(self, thresholds: Thresholds, evidence: pd.DataFrame, precision: float) -> Thresholds:
        """Add, from the lowest rank up, the probability from which an image to review gets a sure name there."""
        known = evidence[~evidence["is_stand_in"]]
        is_unsure = decisions_on(known, thresholds) == REVIEW
        ranks = []
        for rank in self.ranks:
            probability = known[f"{rank.name} probability"].to_numpy() * is_unsure
            correct = known[f"{rank.name} correct"].to_numpy()
            sure_from = _lowest_threshold(known, probability, correct, Promise(precision, 1.0))
            ranks.append(replace(rank, sure_from=sure_from))
            is_unsure &= probability < (sure_from or np.inf)
        return replace(thresholds, ranks=tuple(ranks))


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


def _lowest_threshold(
    evidence: pd.DataFrame, confidence: np.ndarray, correct: np.ndarray, promise: Promise
) -> float | None:
    """Find the lowest confidence that keeps the promise, at the collection's frequencies and at equal ones."""
    order = np.argsort(-confidence, kind="stable")[: (confidence >= LEAST_ACCEPTED).sum()]
    ranked = evidence.iloc[order]
    is_wrong = ~correct[order]
    is_first_mistake = is_wrong & (pd.Series(is_wrong).groupby(ranked["target"].to_numpy()).cumsum() == 1)
    passes = np.diff(confidence[order], append=-1) < 0
    for name in ("weight", "even_weight"):
        shares = evidence[name].to_numpy() / evidence[name].sum()
        largest = max(LARGEST_WEIGHT, 1 / len(shares))
        weights = np.where(is_first_mistake, shares[order].clip(max=largest), shares[order])
        # One more mistake than was seen, so that a handful of right answers proves nothing
        pseudo_count = min(usual_weight(shares), largest)
        mistakes, total = (np.cumsum(weights * rows) + pseudo_count for rows in (is_wrong, True))
        passes &= mistakes <= (1 - promise.precision) * total + 1e-12
    passes &= mistakes <= promise.escape
    return float(confidence[order][passes][-1]) if passes.any() else None
