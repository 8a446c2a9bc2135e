"""Power laws fitted by least squares on logarithms."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.reports.findings import Pooled
from orchestrator.reports.intervals import Estimate, derive


@dataclass(frozen=True)
class BrokenLaw:
    """Images per class by rank: top·i^a1 up to the break, and falling by a2 after it."""

    top: float
    head: int
    head_exponent: float
    tail_exponent: float

    def at(self, ranks: np.ndarray) -> np.ndarray:
        return (
            self.top
            * np.minimum(ranks, self.head) ** self.head_exponent
            * np.maximum(ranks / self.head, 1) ** self.tail_exponent
        )


def fit_broken_law(counts: np.ndarray) -> BrokenLaw | None:
    """Fit to class sizes, largest first, trying each place for the break. It takes four classes."""
    if len(counts) < 4:
        return None
    ranks, fits = np.log(np.arange(1, len(counts) + 1)), []
    for head in np.unique(np.geomspace(2, len(counts) - 1, 400).round().astype(int)):
        knee = np.log(head)
        terms = np.column_stack([np.ones_like(ranks), np.minimum(ranks, knee), np.maximum(ranks - knee, 0)])
        fit = np.linalg.lstsq(terms, np.log(counts))[0]
        fits.append(
            (
                np.square(terms @ fit - np.log(counts)).sum(),
                BrokenLaw(np.exp(fit[0]), int(head), fit[1], fit[2]),
            )
        )
    return min(fits, key=lambda one: one[0])[1]


@dataclass(frozen=True)
class ErrorLaw:
    """Error in percent = exp(level) · images^slope."""

    level: Estimate
    slope: Estimate

    @classmethod
    def fit(cls, errors: Mapping[int, Estimate], floor: float) -> "ErrorLaw":
        """Fit to errors by images per class. `floor` stands in for an error of 0, which has no logarithm."""
        terms = np.linalg.pinv(np.column_stack([np.ones(len(errors)), np.log(list(errors))]))
        rows = np.log(np.maximum([[one.value, *one.draws] for one in errors.values()], floor))
        level, slope = (Estimate(float(row[0]), row[1:]) for row in terms @ rows)
        return cls(level, slope)

    @classmethod
    def of(cls, curve: Mapping[int, Pooled]) -> "ErrorLaw":
        """Fit to uniform datasets with the same classes. No mistake at all counts as half of one."""
        tests = len(next(iter(curve.values())).first.rows)
        return cls.fit({images: 100 - one.accuracy for images, one in curve.items()}, 50 / tests)

    def error(self, images: np.ndarray | float, chance: float = 100.0) -> Estimate:
        """Predict the mean error of classes with these counts. None does worse than chance."""
        counts, classes = np.unique(images, return_counts=True)
        logs = np.log(np.maximum(counts, 1e-9))[:, None]
        return derive(
            lambda law: classes @ np.minimum(np.exp(law[0] + law[1] * logs), chance) / classes.sum(),
            [self.level, self.slope],
        )
