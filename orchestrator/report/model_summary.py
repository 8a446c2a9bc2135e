"""A model and its triage in sentences: for the terminal, the model card and the report."""

import math
from collections import Counter

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.model_summary import ClassRange, ModelSummary, weakest_classes
from orchestrator.analysis.statistics.intervals import Estimate
from orchestrator.analysis.triage.fitting import ModelTriage, TriageOutcome
from orchestrator.report.caveats import explain
from orchestrator.report.formatting import format_estimate, with_marks, without_empty_columns
from search_spaces.wording import counted, name_some

GAP_WORTH_SAYING = 1
SMALLEST_SHOWN = 0.05
MOST_WEAK = 5


CURVE_PRECISIONS = (80, 90, 95, 98, 99)
NO_TRIAGE = "It has no thresholds for triage, which need folds, or validation images of all its classes."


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
    if summary.selection_bias >= SMALLEST_SHOWN:
        rivals = counted(summary.rivals, "rival")
        sentences.append(
            f"It was chosen over {rivals} on the same images, for which "
            f"{summary.selection_bias:.1f} points are taken off."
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
    """Say which images an accuracy applies to. Where grouping lowers it, give the other figure too."""
    text = f"That is for {summary.holds_for}"
    if summary.grouped_by:
        reasons = ", and by ".join(summary.grouped_by)
        text += f": images were kept together by {reasons}, which leaves {summary.group_count}"
    ungrouped = summary.run.result.ungrouped_class_accuracy
    if ungrouped and summary.class_accuracy and ungrouped >= summary.class_accuracy.value + GAP_WORTH_SAYING:
        text += (
            f". Random folds would have said {ungrouped:.1f}%, which holds only for images whose relatives the "
            "model has trained on"
        )
    return f"{text}."


def describe_caveats(run: CellResult) -> list[str]:
    """Say why a model's figures are marked, if they are."""
    return [f"This model is marked [{caveat.word}]. {explain(caveat)}" for caveat in run.caveats]


def _with_interval(estimate: Estimate) -> str:
    low, high = estimate.interval
    interval = (
        "too few groups for an interval" if math.isnan(low) else f"95% interval {low:.1f} to {high:.1f}"
    )
    if estimate.uncertainty.is_within_groups:
        interval += " for these very groups, since they are few"
    return with_marks(f"{estimate.value:.1f}% ({interval})", estimate.marks)


def _describe_range(classes: ClassRange) -> str:
    sizes = (
        f"{classes.fewest:,} to {classes.most:,}" if classes.fewest < classes.most else f"{classes.most:,}"
    )
    return f"{_with_interval(classes.class_accuracy)}, over {counted(classes.classes, 'class')} of {sizes} images"


def describe_acceptance(outcome: TriageOutcome) -> str:
    """Say how many images need no look."""
    if outcome.precision is None:
        return (
            f"No prediction is accepted unseen: no thresholds reached {outcome.promised:g}% precision on images that "
            "did not set them. The model is not that sure, or there are too few images to show it. A lower "
            "trust.accept, or a higher trust.escape, may allow some."
        )
    share = f"{outcome.accepted:.0f}%" if outcome.accepted >= 1 else "Under 1%"
    return (
        f"{share} of images need no look: triage accepts them at a promised precision of "
        f"{outcome.promised:g}%, and {format_estimate(outcome.precision, unit='%')} of those were right."
    )


def describe_related_triage(triage: ModelTriage | None) -> list[str]:
    """Say what the second thresholds accept, if there are any."""
    if not (triage and triage.outcome.precision):
        return []
    return [
        f"Of images with relatives among the training images, {triage.outcome.accepted:.0f}% need no look, at a "
        f"precision of {format_estimate(triage.outcome.precision, unit='%')}. `longtail predict --triage` sees which "
        "kind it is given, and says what accuracy to expect."
    ]


def describe_triage(triage: ModelTriage) -> list[str]:
    """Say what was measured beside the share that is accepted, and how."""
    outcome = triage.outcome
    bases = Counter(triage.fitted.bases)
    sentences = []
    if outcome.precision:
        sentences.append(
            f"Averaged over the classes, {outcome.escapes:.1f}% of a class's images were accepted under a wrong name."
        )
    if outcome.rare_images and outcome.precision:
        sentences.append(
            f"Of {counted(outcome.rare_images, 'image')} of rare classes, {outcome.rare_accepted_as_common:,} would "
            "have been accepted as a common class, and so never seen."
        )
    sentences.append(
        f"{outcome.unknown:.0f}% of images of known classes are called unknown. The candidates hold the true class "
        f"{outcome.candidates_hold_truth:.0f}% of the time, with {outcome.mean_candidates:.1f} names on average."
    )
    if outcome.ranked_precision is not None:
        sentences.append(
            f"Of the images to review, {outcome.ranked:.0f}% get a higher rank, which was right for "
            f"{outcome.ranked_precision:.0f}% of those."
        )
    if bases["own"]:
        sentences.append(
            f"The threshold is higher for {counted(bases['own'], 'class')} on which the model is overconfident."
        )
    if bases["none"] and outcome.precision:
        sentences.append(f"No prediction is ever accepted for {counted(bases['none'], 'class')}.")
    where = (
        "Each fold is judged by thresholds from the other folds"
        if triage.run.folds
        else "The thresholds come from the validation images, and are judged on the test images"
    )
    sentences.append(f"{where}. Shares are for classes as frequent as in the collection.")
    return sentences


def triage_curve(triage: ModelTriage) -> list[TriageOutcome]:
    """Measure triage at the usual precisions, and at the one that was asked for."""
    others = [
        triage.outcome_at(precision) for precision in CURVE_PRECISIONS if precision != triage.outcome.promised
    ]
    return sorted([triage.outcome, *others], key=lambda outcome: outcome.promised)


def curve_table(curve: list[TriageOutcome]) -> pd.DataFrame:
    """Make a row for each precision."""
    rows = [
        {
            "trust.accept": f"{outcome.promised:g}",
            "Accepted (%)": outcome.accepted,
            "Measured precision (%)": format_estimate(outcome.precision) if outcome.precision else "",
            "Rare images accepted as common": outcome.rare_accepted_as_common if outcome.rare_images else "",
        }
        for outcome in curve
    ]
    return without_empty_columns(pd.DataFrame(rows))
