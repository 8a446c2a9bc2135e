"""Every metric by its name, the user's own too, from one set of scores."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from search_spaces.metrics import LOWER_IS_BETTER, PARTIAL_METRICS, MetricCode, classes_covered
from search_spaces.trials import Measuring
from storage.workspace.scores import Scores, reduce_rows
from trainables.own_code import explaining_mistakes, find_in_source

CALIBRATION_BINS = 15


class Predictions(NamedTuple):
    """All that the built-in metrics need of each image. Probabilities are the softmax of its scores."""

    targets: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, scores: Scores, targets: np.ndarray) -> "Predictions":
        def summarise(block: np.ndarray, rows: slice) -> np.ndarray:
            predicted = block.argmax(axis=1)
            below_best = block - block[np.arange(len(block)), predicted, None]
            of_target = below_best[np.arange(len(block)), targets[rows]]
            total = np.exp(below_best, out=below_best).sum(axis=1, dtype=np.float64)
            return np.column_stack([predicted, 1 / total, np.log(total) - of_target])

        predicted, confidence, nll = reduce_rows(scores, summarise).T
        return cls(targets, predicted.astype(int), confidence, nll)

    def value(self, name: str, rows: np.ndarray | slice = slice(None)) -> float:
        """Give `macro_f1`, `ece` or `nll`, of all the images or of some."""
        some = Predictions(*(column[rows] for column in self))
        if name == "macro_f1":
            return macro_f1(some)
        return calibration_error(some) if name == "ece" else float(some.nll.mean())


def macro_f1(predictions: Predictions) -> float:
    """Average F1 over the classes that are present or predicted, as scikit-learn does."""
    targets, predicted = predictions.targets, predictions.predicted
    both = np.bincount(np.concatenate([targets, predicted]))
    hits = np.bincount(targets, predicted == targets, len(both))
    return float(100 * np.mean(2 * hits[both > 0] / both[both > 0]))


def calibration_error(predictions: Predictions) -> float:
    """Give the expected calibration error, over bins of equal width (Guo et al. 2017)."""
    bins = np.ceil(predictions.confidence * CALIBRATION_BINS).astype(int)
    gaps = np.bincount(bins, (predictions.predicted == predictions.targets) - predictions.confidence)
    return float(100 * np.abs(gaps).sum() / len(bins))


def sign_of(name: str, own: Sequence[MetricCode]) -> int:
    """Give 1 for a metric of which more is better, and otherwise -1."""
    lower_is_better = [*LOWER_IS_BETTER, *(metric.name for metric in own if not metric.higher_is_better)]
    return -1 if name in lower_is_better else 1


@cache
def _function_of(metric: MetricCode) -> Any:
    file, _, name = metric.use.rpartition(":")
    return find_in_source(metric.source, file, name)


def own_value(
    metric: MetricCode,
    scores: Scores,
    targets: np.ndarray,
    train_counts: np.ndarray,
    rows: np.ndarray | slice = slice(None),
) -> float:
    """Call a user's metric on copies, and with a random state of its own, so that measuring changes nothing."""
    tensors = map(torch.tensor, (scores[rows], targets[rows], train_counts))
    with (
        explaining_mistakes(f"metrics.{metric.name}", "calling it for one number"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        return float(_function_of(metric)(*tensors))


def try_own_metric(metric: MetricCode, train_counts: np.ndarray) -> None:
    """Call a user's metric on made-up scores, so that a slip in it shows before any training."""
    classes = len(train_counts)
    targets = np.arange(2 * min(classes, 100)) % classes
    own_value(
        metric,
        np.random.default_rng(0).standard_normal((len(targets), classes), np.float32),
        targets,
        train_counts,
    )


def measure(
    names: Collection[str],
    scores: np.ndarray,
    targets: np.ndarray,
    train_counts: np.ndarray,
    is_head: np.ndarray,
    measuring: Measuring,
) -> dict[str, float]:
    """Give those of these metrics that cover any image. The classes' counts are in the order of the columns."""
    values = {
        own.name: own_value(own, scores, targets, train_counts) for own in measuring.own if own.name in names
    }
    predictions = Predictions.of(scores, targets)
    for name in [name for name in names if name not in values]:
        if name not in PARTIAL_METRICS:
            values[name] = predictions.value(name)
        elif (is_covered := classes_covered(name, train_counts, is_head, measuring.shots)[targets]).any():
            values[name] = 100 * float(np.mean((predictions.predicted == targets)[is_covered]))
    return values
