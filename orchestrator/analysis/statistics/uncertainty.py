"""How an estimate would vary with other seeds and other test groups, taken as two crossed random effects.

For a table of seeds × groups, the variance of its mean is (MS_seed + max(MS_group − MS_residual, 0)) over
seeds × groups. Resampling three seeds would understate it. A few seeds can also tie by chance, so the interval is never
narrower than MS_residual alone would make it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from search_spaces.splits.parts import FEWEST_TEST_GROUPS

UPPER_QUANTILE = 0.975


class Deviations(NamedTuple):
    """What moves an estimate: each seed as a whole, and at each seed each group."""

    of_seeds: np.ndarray
    of_groups: np.ndarray  # seeds × groups


class Variance(NamedTuple):
    """A variance with Satterthwaite's degrees of freedom."""

    value: float
    degrees_of_freedom: float

    @classmethod
    def sum_of(cls, terms: Sequence["Variance"]) -> "Variance":
        total = float(sum(term.value for term in terms))
        spread = sum(term.value**2 / term.degrees_of_freedom for term in terms)
        return cls(total, max(total**2 / spread, 1) if spread else math.inf)

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        return float(stdtrit(self.degrees_of_freedom, UPPER_QUANTILE)) * math.sqrt(self.value)


@dataclass(frozen=True, kw_only=True)
class Uncertainty:
    """Estimates that share groups and seeds add up group by group and seed by seed, so differences are paired."""

    groups: np.ndarray  # their numbers, ascending
    weights: np.ndarray  # how much each counts for
    by_seeds: Mapping[tuple[int, ...], Deviations]
    has_enough_groups: bool
    # False if it rests on one seed of something that depends on the seed.
    covers_seeds: bool
    # The words that mark any cell that it rests on, such as `diverged`. No interval allows for those.
    marks: frozenset[str] = frozenset()
    # Whether its `groups` are blocks of the real ones, which were too few. It then says nothing of other groups.
    is_within_groups: bool = False

    @classmethod
    def of_accuracy(
        cls,
        groups: np.ndarray,
        correct: np.ndarray,
        totals: np.ndarray,
        seeds: Sequence[int],
        covers_seeds: bool,
    ) -> "Uncertainty":
        """`totals` has each group's weight, and `correct` for each seed the part of it that was predicted right."""
        shares = totals / totals.sum()
        accuracies = 100 * correct.sum(axis=1) / totals.sum()
        residuals = 100 * correct / totals.sum() - np.outer(accuracies, shares)
        # A group pulls the mean toward itself, and so hides a part of its own residual.
        of_groups = residuals / np.sqrt(np.maximum(1 - shares, 1e-9))
        return cls(
            groups=groups,
            weights=shares,
            by_seeds={tuple(seeds): Deviations(accuracies - accuracies.mean(), of_groups)},
            has_enough_groups=len(groups) >= FEWEST_TEST_GROUPS,
            covers_seeds=covers_seeds,
        )

    def times(self, factor: float) -> "Uncertainty":
        by_seeds = {
            seeds: Deviations(factor * deviations.of_seeds, factor * deviations.of_groups)
            for seeds, deviations in self.by_seeds.items()
        }
        return replace(self, weights=abs(factor) * self.weights, by_seeds=by_seeds)

    def plus(self, other: "Uncertainty") -> "Uncertainty":
        groups = np.union1d(self.groups, other.groups)
        weights = np.zeros(len(groups))
        by_seeds: dict[tuple[int, ...], Deviations] = {}
        for part in (self, other):
            columns = np.searchsorted(groups, part.groups)
            weights[columns] += part.weights
            for seeds, deviations in part.by_seeds.items():
                total = by_seeds.setdefault(
                    seeds, Deviations(np.zeros(len(seeds)), np.zeros((len(seeds), len(groups))))
                )
                total.of_seeds[:] += deviations.of_seeds
                total.of_groups[:, columns] += deviations.of_groups
        return Uncertainty(
            groups=groups,
            weights=weights,
            by_seeds=by_seeds,
            has_enough_groups=self.has_enough_groups and other.has_enough_groups,
            covers_seeds=self.covers_seeds and other.covers_seeds,
            marks=self.marks | other.marks,
            is_within_groups=self.is_within_groups or other.is_within_groups,
        )

    @property
    def effective_groups(self) -> float:
        """Count the groups of equal weight that would say as much (Kish)."""
        return (
            float(self.weights.sum() ** 2 / np.square(self.weights).sum()) if self.weights.any() else math.inf
        )

    @property
    def group_effects(self) -> np.ndarray:
        """How far each group moves the estimate, over all seeds."""
        return np.sum([deviations.of_groups.mean(axis=0) for deviations in self.by_seeds.values()], axis=0)

    def variance(self) -> Variance:
        group_freedom = max(self.effective_groups - 1, 1)
        of_groups = Variance(float(np.square(self.group_effects).sum()), group_freedom)
        of_seeds = []
        of_residuals = []
        for seeds, deviations in self.by_seeds.items():
            if (freedom := len(seeds) - 1) > 0:
                residuals = deviations.of_groups - deviations.of_groups.mean(axis=0)
                of_seeds.append(
                    Variance(np.square(deviations.of_seeds).sum() / freedom / len(seeds), freedom)
                )
                of_residuals.append(
                    Variance(np.square(residuals).sum() / freedom / len(seeds), freedom * group_freedom)
                )
        residual = Variance.sum_of(of_residuals)
        terms = of_seeds
        if of_groups.value > residual.value:
            terms = [*of_seeds, of_groups, residual._replace(value=-residual.value)]
        return max(Variance.sum_of(terms), residual, key=lambda variance: variance.margin)
