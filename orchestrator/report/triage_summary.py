"""What a model's triage buys, in sentences: for the terminal, the report and the model's card."""

from collections import Counter

import pandas as pd

from orchestrator.analysis.triage.fitting import ModelTriage, TriageOutcome
from orchestrator.report.formatting import format_estimate, without_empty_columns
from search_spaces.wording import counted

CURVE_PRECISIONS = (80, 90, 95, 98, 99)
NO_TRIAGE = "It has no thresholds for triage, which need folds, or validation images of all its classes."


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


def describe_triage(triage: ModelTriage) -> list[str]:
    """Say all that was measured, and how."""
    outcome = triage.outcome
    bases = Counter(triage.fitted.bases)
    sentences = [describe_acceptance(outcome)]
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
    sentences.append(
        f"Classes with a threshold of their own: {bases['own']:,}. Sharing one with classes of like size, for lack of "
        f"predictions: {bases['shared']:,}. Never accepted: {bases['none']:,}."
    )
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
