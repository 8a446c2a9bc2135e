"""Power laws, fitted by least squares on logarithms."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.aggregates import SeedAggregate
from orchestrator.analysis.intervals import Estimate, derive

FEWEST_CLASSES_FOR_A_LAW = 4
MOST_BREAKS_TRIED = 400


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
    """Error in percent = exp(level) · images^slope."""

    level: Estimate
    slope: Estimate

    @classmethod
    def fit(cls, curve: Mapping[int, SeedAggregate]) -> "ErrorLaw":
        """Fit to uniform datasets with the same classes, by their images per class."""
        errors = [100 - point.accuracy for point in curve.values()]
        test_images = len(next(iter(curve.values())).first.test_rows)
        half_a_mistake = 50 / test_images  # stands in for an error of 0, which has no logarithm
        log_errors = np.log(np.maximum([[error.value, *error.draws] for error in errors], half_a_mistake))
        terms = np.column_stack([np.ones(len(curve)), np.log(list(curve))])
        levels, slopes = np.linalg.pinv(terms) @ log_errors
        return cls(Estimate(float(levels[0]), levels[1:]), Estimate(float(slopes[0]), slopes[1:]))

    def error(self, images: np.ndarray | float, chance_error: float = 100.0) -> Estimate:
        """Predict the mean error of classes with these counts. None does worse than chance."""
        counts, classes_with_count = np.unique(images, return_counts=True)
        log_counts = np.log(np.maximum(counts, 1e-9))[:, None]

        def mean_error(level: np.ndarray, slope: np.ndarray) -> np.ndarray:
            errors = np.minimum(np.exp(level + slope * log_counts), chance_error)
            return classes_with_count @ errors / classes_with_count.sum()

        return derive(mean_error, self.level, self.slope)

    def images_for(self, error: float) -> Estimate:
        """Predict the images per class at which the error falls to this."""

        def images(level: np.ndarray, slope: np.ndarray) -> np.ndarray:
            log_images = (np.log(error) - level) / np.minimum(slope, -1e-9)
            return np.exp(np.minimum(log_images, 30))  # a flat curve would overflow

        return derive(images, self.level, self.slope)

    def gain_from_tenfold(self) -> Estimate:
        """Predict what ten times the images divide the error by."""
        return derive(lambda slope: 10**-slope, self.slope)
