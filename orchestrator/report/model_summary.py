"""A model's summary in sentences, for the terminal and for the report."""

import math

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.mistakes import weakest_classes
from orchestrator.analysis.results.model_summary import ClassRange, ModelSummary
from orchestrator.analysis.statistics.intervals import Estimate
from orchestrator.report.formatting import with_marks
from search_spaces.wording import counted, name_some

GAP_WORTH_SAYING = 1
SMALLEST_SHOWN = 0.05
MOST_WEAK = 5


def describe_model(summary: ModelSummary) -> list[str]:
    """Say how accurate a model is, on which classes, and what could not be measured."""
    run = summary.run
    if summary.class_accuracy is None:
        return ["Accuracy could not be measured: no class has images from two groups, or a fold diverged."]
    tested = counted(len(run.targets), "image")
    where = f"{tested} of the test split"
    if run.folds:
        where = f"{tested}, each held out once in {counted(len(run.folds), 'fold')}"
    sentences = [f"Class-averaged accuracy: {_with_interval(summary.class_accuracy)}, on {where}."]
    if summary.is_gain_on_some_folds:
        sentences.append("That is its gain on those images, added to its best rival's accuracy on all folds.")
    if summary.allowance >= SMALLEST_SHOWN:
        rivals = counted(summary.rivals, "rival")
        sentences.append(
            f"It was chosen over {rivals} on the same images, for which {summary.allowance:.1f} points are taken off."
        )
    sentences.append(describe_reach(summary))
    if summary.common and summary.rare:
        sentences.append(f"Common classes: {_describe_range(summary.common)}.")
        sentences.append(f"Rare classes: {_describe_range(summary.rare)}.")
    if len(weakest := weakest_classes(run)):
        named = [
            f"{row.label!r} ({row.right} of {row.tested} right)" for row in weakest[:MOST_WEAK].itertuples()
        ]
        sentences.append(f"Weakest classes: {', '.join(named)}.")
    if summary.unmeasured:
        reason = (
            "one image or one group" if run.folds and not run.cell.settings.tested_folds else "no test image"
        )
        sentences.append(
            f"Trained on but not measured: {counted(len(summary.unmeasured), 'class')} with {reason} "
            f"({name_some(summary.unmeasured, 3)})."
        )
    return sentences


def describe_reach(summary: ModelSummary) -> str:
    """Say which images an accuracy holds for. Where keeping relatives together lowers it, give the other figure too."""
    text = f"That is for {summary.holds_for}"
    if summary.grouped_by:
        groups = counted(summary.groups, "group")
        text += f": images were kept together by {', and by '.join(summary.grouped_by)}, in {groups}"
    ungrouped = summary.run.result.ungrouped_class_accuracy
    if ungrouped and summary.class_accuracy and ungrouped >= summary.class_accuracy.value + GAP_WORTH_SAYING:
        text += (
            f". Random folds would have said {ungrouped:.1f}%, which holds only for images whose relatives the "
            "model has trained on"
        )
    return f"{text}."


def describe_caveats(run: CellResult) -> list[str]:
    """Say why a model's figures are marked, if they are."""
    return [f"This model is marked [{word}]. {advice}" for word, advice in run.caveats]


def _with_interval(estimate: Estimate) -> str:
    low, high = estimate.interval
    interval = (
        "too few groups for an interval" if math.isnan(low) else f"95% interval {low:.1f} to {high:.1f}"
    )
    return with_marks(f"{estimate.value:.1f}% ({interval})", estimate.marks)


def _describe_range(classes: ClassRange) -> str:
    sizes = (
        f"{classes.fewest:,} to {classes.most:,}" if classes.fewest < classes.most else f"{classes.most:,}"
    )
    return f"{_with_interval(classes.class_accuracy)}, over {counted(classes.classes, 'class')} of {sizes} images"
