"""Intervals by bootstrap over test groups and seeds. All cells share the draws, so differences are paired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from search_spaces.splits.split import group_keys

FEWEST_GROUPS = 5
MOST_DRAWS, FEWEST_DRAWS, MOST_WEIGHTS = 2000, 400, 1 << 26


@dataclass(frozen=True)
class Estimate:
    """A value, and what it would have been in each draw."""

    value: float
    draws: np.ndarray

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The central 95% of the draws."""
        finite = self.draws[np.isfinite(self.draws)]
        low, high = np.percentile(finite, [2.5, 97.5]) if len(finite) else (np.nan, np.nan)
        return float(low), float(high)

    def differs_from(self, value: float) -> bool:
        low, high = self.interval
        return low > value or high < value

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    def __rsub__(self, other: float) -> "Estimate":
        return Estimate(other - self.value, other - self.draws)

    def text(self, form: str = ".1f", unit: str = "") -> str:
        """Write it as `value (low to high)`."""
        value, low, high = (
            format(round(one, 9) + 0.0, form).replace("-", "−") for one in (self.value, *self.interval)
        )
        return (
            f"{value}{unit} ({'too few test groups for an interval' if 'nan' in low else f'{low} to {high}'})"
        )


def derive(function: Callable[[np.ndarray], np.ndarray], estimates: Sequence[Estimate]) -> Estimate:
    """Apply a function of several estimates to their values and to each draw. It maps rows to one row."""
    derived = function(np.array([[one.value, *one.draws] for one in estimates]))
    return Estimate(float(derived[0]), derived[1:])


class Bootstrap:
    """Gives each test group a Poisson weight in each draw: a resample that any subset of the groups shares."""

    def __init__(self, table: pd.DataFrame) -> None:
        tested = (table["split"] == "test").to_numpy()
        self.groups = np.full(len(table), -1)
        self.groups[tested], names = pd.factorize(group_keys(table[tested]), sort=True)
        self.size = int(np.clip(MOST_WEIGHTS // max(1, len(names)), FEWEST_DRAWS, MOST_DRAWS))
        self._weights, rng = np.empty((len(names), self.size), np.float32), np.random.default_rng(0)
        for start in range(0, len(names), 4096):
            block = self._weights[start : start + 4096]
            block[:] = rng.poisson(size=block.shape)

    def accuracy(
        self, rows: np.ndarray, right: Sequence[np.ndarray], weights: np.ndarray, seeds: Sequence[int]
    ) -> Estimate:
        """Estimate the mean over seeds of a weighted accuracy. `right` has each seed's outcome for `rows`."""
        columns = [*(one * weights for one in right), weights]
        sums = np.array([np.bincount(self.groups[rows], one, len(self._weights)) for one in columns])
        drawn = (sums.astype(np.float32) @ self._weights).astype(float)
        by_seed = 100 * drawn[:-1] / np.where(drawn[-1] > 0, drawn[-1], np.nan)
        # Cells with the same seeds draw the same ones.
        picks = np.random.default_rng([1, *sorted(seeds)]).integers(len(seeds), size=by_seed.shape)
        draws = np.take_along_axis(by_seed[np.argsort(seeds)], picks, axis=0).mean(axis=0)
        value, groups = float(100 * sums[:-1].sum() / len(seeds) / weights.sum()), np.count_nonzero(sums[-1])
        if groups < FEWEST_GROUPS:
            draws[:] = np.nan
        elif round(value, 6) in (
            0,
            100,
        ):  # resampling cannot find a case that never came up: use the exact bound
            chances = np.random.default_rng(2).random(self.size)
            draws = np.abs(value - 100 * np.where(chances < 0.5, 1 - chances ** (1 / groups), 0))
        return Estimate(value, draws)
