"""Judging thresholds on images that did not set them, and raising them until the promise holds there."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis.triage.thresholds import (
    FittedThresholds,
    Promise,
    ThresholdFitter,
    decisions_on,
    usual_weight,
)
from storage.runtime import ACCEPT

# The shares of the promised mistakes that thresholds aim at, one after another.
TIGHTENINGS = (1, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1)


class ValidatedThresholds(NamedTuple):
    """Thresholds from all the evidence. `is_accepted` is what the other folds' thresholds said of each row."""

    fitted: FittedThresholds
    is_accepted: np.ndarray


def prove_thresholds(
    fitter: ThresholdFitter, evidence: pd.DataFrame, folds: np.ndarray, promise: Promise
) -> ValidatedThresholds:
    """Return the lowest thresholds that keep the promise across the folds, or else ones that accept nothing."""
    for factor in TIGHTENINGS:
        aim = promise.tightened(factor)
        fitted = fitter.fit(evidence, aim)
        is_accepted = _accepted_across_folds(fitter, evidence, folds, aim)
        if not (is_accepted.any() and ACCEPT in decisions_on(evidence, fitted.thresholds)):
            break
        if keeps(promise, evidence, is_accepted):
            return ValidatedThresholds(fitted, is_accepted)
    return ValidatedThresholds(fitted.accepting_nothing(), np.zeros(len(evidence), bool))


def _accepted_across_folds(
    fitter: ThresholdFitter, evidence: pd.DataFrame, folds: np.ndarray, aim: Promise
) -> np.ndarray:
    is_accepted = np.zeros(len(evidence), bool)
    for fold in np.unique(folds):
        is_judged = folds == fold
        if not is_judged.all():
            thresholds = fitter.fit(evidence[~is_judged], aim).thresholds
            is_accepted[is_judged] = decisions_on(evidence[is_judged], thresholds) == ACCEPT
    return is_accepted


def keeps(promise: Promise, evidence: pd.DataFrame, is_accepted: np.ndarray) -> bool:
    """Say whether accepted rows are precise enough, at both sets of frequencies, and let few enough escape."""
    is_right = is_accepted & evidence["correct"].to_numpy()
    for weights in (evidence["weight"].to_numpy(), evidence["even_weight"].to_numpy()):
        # A pseudo-count of half a mistake, so that a handful of right answers proves nothing.
        if weights @ is_right < promise.precision * (weights @ is_accepted + usual_weight(weights) / 2):
            return False
    return escapes(evidence, is_accepted) <= promise.escape


def escapes(evidence: pd.DataFrame, is_accepted: np.ndarray) -> float:
    """Return the share of a class's images that are accepted under a wrong name, averaged over the classes."""
    return float(np.average(is_accepted & ~evidence["correct"].to_numpy(), weights=evidence["even_weight"]))
