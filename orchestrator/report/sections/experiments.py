"""A table for each experiment, with the spread over seeds and paired differences, and one of every cell."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, TableBlock
from orchestrator.report.formatting import (
    DIFFERENCE_MARKS,
    as_heading,
    format_difference,
    format_interval,
    format_spread,
    without_empty_columns,
)
from search_spaces.config.keys import as_text, last_part

SPREAD_COLUMNS = {"Accuracy": "accuracy", "Head": "head_accuracy", "Tail": "tail_accuracy"}
CAPTION = (
    "Test accuracy in percent: mean ± sample standard deviation over n seeds. Each Δ is the paired difference from "
    f"the cell that has that key's first value and is otherwise the same. {DIFFERENCE_MARKS}"
)
UNBALANCED_NOTE = (
    "Classes have unequal numbers of test images, so the interval and each Δ are of class accuracy, in which every "
    "class counts alike."
)
OTHER_CLASSES_NOTE = (
    "† marks a difference between tests of different classes, where fewer classes are an easier task."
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


def experiment_tables(results: StudyResults) -> Iterator[Block]:
    """Compare each experiment's finished points."""
    for number, name in enumerate(results.study.experiments, start=1):
        points = [point for point in results.points if point.point.experiment == name]
        if not points:
            continue
        first_values = next(point.grid for point in results.study.points if point.experiment == name)
        by_grid = {repr(point.point.grid): point for point in points}
        rows = [_describe_point(point) | _differences(point, first_values, by_grid) for point in points]
        table = pd.DataFrame(rows).fillna("")
        captions = [CAPTION] if number == 1 else []
        if all(point.first.has_balanced_test for point in points):
            table = table.drop(columns="Accuracy").rename(columns={"Class accuracy": "Accuracy"})
        else:
            captions.append(UNBALANCED_NOTE)
        if len({frozenset(point.subset.labels) for point in points}) > 1:
            captions.append(OTHER_CLASSES_NOTE)
        yield TableBlock(f"experiment-{number}", name, " ".join(captions), without_empty_columns(table))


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
                text += " †"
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
