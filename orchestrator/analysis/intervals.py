"""Intervals by bootstrap over test groups and seeds. All cells share the draws, so differences are paired."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from search_spaces.splits.parts import FEWEST_TEST_GROUPS, group_keys

MOST_DRAWS = 2000
FEWEST_DRAWS = 400
MOST_WEIGHTS = 1 << 26
GROUPS_PER_BLOCK = 4096


@dataclass(frozen=True)
class Estimate:
    """A value, and what it would have been in each draw."""

    value: float
    draws: np.ndarray

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The central 95% of the draws. Both ends are NaN if there were too few test groups."""
        finite = self.draws[np.isfinite(self.draws)]
        if not len(finite):
            return math.nan, math.nan
        low, high = np.percentile(finite, [2.5, 97.5])
        return float(low), float(high)

    @property
    def standard_error(self) -> float:
        """The spread of the draws. It is NaN if there were too few test groups."""
        finite = self.draws[np.isfinite(self.draws)]
        return float(finite.std()) if len(finite) else math.nan

    def differs_from(self, value: float) -> bool:
        low, high = self.interval
        return low > value or high < value

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    def __rsub__(self, other: float) -> "Estimate":
        return Estimate(other - self.value, other - self.draws)


def derive(function: Callable[..., np.ndarray], *estimates: Estimate) -> Estimate:
    """Apply an elementwise function of several estimates to their values and to each draw."""
    derived = function(*(np.concatenate([[estimate.value], estimate.draws]) for estimate in estimates))
    return Estimate(float(derived[0]), derived[1:])


@dataclass(frozen=True)
class SeedSpread:
    """The mean and the sample standard deviation over seeds. One seed has no deviation."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "SeedSpread | None":
        if not len(values):
            return None
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return cls(float(np.mean(values)), deviation)


class Bootstrap:
    """Gives each test group a Poisson weight in each draw: a resample that any subset of the groups shares."""

    def __init__(self, table: pd.DataFrame, is_tested: np.ndarray) -> None:
        test_groups, group_names = pd.factorize(group_keys(table[is_tested]), sort=True)
        self.group_of_row = np.full(len(table), -1)
        self.group_of_row[is_tested] = test_groups
        self._groups = len(group_names)
        self._draws = int(np.clip(MOST_WEIGHTS // max(1, self._groups), FEWEST_DRAWS, MOST_DRAWS))
        self._group_weights = np.empty((self._groups, self._draws), np.float32)
        rng = np.random.default_rng(0)
        # In blocks, since the draws come as 8-byte integers.
        for start in range(0, self._groups, GROUPS_PER_BLOCK):
            block = self._group_weights[start : start + GROUPS_PER_BLOCK]
            block[:] = rng.poisson(size=block.shape)

    def accuracy(
        self, rows: np.ndarray, correct_by_seed: Mapping[int, np.ndarray], weights: np.ndarray
    ) -> Estimate:
        """Estimate the mean over seeds of a weighted accuracy on some of the table's rows."""
        seeds = sorted(correct_by_seed)

        def sum_by_group(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.group_of_row[rows], values, self._groups)

        correct = np.array([sum_by_group(correct_by_seed[seed] * weights) for seed in seeds])
        total = sum_by_group(weights)
        value = float(100 * correct.sum() / len(seeds) / weights.sum())
        groups = int(np.count_nonzero(total))
        if groups < FEWEST_TEST_GROUPS:
            return Estimate(value, np.full(self._draws, np.nan))
        if round(value, 6) in (0, 100):
            return Estimate(value, self._draws_without_a_counterexample(value, groups))

        resampled = (np.vstack([correct, total]).astype(np.float32) @ self._group_weights).astype(float)
        resampled_total = np.where(resampled[-1] > 0, resampled[-1], np.nan)
        accuracy_by_seed = 100 * resampled[:-1] / resampled_total
        # Cells with the same seeds draw the same ones.
        drawn_seeds = np.random.default_rng([1, *seeds]).integers(len(seeds), size=accuracy_by_seed.shape)
        return Estimate(value, np.take_along_axis(accuracy_by_seed, drawn_seeds, axis=0).mean(axis=0))

    def _draws_without_a_counterexample(self, value: float, groups: int) -> np.ndarray:
        """Resampling cannot find a case that never came up, so at 0% and 100% use the exact binomial bound."""
        quantiles = np.random.default_rng(2).random(self._draws)
        share_unseen = np.where(quantiles < 0.5, 1 - quantiles ** (1 / groups), 0)
        return np.abs(value - 100 * share_unseen)
