"""Estimates with 95% intervals over test groups and seeds."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtri, stdtrit

from orchestrator.analysis.statistics.uncertainty import UPPER_QUANTILE, Deviations, Uncertainty
from search_spaces.splits.parts import FEWEST_TEST_GROUPS, group_keys
from storage.collection.samples import BOX_MARK

NO_INTERVAL = (math.nan, math.nan)
MOST_POOLS = 50
BLOCKS_PER_GROUP = 10


@dataclass(frozen=True)
class Estimate:
    """A value and its uncertainty. `ends` is its interval, where that is not symmetric."""

    value: float
    uncertainty: Uncertainty
    ends: tuple[float, float] | None = None

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Both ends are NaN if there were too few test groups."""
        if not self.uncertainty.has_enough_groups:
            return NO_INTERVAL
        if self.ends:
            return self.ends
        margin = self.uncertainty.variance().margin
        return self.value - margin, self.value + margin

    @property
    def standard_error(self) -> float:
        return (
            math.sqrt(self.uncertainty.variance().value) if self.uncertainty.has_enough_groups else math.nan
        )

    @property
    def can_be_judged(self) -> bool:
        """Whether its interval covers all that could have moved it."""
        return self.uncertainty.has_enough_groups and self.uncertainty.covers_seeds and not self.marks

    @property
    def marks(self) -> frozenset[str]:
        return self.uncertainty.marks

    def marked(self, marks: Iterable[str]) -> "Estimate":
        return replace(self, uncertainty=replace(self.uncertainty, marks=self.marks.union(marks)))

    def excludes(self, value: float) -> bool:
        """Say whether a value lies outside the interval, by more than rounding."""
        low, high = self.interval
        return low > value + 1e-9 or high < value - 1e-9

    def differs_from(self, value: float) -> bool:
        return self.can_be_judged and self.excludes(value)

    def transformed(self, monotone: Callable[[float], float]) -> "Estimate":
        """Apply a rising or a falling function to the value and to both ends."""
        low, high = sorted(monotone(end) for end in self.interval)
        return replace(derive(monotone, self), ends=(low, high))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.uncertainty.plus(other.uncertainty.times(-1)))

    def __rsub__(self, other: float) -> "Estimate":
        low, high = self.interval
        return Estimate(other - self.value, self.uncertainty.times(-1), (other - high, other - low))


def derive(function: Callable[..., float], *estimates: Estimate) -> Estimate:
    """Apply a smooth function to several estimates. Its slopes carry their uncertainty over (the delta method)."""
    values = np.array([estimate.value for estimate in estimates])
    steps = np.diag(1e-5 * np.maximum(np.abs(values), 1))
    parts = []
    for estimate, step in zip(estimates, steps, strict=True):
        slope = (function(*(values + step)) - function(*(values - step))) / (2 * step.sum())
        parts.append(estimate.uncertainty.times(slope))
    return Estimate(float(function(*values)), reduce(Uncertainty.plus, parts))


@dataclass(frozen=True)
class SeedSpread:
    """The mean and the sample standard deviation over seeds. One seed has no deviation."""

    mean: float
    deviation: float | None
    marks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, values: Sequence[float], marks: Iterable[str] = ()) -> "SeedSpread | None":
        if not len(values):
            return None
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return cls(float(np.mean(values)), deviation, frozenset(marks))


