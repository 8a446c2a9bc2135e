"""Held-out scores, reduced to the few numbers that thresholds go by."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from orchestrator.analysis.results.trial_results import NEVER_PREDICTED
from storage.workspace.scores import Scores, blocks_of_rows
from trainables.inference.triage import MOST_CANDIDATES, Calibration, HigherRank


def weigh_to_frequencies(targets: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Weigh images so that classes are as frequent as in the collection."""
    return frequencies[targets] / np.bincount(targets)[targets]


def gather_evidence(
    scores: Scores, targets: np.ndarray, calibration: Calibration, ranks: Sequence[HigherRank]
) -> pd.DataFrame:
    """Make a row for each `image`. Under `weight` classes are as in the collection, and under `even_weight` equal.

    A class without held-out images will still turn up, and may be taken for another. So each image also stands in for
    one of those: it is scored again without its own class, as a model would see a class that it does not recognise.
    """
    frequencies = np.array(calibration.frequencies)
    even = np.full(len(frequencies), 1 / len(frequencies))
    evidence = _in_blocks(scores, targets, calibration, ranks, is_stand_in=False).assign(
        weight=weigh_to_frequencies(targets, frequencies), even_weight=weigh_to_frequencies(targets, even)
    )
    is_unmeasured = np.bincount(targets, minlength=len(frequencies)) == 0
    if not is_unmeasured.any():
        return evidence
    shares = evidence["even_weight"] / evidence["even_weight"].sum()
    stand_ins = _in_blocks(scores, targets, calibration, ranks, is_stand_in=True).assign(
        weight=shares * frequencies[is_unmeasured].sum(), even_weight=shares * is_unmeasured.mean()
    )
    return pd.concat([evidence, stand_ins], ignore_index=True)


def _in_blocks(
    scores: Scores,
    targets: np.ndarray,
    calibration: Calibration,
    ranks: Sequence[HigherRank],
    is_stand_in: bool,
) -> pd.DataFrame:
    tables = []
    for rows in blocks_of_rows(scores):
        block = scores[rows].copy()
        own = targets[rows]
        if is_stand_in:
            block[np.arange(len(own)), own] = 2 * NEVER_PREDICTED
        tables.append(_evidence(block, own, calibration, ranks))
    return pd.concat(tables, ignore_index=True).assign(image=np.arange(len(scores)), is_stand_in=is_stand_in)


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
        "even_probability": lifts[rows, predicted] / lifts.sum(axis=1),
        "largest_score": scores.max(axis=1),
        # A class that no list would be long enough for is never a candidate.
        "own_lift": np.where(own_lift >= largest_lifts.min(axis=1), own_lift, -1),
        "largest_lifts": list(largest_lifts),
    }
    for rank in ranks:
        taxa, columns[f"{rank.name} probability"] = rank.likeliest(probabilities)
        columns[f"{rank.name} correct"] = taxa == np.array(rank.taxa)[targets]
    return pd.DataFrame(columns)
