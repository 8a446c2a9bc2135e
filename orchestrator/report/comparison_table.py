"""A comparison as one table: in numbers, in Markdown, or in LaTeX."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.analysis.results.comparison import Comparison, Place
from orchestrator.analysis.results.differences import as_settings
from orchestrator.rendering import as_markdown
from orchestrator.report.footnotes import WITHIN_GROUPS, footnotes
from orchestrator.report.formatting import (
    SELF_EVIDENT,
    as_latex,
    format_number,
    format_spread,
    latex_notes,
    metric_digits,
    metric_heading,
    verdict_mark,
    with_marks,
)
from search_spaces.config.keys import last_part
from search_spaces.metrics import SHOT_METRICS


class Shown(NamedTuple):
    """The text of one cell of the table."""

    text: str
    is_best: bool = False


def as_numbers(comparison: Comparison) -> pd.DataFrame:
    """Give a row for each place in the table, columns for each metric, and then the other settings that differ."""
    rows = []
    differing = dict.fromkeys(
        key for place in comparison.entries for key in comparison.other_differences(*place)
    )
    for (row, column), entry in comparison.entries.items():
        values: dict[str, Any] = dict(
            zip(comparison.row_keys + comparison.column_keys, row + column, strict=True)
        )
        values["seeds"] = len(entry.point.runs) if entry.point else 0
        values["marks"] = ", ".join(sorted(entry.point.marks)) if entry.point else entry.first.learning
        for metric in comparison.metrics:
            spread = entry.spread(metric)
            values |= {metric: spread and spread.mean, f"{metric}_std": spread and spread.deviation}
            values[f"{metric}_is_best"] = comparison.is_best(row, column, metric)
            if comparison.baseline:
                change = comparison.difference(row, column, metric)
                low, high = change.interval if change else (math.nan, math.nan)
                values[f"{metric}_difference"] = change.value if change else math.nan
                values |= {f"{metric}_difference_low": low, f"{metric}_difference_high": high}
                values[f"{metric}_differs"] = bool(change and change.differs_from(0))
        rows.append(values | {key: entry.values.get(key, "") for key in differing})
    return pd.DataFrame(rows)


def _headings(comparison: Comparison) -> list[str]:
    """Name the columns under each group. The difference follows the first metric."""
    first, *others = map(metric_heading, comparison.metrics)
    return [first, *["Δ"] * bool(comparison.baseline), *others]


def group_name(keys: Sequence[str], place: Place) -> str:
    """Name a row or a column by its values, each after its key unless it speaks for itself."""
    pairs = zip(keys, place, strict=True)
    return ", ".join(
        value if key in ("study", "test", "experiment", *SELF_EVIDENT) else f"{last_part(key)} {value}"
        for key, value in pairs
        if value
    )


def _cells(comparison: Comparison, row: Place, column: Place) -> list[Shown]:
    entry = comparison.entries.get((row, column))
    if entry is None or entry.point is None:
        note = with_marks("", [entry.first.learning]).strip() if entry else ""
        return [Shown(note)] + [Shown("")] * (len(_headings(comparison)) - 1)
    first, *others = (
        Shown(
            format_spread(entry.spread(metric), metric_digits(metric)),
            comparison.is_best(row, column, metric),
        )
        for metric in comparison.metrics
    )
    text = ""
    if change := comparison.difference(row, column, comparison.metrics[0]):
        verdict = verdict_mark(change) + f" {WITHIN_GROUPS}" * change.uncertainty.is_within_groups
        text = with_marks(
            format_number(change.value, "+" + metric_digits(comparison.metrics[0])) + verdict, change.marks
        )
    return [first, *[Shown(text)] * bool(comparison.baseline), *others]


def _body(comparison: Comparison) -> list[list[Shown]]:
    return [
        [
            *map(Shown, row),
            *(cell for column in comparison.columns for cell in _cells(comparison, row, column)),
        ]
        for row in comparison.rows
    ]


def notes(comparison: Comparison) -> list[str]:
    """Say what the table's figures and marks mean."""
    entries = comparison.entries.values()
    seeds = " or ".join(map(str, sorted({len(entry.point.runs) for entry in entries if entry.point})))
    texts = [cell.text for row in _body(comparison) for cell in row[len(comparison.row_keys) :]]
    sentences = [
        f"Test results in percent: mean ± sample standard deviation over {seeds} seed{'s' * (seeds != '1')}."
    ]
    if own_scales := [metric_heading(name) for name in comparison.metrics if metric_digits(name) != ".1f"]:
        sentences.append(f"On a scale of its own: {', '.join(own_scales)}.")
    if set(comparison.metrics) & set(SHOT_METRICS):
        bounds = dict.fromkeys(entry.first.shots for entry in entries)
        ranges = ", or ".join(
            f"over {many} training images, and few-shot ones under {few}" for many, few in bounds
        )
        sentences.append(f"Many-shot classes have {ranges}.")
    if len(sizes := sorted({len(entry.first.classes) for entry in entries})) > 1:
        sentences.append(f"The cells have from {sizes[0]:,} to {sizes[-1]:,} classes, and fewer are easier.")
    if comparison.baseline:
        sentences.append(
            f"Δ is the paired difference from {', '.join(comparison.baseline)}, on the same test images."
        )
    sentences.append(
        "A figure is bold only if it is better than each other in its column by more than chance allows."
    )
    return sentences + _other_differences(comparison) + footnotes(texts)


