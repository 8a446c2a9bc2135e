"""What an owner wants to know of one model: how good it is, on common and on rare classes, and what is unknown."""

from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups


@dataclass(frozen=True)
class ClassRange:
    """The class-averaged accuracy of the measured classes that have between `fewest` and `most` training images."""

    classes: int
    fewest: int
    most: int
    class_accuracy: Estimate


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """`common` and `rare` are the halves of the measured classes, if their sizes differ."""

    run: CellResult
    class_accuracy: Estimate | None = None
    common: ClassRange | None = None
    rare: ClassRange | None = None
    unmeasured: tuple[str, ...]


def summarise_model(run: CellResult, groups: HeldOutGroups) -> ModelSummary:
    """Sum up one cell's test images, or those of its folds."""
    if not run.is_measured:
        return ModelSummary(run=run, unmeasured=tuple(run.classes))
    is_measured = np.bincount(run.targets, minlength=len(run.classes)) > 0
    correct, weights = run.outcomes("class_accuracy")

    def class_range(is_included: np.ndarray) -> ClassRange:
        counts = run.train_counts[is_included]
        estimate = groups.accuracy(
            run.test_rows, {run.cell.seed: correct}, weights * is_included[run.targets]
        )
        return ClassRange(len(counts), int(counts.min()), int(counts.max()), estimate)

    is_common = is_measured & (run.train_counts > count_that_halves(run.train_counts[is_measured]))
    return ModelSummary(
        run=run,
        class_accuracy=class_range(is_measured).class_accuracy,
        common=class_range(is_common) if is_common.any() else None,
        rare=class_range(is_measured & ~is_common) if is_common.any() else None,
        unmeasured=tuple(np.array(run.classes)[~is_measured].tolist()),
    )


def count_that_halves(counts: np.ndarray) -> int:
    """Find the largest count of a rare class. Classes of one size stay together."""
    sizes, classes = np.unique(counts, return_counts=True)
    return int(sizes[np.abs(classes.cumsum() - len(counts) / 2).argmin()])
