"""Calibrating a model's scores, for classes as frequent as they are in the collection."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

from orchestrator.analysis.results.trial_results import NEVER_PREDICTED
from storage.workspace.scores import Scores, sample_of_rows
from trainables.inference.triage import Calibration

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