def _other_differences(comparison: Comparison) -> list[str]:
    """Name the settings that the rows and columns do not. A row is named alone where all its columns agree."""
    parts = []
    for row in comparison.rows:
        found = {
            column: as_settings(comparison.other_differences(row, column))
            for column in comparison.columns
            if (row, column) in comparison.entries
        }
        by_name = {" ".join(filter(None, row + column)): text for column, text in found.items()}
        if len(set(found.values())) == 1:
            by_name = {" ".join(filter(None, row)): next(iter(found.values()))}
        parts += [f"{name} has {text}" for name, text in by_name.items() if text]
    reference = " ".join(filter(None, comparison.reference[0] + comparison.reference[1]))
    return [f"Unlike {reference}, {'; '.join(parts)}."] if parts else []


def as_markdown_table(comparison: Comparison) -> str:
    """Write the table, with each group's name before its headings, and then the notes."""
    headings = [*comparison.row_keys]
    for column in comparison.columns:
        group = group_name(comparison.column_keys, column)
        headings += [f"{group}: {heading}" if group else heading for heading in _headings(comparison)]
    rows = [
        [f"**{as_markdown(text)}**" if is_best else as_markdown(text) for text, is_best in row]
        for row in _body(comparison)
    ]
    alignment = ["---"] * len(comparison.row_keys) + ["--:"] * (len(headings) - len(comparison.row_keys))
    lines = [f"| {' | '.join(cells)} |" for cells in (map(as_markdown, headings), alignment, *rows)]
    return "\n".join([*lines, "", as_markdown(" ".join(notes(comparison)))]) + "\n"


def as_latex_table(comparison: Comparison) -> str:
    """Write a `tabular` that needs the booktabs package, and then the notes."""
    headings = _headings(comparison)
    keys = len(comparison.row_keys)
    lines = [
        r"\providecommand{\resizebox}[3]{#3}% With graphicx, a table that is wider than the text shrinks to fit.",
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        f"\\begin{{tabular}}{{{'l' * keys}{'r' * len(headings) * len(comparison.columns)}}}",
        r"\toprule",
    ]
    if comparison.column_keys:
        names = [as_latex(group_name(comparison.column_keys, column)) for column in comparison.columns]
        starts = [keys + 1 + index * len(headings) for index in range(len(names))]
        lines.append(
            " & ".join([""] * keys + [f"\\multicolumn{{{len(headings)}}}{{c}}{{{name}}}" for name in names])
            + r" \\"
        )
        lines.append(" ".join(f"\\cmidrule(lr){{{start}-{start + len(headings) - 1}}}" for start in starts))
    lines += [
        " & ".join(map(as_latex, comparison.row_keys + headings * len(comparison.columns))) + r" \\",
        r"\midrule",
    ]
    for row in _body(comparison):
        cells = [f"\\textbf{{{as_latex(text)}}}" if is_best else as_latex(text) for text, is_best in row]
        lines.append(" & ".join(cells) + r" \\")
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        *latex_notes(notes(comparison)),
    ]
    return "\n".join(lines) + "\n"
