"""Held-out scores, calibrated and reduced to the few numbers that thresholds go by."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp

from orchestrator.analysis.results.trial_outputs import NEVER_PREDICTED
from storage.runtime import MOST_CANDIDATES, Calibration, HigherRank
from storage.workspace.scores import Scores, blocks_of_rows, sample_of_rows

# Two numbers need no more scores than this to be fitted.
MOST_SCORES = 1 << 22


def fit_calibration(
    scores: Scores,
    targets: np.ndarray,
    weights: np.ndarray,
    train_counts: np.ndarray,
    frequencies: np.ndarray,
) -> Calibration:
    """Minimise the weighted cross-entropy of scale × score + lean × log(training images) + log(frequency).

    The lean comes out near −1 for a model that has learnt how common its classes are, and near 0 for a balanced one.
    """
    rows = sample_of_rows(scores, MOST_SCORES)
    sample = scores[rows]
    is_usable = sample[np.arange(len(rows)), targets[rows]] > NEVER_PREDICTED / 2
    rows = rows[is_usable]
    # Scaled to a usual size, since an SVM's scores are small and a network's large.
    gaps = sample[is_usable] - sample[is_usable].max(axis=1, keepdims=True)
    spread = max(float(-np.median(gaps, axis=1).mean()), 1e-6)
    gaps = np.maximum(gaps.astype(float) / spread, -50)
    log_counts = np.log(train_counts) - np.log(train_counts).mean()
    shares = weights[rows] / weights[rows].sum()
    wanted = _targets_with_doubt(gaps, targets[rows])

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, lean = parameters
        logits = scale * gaps + (lean * log_counts + np.log(frequencies))
        log_probabilities = logits - logsumexp(logits, axis=1, keepdims=True)
        errors = shares[:, None] * (np.exp(log_probabilities) - wanted)
        loss = -shares @ (wanted * log_probabilities).sum(axis=1) + lean**2 / (2 * len(rows))
        return loss, np.array([(errors * gaps).sum(), errors.sum(axis=0) @ log_counts + lean / len(rows)])

    scale, lean = minimize(loss_and_gradient, [5.0, 0.0], jac=True, bounds=[(1e-3, 1e3), (-3, 3)]).x
    return Calibration(
        scale=float(scale / spread),
        offsets=tuple((lean * log_counts).tolist()),
        frequencies=tuple(frequencies.tolist()),
    )


def _targets_with_doubt(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Give each image's strongest rival a little, so that images without a mistake do not make every answer certain."""
    rows = np.arange(len(targets))
    rivals = scores.copy()
    rivals[rows, targets] = -np.inf
    doubt = 1 / (len(targets) + 2)
    wanted = np.zeros_like(scores)
    wanted[rows, rivals.argmax(axis=1)] = doubt
    wanted[rows, targets] = 1 - doubt
    return wanted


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
        # What that would be if the model lacked that class
        "rival_score": np.partition(scores, -2, axis=1)[:, -2],
        # A class that no list would be long enough for is never a candidate.
        "own_lift": np.where(own_lift >= largest_lifts.min(axis=1), own_lift, -1),
        "largest_lifts": list(largest_lifts),
    }
    for rank in ranks:
        taxa, columns[f"{rank.name} probability"] = rank.likeliest(probabilities)
        columns[f"{rank.name} correct"] = taxa == np.array(rank.taxa)[targets]
    return pd.DataFrame(columns)
