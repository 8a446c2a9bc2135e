"""A comparison table as a plot: lines along a numeric key, or else a row of points for each row."""

import io
import itertools
from collections import defaultdict
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from orchestrator.analysis.results.comparison import Comparison, Entry, Place, as_number
from orchestrator.report.comparison_table import group_name
from orchestrator.report.formatting import metric_digits, metric_heading
from orchestrator.report.plots.style import (
    COLOURS,
    RC_PARAMS,
    legend_below,
    log_axis,
    make_panels,
    mark,
    plot_estimates,
    series_style,
    shorten,
    wrapped,
)

DPI = 200
# The ratio of the largest value to the smallest from which an axis is logarithmic
LOGARITHMIC_FROM = 8
INCHES_PER_POINT = 0.22


def as_figure_file(comparison: Comparison, ending: str) -> bytes:
    """Draw the comparison as a PDF or a PNG."""
    file = io.BytesIO()
    with matplotlib.rc_context(matplotlib.rcParamsDefault | RC_PARAMS):
        plot_table(comparison).savefig(file, format=ending, dpi=DPI, metadata={"CreationDate": None})
    return file.getvalue()


def plot_table(comparison: Comparison) -> Figure:
    """Draw means over seeds with their 95% intervals, in a panel for each metric."""
    entries = list(comparison.entries.values())
    numeric_keys = [key for key in comparison.row_keys + comparison.column_keys if _is_an_axis(key, entries)]
    figure = _plot_lines(comparison, numeric_keys[-1]) if numeric_keys else _plot_points(comparison)
    legend_below(figure, across=4)
    return figure


def _is_an_axis(key: str, entries: Sequence[Entry]) -> bool:
    numbers = {as_number(entry.values.get(key, "")) for entry in entries}
    return None not in numbers and len(numbers) > 1


def _panels_across(panels: int) -> int:
    """Keep the text legible at the width of a page."""
    return 2 if panels == 4 else 3


def _metric_label(metric: str) -> str:
    return metric_heading(metric) + (" (%)" if metric_digits(metric) == ".1f" else "")


def _plot_lines(comparison: Comparison, x_key: str) -> Figure:
    """Along a key of the columns, each row is a line. Along one of the rows, each column is."""
    line_keys, panel_keys = comparison.row_keys, comparison.column_keys
    if x_key not in panel_keys:
        line_keys, panel_keys = line_keys + panel_keys, []
    line_keys, panel_keys = ([key for key in keys if key != x_key] for keys in (line_keys, panel_keys))
    groups: dict[Place, dict[Place, dict[float, Entry]]] = defaultdict(lambda: defaultdict(dict))
    for entry in comparison.entries.values():
        groups[entry.place(panel_keys)][entry.place(line_keys)][as_number(entry.values[x_key]) or 0.0] = entry
    names = list(dict.fromkeys(line for lines in groups.values() for line in lines))
    xs = sorted({x for lines in groups.values() for line in lines.values() for x in line})
    metrics = comparison.metrics
    across = len(metrics) if len(metrics) > 1 < len(groups) else _panels_across(len(groups) * len(metrics))
    figure, panels = make_panels(len(groups) * len(metrics), across=across)
    for axes, (group, metric) in zip(panels, itertools.product(groups, metrics), strict=True):
        for name, line in groups[group].items():
            index = names.index(name)
            estimates = {x: line[x].estimate(metric) for x in sorted(line)}
            style = series_style(index, index // len(COLOURS), label=shorten(group_name(line_keys, name), 60))
            plot_estimates(axes, estimates, **style)
        axes.set(title=wrapped(group_name(panel_keys, group), 45), xlabel=x_key, ylabel=_metric_label(metric))
        if 0 < xs[0] <= xs[-1] / LOGARITHMIC_FROM:
            axes.set_xlim(xs[0] / 1.15, xs[-1] * 1.15)
            log_axis(axes, "x", xs)
        elif len(xs) <= 8:
            axes.set_xticks(xs)
    return figure


def _plot_points(comparison: Comparison) -> Figure:
    rows, columns = comparison.rows, comparison.columns
    height = 0.5 + INCHES_PER_POINT * len(rows) * max(1, 0.7 * len(columns))
    across = _panels_across(len(comparison.metrics))
    figure, panels = make_panels(len(comparison.metrics), across=across, size=(3.5, height))
    labels = [shorten(", ".join(filter(None, row))) for row in rows]
    for number, (axes, metric) in enumerate(zip(panels, comparison.metrics, strict=True)):
        for (row, column), entry in comparison.entries.items():
            if estimate := entry.estimate(metric):
                index = columns.index(column)
                y = rows.index(row) + 0.7 * (index + 0.5) / len(columns) - 0.35
                style = series_style(
                    index, linestyle="none", label=group_name(comparison.column_keys, column)
                )
                axes.hlines(y, *estimate.interval, color=style["color"], linewidth=1)
                axes.plot(estimate.value, y, **style)
                mark(axes, estimate.value, y, estimate.marks)
        axes.set_yticks(range(len(rows)), labels if number % across == 0 else [""] * len(rows))
        axes.set(xlabel=_metric_label(metric), ylim=(len(rows) - 0.5, -0.5))
    return figure
