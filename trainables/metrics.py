"""Accuracies, in percent, as views of stored scores."""

import numpy as np
import pandas as pd


def class_names(images: pd.DataFrame) -> list[str]:
    """List a trial's classes in label order, which is the order of its scores' columns."""
    return sorted(images["label"][images["split"] == "train"].unique())


def targets_of(images: pd.DataFrame, part: str) -> np.ndarray:
    """Return the class index of each image in one part."""
    return pd.Index(class_names(images)).get_indexer(images["label"][images["split"] == part])


def percent(correct: np.ndarray) -> float | None:
    """Return the share that is true, or nothing if there is nothing to count."""
    return 100 * int(correct.sum()) / len(correct) if len(correct) else None


def predict_among(scores: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """Return each row's best class, among those where `allowed` is true."""
    if allowed is None:
        return scores.argmax(axis=1)
    columns = np.flatnonzero(allowed)
    return columns[scores[:, columns].argmax(axis=1)]


def predict_isolated(scores: np.ndarray, targets: np.ndarray, is_head: np.ndarray) -> np.ndarray:
    """Predict head images among head classes, and tail images among tail classes."""
    if is_head.all() or not is_head.any():
        return predict_among(scores)
    return np.where(is_head[targets], predict_among(scores, is_head), predict_among(scores, ~is_head))


def class_accuracies(predicted: np.ndarray, targets: np.ndarray, classes: int) -> np.ndarray:
    """Return each class's accuracy. A class without test images has none (NaN), rather than 0."""
    images = np.bincount(targets, minlength=classes)
    right = np.bincount(targets, weights=predicted == targets, minlength=classes)
    return 100 * right / np.where(images, images, np.nan)


def overall_metrics(scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Compute the metrics that do not depend on where the head ends."""
    predicted = predict_among(scores)
    accuracy = percent(predicted == targets) or 0.0
    by_class = float(np.nanmean(class_accuracies(predicted, targets, scores.shape[1])))
    return {"accuracy": accuracy, "class_accuracy": by_class, "top1_error": 100 - accuracy}


def restrict(
    scores: np.ndarray, targets: np.ndarray, allowed: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Keep only the allowed classes' scores, for `validate_on: head`. All targets are among them."""
    return (scores, targets) if allowed is None else (scores[:, allowed], (np.cumsum(allowed) - 1)[targets])
