"""A table for each experiment: its grid, the spread over seeds, and paired differences."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.reports.blocks import Block, Table
from orchestrator.reports.findings import Findings, Pooled
from orchestrator.reports.intervals import Estimate
from search_spaces.config.keys import as_text

SPREADS = {
    "Accuracy": "accuracy",
    "Class accuracy": "class_accuracy",
    "Head": "head_accuracy",
    "Tail": "tail_accuracy",
}
CAPTION = (
    "Test accuracy in percent: mean ± sample standard deviation over n seeds. Each Δ is the paired difference from "
    "the cell that has that key's first value and is otherwise the same, with its 95% interval; * "
    "marks one that excludes 0."
)
UNLIKE = "† marks a difference between tests of different classes, where fewer classes are an easier task."


def difference(change: Estimate) -> str:
    """Write a paired difference, marked if its interval excludes zero."""
    return change.text("+.1f") + (" *" if change.differs_from(0) else "")


def experiment_tables(findings: Findings) -> Iterator[Block]:
    """Compare each experiment's finished points."""
    declared = findings.plan.study.points
    for number, name in enumerate(dict.fromkeys(point.experiment for point in declared), 1):
        points = [one for one in findings.points if one.point.experiment == name]
        first = next(point.grid for point in declared if point.experiment == name)
        by_grid = {repr(one.point.grid): one for one in points}
        rows = []
        for one in points:
            row = _row(one)
            for key, value in first.items():
                base = by_grid.get(repr(one.point.grid | {key: value}))
                row[f"Δ from {key.rpartition('.')[2]} {as_text(value)}"] = (
                    _change(one, base) if base and base is not one else ""
                )
            rows.append(row)
        if rows:
            table = pd.DataFrame(rows).fillna("")
            if table["Class accuracy"].equals(table["Accuracy"]):
                table["Class accuracy"] = ""
            unlike = len({frozenset(one.draw.labels) for one in points}) > 1
            yield Table(
                f"experiment-{number}",
                name,
                " ".join([CAPTION] * (number == 1) + [UNLIKE] * unlike),
                table.loc[:, (table != "").any()],
            )


def _change(one: Pooled, base: Pooled) -> str:
    return difference(one.accuracy - base.accuracy) + (
        "" if set(one.draw.labels) == set(base.draw.labels) else " †"
    )


def _row(one: Pooled) -> dict[str, object]:
    row: dict[str, object] = {
        key: as_text(value) for key, value in (one.point.grid | one.first.cell.searched).items()
    }
    row |= {"Classes": len(one.draw.counts), "Images": sum(one.draw.counts), "n": len(one.runs)}
    row |= {name: one.spread(metric) for name, metric in SPREADS.items()}
    row["Interval"] = one.accuracy.text().partition("(")[2][:-1]
    return row
