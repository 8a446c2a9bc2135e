"""Power laws, fitted by least squares on logarithms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.statistics.intervals import Estimate, derive

FEWEST_CLASSES_FOR_A_LAW = 4
MOST_BREAKS_TRIED = 400
LEAST_ERROR = 0.01


@dataclass(frozen=True)
class BrokenLaw:
    """Images per class by rank: a power law over the head, and another over the tail."""

    top_images: float
    head_classes: int
    head_exponent: float
    tail_exponent: float

    def images_at(self, ranks: np.ndarray) -> np.ndarray:
        within_head = np.minimum(ranks, self.head_classes) ** self.head_exponent
        beyond_head = np.maximum(ranks / self.head_classes, 1) ** self.tail_exponent
        return self.top_images * within_head * beyond_head


def fit_broken_law(counts: np.ndarray) -> BrokenLaw | None:
    """Fit to class sizes, largest first, trying each place for the break."""
    if len(counts) < FEWEST_CLASSES_FOR_A_LAW:
        return None
    log_ranks = np.log(np.arange(1, len(counts) + 1))
    log_counts = np.log(counts)
    squared_errors = {}
    for head_classes in np.unique(np.geomspace(2, len(counts) - 1, MOST_BREAKS_TRIED).round().astype(int)):
        log_break = np.log(head_classes)
        terms = np.column_stack(
            [np.ones_like(log_ranks), np.minimum(log_ranks, log_break), np.maximum(log_ranks - log_break, 0)]
        )
        coefficients = np.linalg.lstsq(terms, log_counts)[0]
        log_top, head_exponent, tail_exponent = coefficients
        law = BrokenLaw(np.exp(log_top), int(head_classes), head_exponent, tail_exponent)
        squared_errors[law] = np.square(terms @ coefficients - log_counts).sum()
    return min(squared_errors, key=lambda law: squared_errors[law])


@dataclass(frozen=True)
class ErrorLaw:
    """A class's error in percent = exp(level) · images^slope, but no more than guessing among `classes` gives."""

    level: Estimate
    slope: Estimate
    classes: int

    @classmethod
    def fit(cls, curve: Mapping[int, SeedAggregate]) -> "ErrorLaw":
        """Fit to uniform datasets with the same classes, by their images per class."""
        errors = [100 - point.class_accuracy for point in curve.values()]
        run = next(iter(curve.values())).first
        half_a_mistake = 50 / len(run.test_rows)  # stands in for an error of 0, which has no logarithm
        terms = np.column_stack([np.ones(len(curve)), np.log(list(curve))])

        def coefficient(row: np.ndarray) -> Estimate:
            return derive(lambda *values: row @ np.log(np.maximum(values, half_a_mistake)), *errors)

        level, slope = map(coefficient, np.linalg.pinv(terms))
        return cls(level, slope, run.subset.classes)

    def through(self, images: np.ndarray, error: Estimate, classes: int) -> "ErrorLaw":
        """Keep the slope, and move the law so that classes with these counts have this mean error."""
        chance_error = 100 - 100 / classes

        def level(slope: float, wanted: float) -> float:
            wanted = min(max(wanted, LEAST_ERROR), chance_error - LEAST_ERROR)
            return float(brentq(lambda level: _mean_error(level, slope, images, classes) - wanted, -50, 50))

        return ErrorLaw(derive(level, self.slope, error), self.slope, classes)

    def error(self, images: np.ndarray | float) -> Estimate:
        """Predict the mean error of classes with these counts."""
        log_error = derive(
            lambda level, slope: np.log(_mean_error(level, slope, images, self.classes)),
            self.level,
            self.slope,
        )
        return log_error.transformed(lambda value: math.exp(min(value, math.log(100))))

    def images_for(self, error: float) -> Estimate:
        """Predict the images per class at which the error falls to this."""
        log_images = derive(
            lambda level, slope: (np.log(error) - level) / min(slope, -1e-9), self.level, self.slope
        )
        return log_images.transformed(lambda value: math.exp(min(value, 30)))  # a flat curve would overflow

    def gain_from_tenfold(self) -> Estimate:
        """Predict what ten times the images divide the error by."""
        return self.slope.transformed(lambda slope: 10**-slope)


def _mean_error(level: float, slope: float, images: np.ndarray | float, classes: int) -> float:
    errors = np.exp(level + slope * np.log(np.maximum(images, 1e-9)))
    return float(np.minimum(errors, 100 - 100 / classes).mean())