class HeldOutGroups:
    """Numbers a collection's test groups, so that all cells' estimates speak of the same ones."""

    def __init__(self, table: pd.DataFrame, is_tested: np.ndarray) -> None:
        self.group_of_row = np.full(len(table), -1)
        self.group_of_row[is_tested], _ = pd.factorize(group_keys(table[is_tested]), sort=True)
        self._table = table

    @cached_property
    def _block_of_row(self) -> np.ndarray:
        """Cut each class of a group into runs, by name. A burst, a frame's boxes or a set of copies stays in one."""
        is_tested = self.group_of_row >= 0
        table = self._table[is_tested].assign(group=self.group_of_row[is_tested]).reset_index(drop=True)
        frames = table["image"].str.partition(BOX_MARK)[0]
        places = (
            frames.str.rpartition("/")[2]
            .groupby([table["group"], table["label"]])
            .rank(method="min", pct=True)
        )
        for name in table.columns.intersection(["burst", "copies"]):
            first = places.groupby([table["group"], table[name]]).transform("min")
            places = first.where(table[name] != "", places)
        blocks = np.full(len(is_tested), -1)
        blocks[is_tested] = (
            len(is_tested) + BLOCKS_PER_GROUP * table["group"] + np.ceil(BLOCKS_PER_GROUP * places)
        )
        return blocks

    def _units(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        """Give the rows' groups, or their blocks if only those are enough for an interval. Say if they are blocks."""
        groups = self.group_of_row[rows]
        if len(pd.unique(groups)) < FEWEST_TEST_GROUPS <= len(pd.unique(self._block_of_row[rows])):
            return self._block_of_row[rows], True
        return groups, False

    def accuracy(
        self,
        rows: np.ndarray,
        correct_by_seed: Mapping[int, np.ndarray],
        weights: np.ndarray,
        depends_on_seed: bool = True,
    ) -> Estimate:
        """Estimate the mean over seeds of a weighted accuracy on some of the table's rows."""
        seeds = sorted(correct_by_seed)
        is_counted = weights > 0
        units, are_blocks = self._units(rows[is_counted])
        groups, group_of_image = np.unique(units, return_inverse=True)
        totals = np.bincount(group_of_image, weights[is_counted])
        correct = np.array(
            [np.bincount(group_of_image, (correct_by_seed[seed] * weights)[is_counted]) for seed in seeds]
        )
        value = float(100 * correct.sum() / len(seeds) / totals.sum())
        covers_seeds = len(seeds) > 1 or not depends_on_seed
        uncertainty = Uncertainty.of_accuracy(groups, correct, totals, seeds, covers_seeds)
        uncertainty = replace(uncertainty, is_within_groups=are_blocks)
        return Estimate(value, uncertainty, _interval_of_a_share(value / 100, uncertainty))

    def statistic(
        self,
        rows: np.ndarray,
        measures: Mapping[int, Callable[[np.ndarray | slice], float]],
        depends_on_seed: bool = True,
    ) -> Estimate:
        """Estimate the mean over seeds of any metric, by measuring it without each group in turn (the jackknife).

        Many groups are pooled. So it is paired only with estimates of this same kind.
        """
        seeds = sorted(measures)
        units, are_blocks = self._units(rows)
        pools, pool_of_image = np.unique(units % MOST_POOLS, return_inverse=True)
        values = np.array([measures[seed](slice(None)) for seed in seeds])
        without = np.zeros((len(seeds), len(pools)))
        if len(pools) >= FEWEST_TEST_GROUPS:
            kept = [np.flatnonzero(pool_of_image != pool) for pool in range(len(pools))]
            without = np.array([[measures[seed](some) for some in kept] for seed in seeds])
        of_groups = (without.mean(axis=1, keepdims=True) - without) * math.sqrt(1 - 1 / len(pools))
        uncertainty = Uncertainty(
            groups=pools,
            weights=np.bincount(pool_of_image) / len(rows),
            by_seeds={tuple(seeds): Deviations(values - values.mean(), of_groups)},
            has_enough_groups=len(pools) >= FEWEST_TEST_GROUPS and bool(np.isfinite(without).all()),
            covers_seeds=len(seeds) > 1 or not depends_on_seed,
            is_within_groups=are_blocks,
        )
        return Estimate(float(values.mean()), uncertainty)


def _interval_of_a_share(share: float, uncertainty: Uncertainty) -> tuple[float, float]:
    """Take the exact binomial interval for as many images as would vary as much (Korn and Graubard 1998)."""
    variance, freedom = uncertainty.variance()
    share = min(max(round(share, 12), 0), 1)
    if variance > 1e-12 and 0 < share < 1:
        widening = stdtrit(freedom, UPPER_QUANTILE) / ndtri(UPPER_QUANTILE)
        images = share * (1 - share) / (variance / 100**2) / widening**2
    else:  # the groups all agree, which says nothing of a kind of group that never came up
        images = uncertainty.effective_groups
    hits = share * images
    return clopper_pearson(hits, images - hits)


def clopper_pearson(hits: float, misses: float) -> tuple[float, float]:
    """Give the exact binomial 95% interval, in percent. The counts need not be whole."""
    low = betaincinv(hits, misses + 1, 1 - UPPER_QUANTILE) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, UPPER_QUANTILE) if misses > 0 else 1.0
    return 100 * float(low), 100 * float(high)
