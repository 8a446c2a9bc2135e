"""The names of the metrics, and the classes that each accuracy covers."""

import math
from dataclasses import dataclass

import numpy as np

HEAD_TAIL_METRICS = ("head_accuracy", "tail_accuracy", "head_isolated_accuracy", "tail_isolated_accuracy")
SHOT_METRICS = ("many_shot_accuracy", "medium_shot_accuracy", "few_shot_accuracy")
ACCURACY_METRICS = ("accuracy", "class_accuracy", "top1_error", *HEAD_TAIL_METRICS, *SHOT_METRICS)
SCORE_METRICS = ("macro_f1", "ece", "nll")
TEST_METRICS = (*ACCURACY_METRICS, *SCORE_METRICS)
# Accuracies on some of the classes
PARTIAL_METRICS = ("head_accuracy", "tail_accuracy", *SHOT_METRICS)
# These are recorded at each epoch, beside `val_accuracy` and `val_loss`.
VALIDATION_METRICS = (*SCORE_METRICS, *PARTIAL_METRICS)
PLAIN_SELECTION = ("accuracy", "class_accuracy")
SELECTION_METRICS = (*PLAIN_SELECTION, "val_loss", *VALIDATION_METRICS)
LOWER_IS_BETTER = ("top1_error", "val_loss", "ece", "nll")


@dataclass(frozen=True, kw_only=True)
class MetricCode:
    """A user's metric, with the text of its file."""

    name: str
    use: str
    higher_is_better: bool
    source: str


def classes_covered(
    metric: str, train_counts: np.ndarray, is_head: np.ndarray, shots: tuple[int, int]
) -> np.ndarray:
    """Mark the classes whose images an accuracy counts. Without a head, there is no tail either."""
    if metric in SHOT_METRICS:
        many, few = shots
        fewest, most = [(many + 1, math.inf), (few, many), (0, few - 1)][SHOT_METRICS.index(metric)]
        return (train_counts >= fewest) & (train_counts <= most)
    if metric in HEAD_TAIL_METRICS:
        return is_head if metric.startswith("head") else ~is_head & is_head.any()
    return np.ones(len(train_counts), bool)
