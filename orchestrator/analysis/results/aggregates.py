"""A grid point's cells, taken together over its seeds."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups, SeedSpread
from search_spaces.config.keys import without_sections
from search_spaces.metrics import ACCURACY_METRICS
from search_spaces.splits.parts import VAL
from search_spaces.trials import dotted_settings


class SeedAggregate:
    """One grid point, over the seeds that have a model."""

    def __init__(
        self, runs: list[CellResult], groups: HeldOutGroups, unmeasured: Sequence[CellResult] = ()
    ) -> None:
        self.runs = runs
        self.unmeasured = unmeasured
        self.first = runs[0]
        self.subset = self.first.subset
        self.settings = self.first.cell.settings
        self.point = self.first.cell.point
        self.name = self.first.cell.point_name
        self.method = self.settings.method_info
        # Sampling is in the trial's spec only where it makes a difference.
        self.sampling = self.first.trial.spec.training.sampling
        self._groups = groups
        self._estimates: dict[tuple[str, int | None], Estimate | None] = {}

    def with_remedy(self, remedy: str) -> "SeedAggregate":
        return SeedAggregate([run.with_remedy(remedy) for run in self.runs], self._groups, self.unmeasured)

    def estimate(self, metric: str, head_classes: int | None = None) -> Estimate | None:
        """Estimate a metric, or return nothing if it covers no test image."""
        if (metric, head_classes) not in self._estimates:
            self._estimates[metric, head_classes] = self._compute_estimate(metric, head_classes)
        return self._estimates[metric, head_classes]

    def _compute_estimate(self, metric: str, head_classes: int | None) -> Estimate | None:
        if metric not in ACCURACY_METRICS:
            measures = {
                run.cell.seed: run.measure(metric) for run in self.runs if run.metric(metric) is not None
            }
            if not measures:
                return None
            return self._groups.statistic(self.first.test_rows, measures, self.first.depends_on_seed).marked(
                self.marks
            )
        weights = self.first.outcomes(metric, head_classes).weights
        return self._estimate_with(metric, head_classes, weights) if weights.any() else None

    def _estimate_with(self, metric: str, head_classes: int | None, weights: np.ndarray) -> Estimate:
        correct_by_seed = {run.cell.seed: run.outcomes(metric, head_classes).correct for run in self.runs}
        estimate = self._groups.accuracy(
            self.first.test_rows, correct_by_seed, weights, self.first.depends_on_seed
        )
        return estimate.marked(self.marks)

    @cached_property
    def marks(self) -> frozenset[str]:
        """The words of its seeds' caveats, also of those that diverged too early to have a figure."""
        return frozenset(caveat.word for run in (*self.runs, *self.unmeasured) for caveat in run.caveats)

    def error(self, metric: str = "accuracy", head_classes: int | None = None) -> Estimate | None:
        """Estimate 100 less a metric."""
        estimate = self.estimate(metric, head_classes)
        return 100 - estimate if estimate else None

    def mean(self, metric: str = "accuracy", head_classes: int | None = None) -> float:
        """Return a metric's mean over seeds; NaN if it covers no test image."""
        estimate = self.estimate(metric, head_classes)
        return estimate.value if estimate else math.nan

    @property
    def class_accuracy(self) -> Estimate:
        """The headline. On a balanced test split it is plain accuracy too."""
        estimate = self.estimate("class_accuracy")
        assert estimate, "only measured cells are aggregated"
        return estimate

    def class_accuracy_of(self, is_included: np.ndarray) -> Estimate:
        """Estimate the class-averaged accuracy of some classes, of which at least one is tested."""
        weights = self.first.outcomes("class_accuracy").weights * is_included[self.first.targets]
        return self._estimate_with("class_accuracy", None, weights)

    def class_accuracy_on(self, rows: np.ndarray) -> Estimate:
        """Estimate the class-averaged accuracy on some of its test images, given as rows of the collection."""
        is_included = np.isin(self.first.test_rows, rows)
        targets = self.first.targets
        weights = is_included / np.maximum(np.bincount(targets, is_included), 1)[targets]
        return self._estimate_with("class_accuracy", None, weights)

    def spread(self, metric: str) -> SeedSpread | None:
        values = [run.metric(metric) for run in self.runs]
        return SeedSpread.of([value for value in values if value is not None], self.marks)

    @cached_property
    def accuracy_by_rank(self) -> np.ndarray:
        """Each class's mean accuracy, from the most common class to the rarest."""
        by_label = np.mean([run.class_accuracies() for run in self.runs], axis=0)
        return by_label[np.argsort(self.first.ranks)]

    @cached_property
    def val_accuracy(self) -> float:
        return float(np.mean([run.val_accuracy or 0 for run in self.runs]))

    @cached_property
    def merit(self) -> float:
        return float(np.mean([run.merit for run in self.runs]))

    @property
    def best_run(self) -> CellResult:
        """The seed that did best on validation."""
        return max(self.runs, key=lambda run: run.merit)

    @property
    def was_validated(self) -> bool:
        """Whether its validation accuracy is on the study's own validation images, and so compares with others'."""
        return self.first.trial.index.count(self.subset.validated_labels, VAL) > 0

    def settings_without(self, *sections: str) -> dict[str, Any]:
        """List the settings outside some sections. A searched one reads `searched`, whatever won."""
        settings = dotted_settings(self.settings) | dict.fromkeys(self.first.cell.searched, "searched")
        return without_sections(settings, [*sections, "training.workers"])
