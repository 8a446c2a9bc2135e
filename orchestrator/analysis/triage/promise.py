"""Whether a model's triage keeps its promise on new labelled images."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from orchestrator.analysis.statistics.intervals import HeldOutGroups
from orchestrator.analysis.triage.evidence import weigh_to_frequencies
from storage.runtime import ACCEPT, REVIEW, UNKNOWN, Thresholds, is_unusual

NOT_A_CLASS = -1


@dataclass(frozen=True, kw_only=True)
class Decided:
    """What triage made of some images. All is in percent, and None where it does not apply."""

    accepted: float
    review: float
    unknown: float
    precision: float | None
    precision_low: float | None
    precision_high: float | None
    candidates_hold_truth: float


@dataclass(frozen=True, kw_only=True)
class PromiseCheck:
    """`overall` has every image, and decides the `verdict`. The next two have only those of the model's classes.

    If the images are `held_back`, as unusual ones are, none is accepted. The figures say what would have been.
    """

    promised: float
    images: int
    verdict: Literal["kept", "not shown to be broken", "broken"] | None
    held_back: bool
    overall: Decided | None
    weighted: Decided | None
    as_given: Decided | None
    # Images of classes that the model does not have, and the percentages of them that were accepted or called unknown
    other_images: int
    others_accepted: float | None
    others_unknown: float | None


def check_promise(images: pd.DataFrame, thresholds: Thresholds) -> PromiseCheck:
    """Take a table of `image`, `group`, `target`, `rank` (0 for a hit), `decision` and `is_candidate`."""
    others = images["decision"][images["target"] == NOT_A_CLASS]
    known = images[images["target"] != NOT_A_CLASS].reset_index(drop=True)
    weighted = as_given = None
    if len(known):
        frequencies = np.array(thresholds.calibration.frequencies)
        weighted = _count(known, weigh_to_frequencies(known["target"].to_numpy(), frequencies))
        as_given = _count(known, np.ones(len(known)))
    overall = _count(images.reset_index(drop=True), np.ones(len(images))) if len(images) else None
    return PromiseCheck(
        promised=thresholds.precision,
        images=len(known),
        verdict=_verdict(overall, thresholds.precision),
        held_back=is_unusual(int((images["decision"] == UNKNOWN).sum()), len(images)),
        overall=overall,
        weighted=weighted,
        as_given=as_given,
        other_images=len(others),
        others_accepted=100 * float((others == ACCEPT).mean()) if len(others) else None,
        others_unknown=100 * float((others == UNKNOWN).mean()) if len(others) else None,
    )


def _verdict(
    decided: Decided | None, promised: float
) -> Literal["kept", "not shown to be broken", "broken"] | None:
    if decided is None or decided.precision is None:
        return None
    if decided.precision >= promised:
        return "kept"
    return "broken" if (decided.precision_high or 100) < promised else "not shown to be broken"


def _count(images: pd.DataFrame, weights: np.ndarray) -> Decided:
    def share(is_so: pd.Series) -> float:
        return 100 * float(np.average(is_so, weights=weights))

    accepted_weights = weights * (images["decision"] == ACCEPT).to_numpy()
    precision = None
    low = high = math.nan
    if accepted_weights.any():
        groups = HeldOutGroups(images, np.ones(len(images), bool))
        estimate = groups.accuracy(
            np.arange(len(images)), {0: (images["rank"] == 0).to_numpy()}, accepted_weights
        )
        precision = estimate.value
        low, high = estimate.interval
    return Decided(
        accepted=share(images["decision"] == ACCEPT),
        review=share(images["decision"] == REVIEW),
        unknown=share(images["decision"] == UNKNOWN),
        precision=precision,
        precision_low=None if math.isnan(low) else low,
        precision_high=None if math.isnan(high) else high,
        candidates_hold_truth=share(images["is_candidate"]),
    )
