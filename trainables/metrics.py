"""Accuracies in percent, and temperature scaling, computed from scores."""

import numpy as np
import torch

from storage.workspace.scores import Scores, reduce_rows

# A trial is far below a probe if it has come less than this share of the probe's way from chance.
FAR_BELOW = 0.6


LOG_TEMPERATURE_LIMIT = 7.0


def percent(correct: np.ndarray) -> float | None:
    """Return the share that is true, or nothing if there is nothing to count."""
    if not len(correct):
        return None
    return 100 * int(correct.sum()) / len(correct)


def predict_among(scores: Scores, allowed: np.ndarray | None = None) -> np.ndarray:
    """Return each row's best class, among those where `allowed` is true."""
    if allowed is None:
        return reduce_rows(scores, lambda block, _: block.argmax(axis=1))
    columns = np.flatnonzero(allowed)
    return reduce_rows(scores, lambda block, _: columns[block[:, columns].argmax(axis=1)])


def predict_isolated(scores: Scores, targets: np.ndarray, is_head: np.ndarray) -> np.ndarray:
    """Predict head images among head classes, and tail images among tail classes."""
    if is_head.all() or not is_head.any():
        return predict_among(scores)
    return np.where(is_head[targets], predict_among(scores, is_head), predict_among(scores, ~is_head))


def accuracy(scores: Scores, targets: np.ndarray) -> float:
    """Return the share of images whose best score is their own class's."""
    return percent(predict_among(scores) == targets) or 0.0


def class_accuracies(predicted: np.ndarray, targets: np.ndarray, classes: int) -> np.ndarray:
    """Return each class's accuracy. A class without test images has none (NaN), rather than 0."""
    images = np.bincount(targets, minlength=classes)
    correct = np.bincount(targets, weights=predicted == targets, minlength=classes)
    return 100 * correct / np.where(images, images, np.nan)


def class_accuracy(scores: Scores, targets: np.ndarray) -> float:
    """Average the accuracy over the classes that have any image."""
    return float(np.nanmean(class_accuracies(predict_among(scores), targets, scores.shape[1])))


def share_of_way_from_chance(accuracy: float, chance: float) -> float:
    """Put an accuracy on a scale from 0, for guessing, to 1."""
    return float((accuracy - chance) / max(100 - chance, 1e-9))


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Find the divisor of the scores that minimises cross-entropy (Guo et al. 2017).

    As in Platt's scaling, the targets leave room for one mistake in n + 2: a validation set without a mistake
    would otherwise drive every probability to 1.
    """
    logits = torch.from_numpy(scores)
    true_columns = torch.from_numpy(targets)[:, None]
    true_scores = logits.gather(1, true_columns)[:, 0]
    best_wrong_scores = logits.scatter(1, true_columns, -torch.inf).max(dim=1).values
    doubt = 1 / (len(targets) + 2)
    wanted_score = ((1 - doubt) * true_scores + doubt * best_wrong_scores).mean()
    # The loss is least where the expected score equals the wanted one, which bisection finds.
    low = -LOG_TEMPERATURE_LIMIT
    high = LOG_TEMPERATURE_LIMIT
    for _ in range(30):
        middle = (low + high) / 2
        expected_score = ((logits / np.exp(middle)).softmax(dim=1) * logits).sum(dim=1).mean()
        if expected_score > wanted_score:
            low = middle
        else:
            high = middle
    return float(np.exp(middle))
