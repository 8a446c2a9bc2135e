"""One model's summary: its accuracy on common and on rare classes, and its mistakes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult, count_that_halves
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate
from orchestrator.planning.warnings import describe_group_count
from search_spaces.related.counting import count_groups
from search_spaces.related.grouping import GIVEN_TEST_IMAGES, what_accuracy_applies_to

MISTAKE_COLUMNS = ["image", "label", "predicted"]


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
    # Which images the accuracy applies to, what kept images together, and in how many groups
    holds_for: str
    grouped_by: tuple[str, ...]
    groups: int  # an image that is in none counts as one
    group_count: str
    # If it was selected on the folds: the number of rivals, and the points that were taken off for that
    rivals: int = 0
    selection_bias: float = 0.0
    is_gain_on_some_folds: bool = False  # its accuracy is another's on all folds, plus its gain on its own


def summarise_model(run: CellResult, results: StudyResults) -> ModelSummary:
    """Sum up one cell's test images, or those of its folds."""
    collection = results.collection
    is_given = collection.split.source == "given"
    unmeasured = ModelSummary(
        run=run,
        unmeasured=tuple(run.classes),
        holds_for=GIVEN_TEST_IMAGES if is_given else what_accuracy_applies_to(collection.groupings),
        grouped_by=() if is_given else tuple(grouping.by for grouping in collection.groupings),
        groups=count_groups(collection.table["group"]),
        group_count=describe_group_count(collection.table),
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
    has_both = (is_measured & ~is_common).any()
    summary = replace(unmeasured, class_accuracy=class_range(is_measured).class_accuracy)
    selection = results.selection
    if selection and selection.is_on_folds and run is selection.winner.best_run and len(selection.points) > 1:
        summary = replace(
            summary,
            class_accuracy=selection.stated(class_range(is_measured).class_accuracy),
            rivals=len(selection.points) - 1,
            selection_bias=selection.selection_bias,
            is_gain_on_some_folds=selection.is_partial(selection.winner),
        )
    return replace(
        summary,
        common=class_range(is_common) if has_both else None,
        rare=class_range(is_measured & ~is_common) if has_both else None,
        unmeasured=tuple(np.array(run.classes)[~is_measured].tolist()),
    )


def mistakes_table(results: StudyResults) -> pd.DataFrame:
    """List the featured model's mistakes with their `digest`, the most confident first."""
    if not results.featured:
        return pd.DataFrame(columns=[*MISTAKE_COLUMNS, "digest"])
    run = results.featured.best_run
    positions = run.most_confident_mistakes()
    images = results.collection.table.iloc[run.test_rows[positions]]
    predicted = [run.classes[index] for index in run.predicted[positions]]
    return images.assign(predicted=predicted)[[*MISTAKE_COLUMNS, "digest"]].reset_index(drop=True)


def confused_pairs(mistakes: pd.DataFrame, classes: pd.DataFrame) -> pd.DataFrame:
    """Count how often each class is taken for each other, the commonest first."""
    pairs = mistakes.groupby(["label", "predicted"], observed=True).size().rename("images").reset_index()
    test_images = pairs["label"].map(classes.set_index("label")["test_images"]).astype(float)
    pairs["percent_of_class"] = 100 * pairs["images"] / test_images
    return pairs.sort_values(["images", "percent_of_class"], ascending=False, kind="stable")


def weakest_classes(run: CellResult) -> pd.DataFrame:
    """List the classes that have a mistake, the lowest recall first, and among equals the best tested."""
    tested = np.bincount(run.targets, minlength=len(run.classes))
    right = np.bincount(run.targets[run.predicted == run.targets], minlength=len(run.classes))
    table = pd.DataFrame({"label": run.classes, "right": right, "tested": tested}).query("right < tested")
    table["recall"] = 100 * table["right"] / table["tested"]
    return table.sort_values(["recall", "tested"], ascending=[True, False], kind="stable")
