"""Finished cells, as what each predicted for each test image. Every number in the report is a view of these."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.cells import Cell
from orchestrator.planning import Plan
from search_spaces.shapes.subsets import Subset
from storage.workspace.layout import TrialFolder
from trainables.metrics import class_accuracies, percent, predict_among, predict_isolated

HEAD_METRICS = ("head_accuracy", "tail_accuracy", "head_isolated_accuracy", "tail_isolated_accuracy")
SHOTS = {"many_shot_accuracy": (101, np.inf), "medium_shot_accuracy": (20, 100), "few_shot_accuracy": (0, 19)}


@dataclass(eq=False)
class Measured:
    """A finished cell. `rows` are its test images in the collection's table; classes are in label order."""

    cell: Cell
    draw: Subset
    folder: TrialFolder
    result: dict[str, Any]
    rows: np.ndarray
    targets: np.ndarray

    def __post_init__(self) -> None:
        self.ranks = np.array(sorted(range(len(self.draw.labels)), key=self.draw.labels.__getitem__))
        self.classes = [self.draw.labels[rank] for rank in self.ranks]
        self.counts = np.array(self.draw.counts)[self.ranks]
        self._isolated: dict[int, np.ndarray] = {}

    @property
    def has_model(self) -> bool:
        """False for a trial that diverged in its first epoch."""
        return "accuracy" in self.result

    @cached_property
    def remedy(self) -> str:
        """The remedy that really applies: for `best`, the one that validation picked."""
        return self.folder.applied(self.cell.settings.remedy) if self.has_model else "none"

    @cached_property
    def val_accuracy(self) -> float | None:
        fitted = self.result if self.remedy == "none" else self.folder.fitted(self.remedy) or {}
        return fitted.get("val_accuracy")

    def with_remedy(self, remedy: str) -> "Measured":
        """Return the same cell under another remedy, which must have been fitted."""
        return replace(self, cell=replace(self.cell, settings=replace(self.cell.settings, remedy=remedy)))  # type: ignore[arg-type]

    def scores(self) -> np.ndarray:
        """Read the test scores. They can be large, so they are not kept."""
        return self.folder.scores(self.remedy)["test"]

    @cached_property
    def predicted(self) -> np.ndarray:
        scores = self.scores()
        if self.draw.head:
            self._isolated[self.draw.head] = predict_isolated(
                scores, self.targets, self.ranks < self.draw.head
            )
        return predict_among(scores)

    def outcomes(self, metric: str, head: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each test image was right, and its weight in the metric. `head` overrides the cell's."""
        right, weights = self.predicted == self.targets, np.ones(len(self.targets))
        if metric == "class_accuracy":
            weights = 1 / np.bincount(self.targets)[self.targets]
        elif metric in SHOTS:
            low, high = SHOTS[metric]
            weights = ((self.counts >= low) & (self.counts <= high))[self.targets]
        elif metric in HEAD_METRICS:
            if not (head := head or self.draw.head):
                return right, 0 * weights
            weights = (self.ranks < head)[self.targets] == metric.startswith("head")
            if "isolated" in metric:
                if head not in self._isolated:
                    self._isolated[head] = predict_isolated(self.scores(), self.targets, self.ranks < head)
                right = self._isolated[head] == self.targets
        return right, weights.astype(float)

    def value(self, metric: str) -> float | None:
        """Return a metric in percent, or nothing where it does not apply."""
        if not self.has_model:
            return None
        if metric == "top1_error":  # under `last5` it is the median of five epochs
            return float(
                self.result[metric] if self.remedy == "none" else 100 - (self.value("accuracy") or 0)
            )
        if metric == "class_accuracy":
            return float(np.nanmean(self.class_accuracies()))
        right, weights = self.outcomes(metric)
        return percent(right[weights > 0])

    def class_accuracies(self) -> np.ndarray:
        return class_accuracies(self.predicted, self.targets, len(self.classes))


def measure(plan: Plan) -> list[Measured]:
    """List the finished cells, in the study's order."""
    tests: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}
    finished = []
    for cell in plan.cells:
        if cell.spec and cell.draw and plan.status(cell)[0] == "done":
            if (labels := cell.draw.labels) not in tests:
                sizes = plan.pool.classes["test"][sorted(labels)].to_numpy()
                tests[labels] = plan.pool.test_rows(cell.draw), np.repeat(np.arange(len(labels)), sizes)
            folder = plan.workspace.trial(cell.spec.id)
            finished.append(Measured(cell, cell.draw, folder, plan.results[cell.spec.id], *tests[labels]))
    return finished
