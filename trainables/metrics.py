"""Accuracies, in percent, computed from scores."""

import numpy as np

from storage.workspace.scores import Scores, reduce_rows

# A trial is far below a probe if it has come less than this share of the probe's way from chance.
FAR_BELOW = 0.6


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
