"""Model selection among grid points, and the winner's accuracy corrected for selection bias."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.statistics.intervals import Estimate

# In standard errors. A later point is usually the costlier one, to train and to use.
LEAST_GAIN = 0.5
REPEATS = 400
# Groups are pooled into this many buckets, which keeps their variances and covariances.
BUCKETS = 2000


class ModelSelection:
    """Points are chosen on their validation images. Under folds they may have none, and then the folds decide."""

    def __init__(self, points: Sequence[SeedAggregate]) -> None:
        self.is_on_folds = bool(points[0].first.folds) and not all(point.was_validated for point in points)
        self._most_tested = max(len(point.first.test_rows) for point in points)
        # Those that tested only some folds come last, and meet the best of those that tested all.
        self.points = sorted(points, key=self.is_partial) if self.is_on_folds else list(points)
        self.gain = cache(self._gain)
        self._least_gain = cache(self._find_least_gain)
        self._noise = cache(self._draw_bootstrap_noise)

    def is_partial(self, point: SeedAggregate) -> bool:
        return point.settings.tested_folds is not None and len(point.first.test_rows) < self._most_tested

    def _gain(self, point: SeedAggregate, rival: SeedAggregate) -> Estimate:
        """Compare class-averaged accuracies on the images that both have tested."""
        rows = np.intersect1d(point.first.test_rows, rival.first.test_rows)
        if not len(rows):
            return point.class_accuracy - rival.class_accuracy
        return point.class_accuracy_on(rows) - rival.class_accuracy_on(rows)

    def _find_least_gain(self, point: SeedAggregate, leader: SeedAggregate) -> float:
        return LEAST_GAIN * float(np.nan_to_num(self.gain(point, leader).standard_error))

    def _leaders(self, gain_of: Callable[[SeedAggregate, SeedAggregate], float]) -> list[SeedAggregate]:
        """List the leader after each point has had its turn."""
        leaders = [self.points[0]]
        for point in self.points[1:]:
            leader = leaders[-1]
            leaders.append(point if gain_of(point, leader) > self._least_gain(point, leader) else leader)
        return leaders

    @cached_property
    def leaders(self) -> list[SeedAggregate]:
        return self._leaders(lambda point, rival: self.gain(point, rival).value)

    @cached_property
    def winner(self) -> SeedAggregate:
        if self.is_on_folds:
            return self.leaders[-1]
        return max(self.points, key=lambda point: (not point.subset.validates_on_head, point.merit))

    def measured_against(self, leaders: Sequence[SeedAggregate]) -> SeedAggregate:
        """Return the last leader that tested every fold."""
        return next(leader for leader in reversed(leaders) if not self.is_partial(leader))

    @cached_property
    def selection_bias(self) -> float:
        """Estimate how many points the winner's figure owes to selection, by selecting again on resampled groups.

        This is the optimism of Efron's bootstrap (1983).
        """
        biases = []
        for repeat in range(REPEATS if self.is_on_folds and len(self.points) > 1 else 0):
            leaders = self._leaders(
                lambda point, rival, at=repeat: self.gain(point, rival).value + self._noise(point, rival)[at]  # type: ignore[misc]
            )
            base = self.measured_against(leaders)
            biases.append(self._noise(base, None)[repeat] + self._noise(leaders[-1], base)[repeat])
        return max(0.0, float(np.mean(biases or [0.0])))

    def _draw_bootstrap_noise(self, point: SeedAggregate, rival: SeedAggregate | None) -> np.ndarray:
        """Say how far each redraw of the groups would move a point's accuracy, or its gain over a rival."""
        uncertainty = (self.gain(point, rival) if rival else point.class_accuracy).uncertainty
        return _redraws() @ np.bincount(uncertainty.groups % BUCKETS, uncertainty.group_effects, BUCKETS)

    def stated(self, estimate: Estimate) -> Estimate:
        """Turn the winner's own class-averaged accuracy into the one to state.

        One fold lacks the rarest classes, which would flatter it. So it gives only its gain over a point that has all.
        """
        base = self.measured_against(self.leaders) if self.is_on_folds else self.winner
        if base is not self.winner:
            estimate = base.class_accuracy - self.gain(base, self.winner)
        low, high = np.clip(np.array(estimate.interval) - self.selection_bias, 0, 100).tolist()
        return replace(
            estimate, value=float(np.clip(estimate.value - self.selection_bias, 0, 100)), ends=(low, high)
        )


@cache
def _redraws() -> np.ndarray:
    """Each comes with its opposite, so that a selection which noise cannot change gets no correction."""
    half = np.random.default_rng(0).standard_normal((REPEATS // 2, BUCKETS))
    return np.concatenate([half, -half])
