"""Each remedy against none."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.remedies import points_with_remedies, tau_paths, under_each_remedy
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, FigureBlock, MissingBlock, TableBlock
from orchestrator.report.formatting import DIFFERENCE_MARKS, format_difference, without_empty_columns
from orchestrator.report.plots.remedies import plot_tau_paths
from search_spaces.remedies import REMEDIES, why_not_applicable

MOST_POINTS = 6
METRIC_COLUMNS = {
    "Head": "head_accuracy",
    "Tail": "tail_accuracy",
    "Many-shot": "many_shot_accuracy",
    "Medium-shot": "medium_shot_accuracy",
    "Few-shot": "few_shot_accuracy",
}


def remedy_comparisons(results: StudyResults) -> Iterator[Block]:
    """Compare all the remedies that have been fitted to a point's trials."""
    points = points_with_remedies(results)
    if not points:
        yield MissingBlock(
            "Remedies", "a cell with remedy: best, or with any remedy. Adding one retrains nothing"
        )
    for number, point in enumerate(points[:MOST_POINTS], start=1):
        variants = under_each_remedy(point)
        subject = (
            f"{point.point.experiment}, {point.method.title} on {point.subset.classes:,} classes and "
            f"{point.subset.train_images:,} images"
        )
        yield TableBlock(f"remedies-{number}", f"Remedies: {subject}", _caption(variants), _table(variants))
        if paths := tau_paths(variants):
            caption = "Numbers are τ. These test accuracies show the trade; they chose nothing."
            figure = plot_tau_paths(paths, variants["none"])
            yield FigureBlock(f"tau-{number}", f"Head against tail as τ varies: {subject}", caption, figure)


def _caption(variants: dict[str, SeedAggregate]) -> str:
    if variants["none"].first.val_accuracy is None:
        choice = "There are no validation images, so nothing was chosen"
    elif "best" in variants:
        runs = variants["best"].runs
        picks = Counter(run.remedy for run in runs).most_common()
        choice = "Validation picked " + ", ".join(
            f"{name} at {count} of {len(runs)} seeds" for name, count in picks
        )
    else:
        best = max(variants, key=lambda name: variants[name].val_accuracy)
        choice = f"Of these, {best} is best on validation"
    reasons = [why_not_applicable(name, variants["none"].first.trial.spec) for name in REMEDIES]
    left_out = "".join(f" The {reason}." for reason in reasons if reason)
    many, few = variants["none"].first.shots
    return (
        f"{choice}. Test accuracy in percent, then the paired difference from none. {DIFFERENCE_MARKS} "
        f"Many-shot classes have over {many} training images, few-shot under {few}.{left_out}"
    )


def _table(variants: dict[str, SeedAggregate]) -> pd.DataFrame:
    rows = []
    for name, point in variants.items():
        row: dict[str, object] = {
            "Remedy": name,
            "Validation": "" if point.first.val_accuracy is None else point.val_accuracy,
        }
        headline = "Overall" if point.first.has_balanced_test else "Class accuracy"
        for column, metric in ({headline: "class_accuracy"} | METRIC_COLUMNS).items():
            estimate = point.estimate(metric)
            baseline = variants["none"].estimate(metric)
            if estimate and baseline:
                row[column] = estimate.value
                row[f"Δ {column.lower()}"] = "" if name == "none" else format_difference(estimate - baseline)
        rows.append(row | {"Marked": ", ".join(sorted(point.marks))})
    return without_empty_columns(pd.DataFrame(rows))
