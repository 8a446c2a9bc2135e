"""A table for each experiment, and each remedy against none, with paired differences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.differences import differences
from orchestrator.analysis.results.remedy_effects import points_with_remedies, tau_paths, under_each_remedy
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, FigureBlock, MissingBlock, TableBlock
from orchestrator.report.footnotes import OTHER_CLASSES
from orchestrator.report.formatting import (
    as_heading,
    format_difference,
    format_interval,
    format_spread,
    without_empty_columns,
)
from orchestrator.report.plots.comparisons import plot_tau_paths
from search_spaces.config.keys import as_text, last_part
from search_spaces.remedies import REMEDIES, why_not_applicable

SPREAD_COLUMNS = {"Accuracy": "accuracy", "Head": "head_accuracy", "Tail": "tail_accuracy"}
CAPTION = "Test accuracy in percent: mean ± sample standard deviation over n seeds."
DIFFERENCE_NOTE = (
    "Each Δ is the paired difference in class accuracy from the cell that has that key's first value and is otherwise "
    "the same."
)
UNBALANCED_NOTE = (
    "Classes have unequal numbers of test images, so the interval is of class accuracy, in which every class counts "
    "alike."
)
MAIN_COLUMNS = [
    "experiment",
    "seed",
    "trial",
    "method",
    "remedy",
    "learning",
    "classes",
    "train_images",
    "epochs",
    "best_epoch",
    "val_accuracy",
    "class_accuracy",
    "accuracy",
    "head_accuracy",
    "tail_accuracy",
]


MOST_POINTS = 6
METRIC_COLUMNS = {
    "Head": "head_accuracy",
    "Tail": "tail_accuracy",
    "Many-shot": "many_shot_accuracy",
    "Medium-shot": "medium_shot_accuracy",
    "Few-shot": "few_shot_accuracy",
}


def experiment_tables(results: StudyResults) -> Iterator[Block]:
    """Compare each experiment's finished points."""
    explained: set[str] = set()
    for number, name in enumerate(results.study.experiments, start=1):
        points = [point for point in results.points if point.point.experiment == name]
        if not points:
            continue
        first_values = next(point.grid for point in results.study.points if point.experiment == name)
        by_grid = {repr(point.point.grid): point for point in points}
        rows = [_describe_point(point) | _differences(point, first_values, by_grid) for point in points]
        table = without_empty_columns(pd.DataFrame(rows).fillna(""))
        notes = [CAPTION, DIFFERENCE_NOTE] if table.columns.str.startswith("Δ").any() else [CAPTION]
        captions = [note for note in notes if note not in explained]
        explained.update(notes)
        if all(point.first.has_balanced_test for point in points):
            table = table.drop(columns="Accuracy").rename(columns={"Class accuracy": "Accuracy"})
        else:
            captions.append(UNBALANCED_NOTE)
        captions += _other_differences(points)
        yield TableBlock(f"experiment-{number}", name, " ".join(captions), table)


def _describe_point(point: SeedAggregate) -> dict[str, object]:
    return {
        **point.first.cell.place,
        "Classes": point.subset.classes,
        "Images": point.subset.train_images,
        "n": len(point.runs),
        "Class accuracy": format_spread(point.spread("class_accuracy")),
        "Interval": format_interval(point.class_accuracy),
        **{
            column: format_spread(point.spread(metric), marked=False)
            for column, metric in SPREAD_COLUMNS.items()
        },
    }


def _other_differences(points: Sequence[SeedAggregate]) -> list[str]:
    """Name the settings that follow from the grid, but for those that a variant's name stands for."""
    cells = [point.first.cell for point in points]
    shown = {key for cell in cells for key in (*cell.place, *cell.point.variant_keys)}
    keys = dict.fromkeys(key for cell in cells for key in differences(cell, cells[0], shown))
    return [f"The rows also differ in {', '.join(keys)}."] if keys else []


def _differences(
    point: SeedAggregate, first_values: Mapping[str, Any], by_grid: Mapping[str, SeedAggregate]
) -> dict[str, object]:
    """Compare a point, key by key, with the one that has that key's first value."""
    differences: dict[str, object] = {}
    for key, first_value in first_values.items():
        baseline = by_grid.get(repr(point.point.grid | {key: first_value}))
        text = ""
        if baseline and baseline is not point:
            text = format_difference(point.class_accuracy - baseline.class_accuracy)
            if set(point.subset.labels) != set(baseline.subset.labels):
                text += f" {OTHER_CLASSES}"
        differences[f"Δ from {last_part(key)} {as_text(first_value)}"] = text
    return differences


def every_cell(results: StudyResults, rows: pd.DataFrame) -> Iterator[Block]:
    """Show the main columns of `results.csv`."""
    if len(rows):
        table = rows[MAIN_COLUMNS].dropna(axis=1, how="all").rename(columns=as_heading)
        table.insert(1, "Grid", [run.cell.at for run in results.cells])
        table = without_empty_columns(table)
        yield TableBlock(
            "results", "Every cell", "results.csv has these rows with all their settings and metrics.", table
        )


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
        best = max(variants, key=lambda name: variants[name].merit)
        choice = f"Of these, {best} is best on validation"
    reasons = [why_not_applicable(name, variants["none"].first.trial.spec) for name in REMEDIES]
    left_out = "".join(f" The {reason}." for reason in reasons if reason)
    many, few = variants["none"].first.shots
    return (
        f"{choice}. Test accuracy in percent, then the paired difference from none. "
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
