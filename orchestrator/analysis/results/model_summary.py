"""What an owner wants to know of one model: how good it is, on common and on rare classes, and what is unknown."""

from dataclasses import dataclass, replace

import numpy as np

from orchestrator.analysis.results.cell_results import CellResult, count_that_halves
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate
from search_spaces.related.grouping import what_a_figure_is_for
from search_spaces.related.groups import count_groups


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
    # Which images the accuracy holds for, what kept images together, and in how many groups
    holds_for: str
    grouped_by: tuple[str, ...]
    groups: int
    # If it won a contest on the folds: the number of rivals, and the points that were taken off for that
    rivals: int = 0
    allowance: float = 0.0
    is_gain_on_some_folds: bool = False  # its accuracy is another's on all folds, plus its gain on its own


def summarise_model(run: CellResult, results: StudyResults) -> ModelSummary:
    """Sum up one cell's test images, or those of its folds."""
    collection = results.collection
    is_given = collection.split.source == "given"
    unmeasured = ModelSummary(
        run=run,
        unmeasured=tuple(run.classes),
        holds_for="the collection's own test images"
        if is_given
        else what_a_figure_is_for(collection.groupings),
        grouped_by=() if is_given else tuple(grouping.by for grouping in collection.groupings),
        groups=count_groups(collection.table["group"]),
    )
    if not run.is_measured:
        return unmeasured
    is_measured = np.bincount(run.targets, minlength=len(run.classes)) > 0
    correct, weights = run.outcomes("class_accuracy")

    def class_range(is_included: np.ndarray) -> ClassRange:
        counts = run.train_counts[is_included]
        estimate = results.groups.accuracy(
            run.test_rows, {run.cell.seed: correct}, weights * is_included[run.targets]
        )
        marked = estimate.marked(caveat.word for caveat in run.caveats)
        return ClassRange(len(counts), int(counts.min()), int(counts.max()), marked)

    is_common = is_measured & (run.train_counts > count_that_halves(run.train_counts[is_measured]))
    summary = replace(unmeasured, class_accuracy=class_range(is_measured).class_accuracy)
    contest = results.contest
    if contest and contest.is_on_folds and run is contest.winner.best_run and len(contest.points) > 1:
        summary = replace(
            summary,
            class_accuracy=contest.stated(class_range(is_measured).class_accuracy),
            rivals=len(contest.points) - 1,
            allowance=contest.allowance,
            is_gain_on_some_folds=contest.is_partial(contest.winner),
        )
    return replace(
        summary,
        common=class_range(is_common) if is_common.any() else None,
        rare=class_range(is_measured & ~is_common) if is_common.any() else None,
        unmeasured=tuple(np.array(run.classes)[~is_measured].tolist()),
    )
