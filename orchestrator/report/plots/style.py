"""One look for all figures. Series differ in marker or line as well as colour, so greyscale loses nothing."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from orchestrator.analysis.statistics.intervals import Estimate

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<")
LINES = ("-", "--", ":", "-.")
GREY = "#666666"
RED = "#B00020"
POINT_LABEL = "point label"
# In points
LABEL_SHIFTS = (0, 9, -9, 18, -18, 27, -27, 36, -36)
RC_PARAMS: dict[str, Any] = {
    "text.parse_math": False,  # a label such as $x$ stays text
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 3,
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "pdf.fonttype": 42,
}


def make_panels(
    count: int, across: int = 3, size: tuple[float, float] = (3.5, 3.2)
) -> tuple[Figure, list[Axes]]:
    """Start a figure with some panels, each of this width and height in inches."""
    across = min(across, count)
    down = math.ceil(count / across)
    width, height = size
    figure = Figure(figsize=(max(5.6, across * width), down * height + 0.4), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def series_style(index: int, line: int = 0, **overrides: Any) -> dict[str, Any]:
    """Return the look of a series. Those with a broken line have hollow markers."""
    colour = COLOURS[index % len(COLOURS)]
    style = {
        "color": colour,
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": LINES[line % len(LINES)],
        "markerfacecolor": "white" if line else colour,
    }
    return style | overrides


def published_style(index: int, line: int = 0, **overrides: Any) -> dict[str, Any]:
    """Return the look of a paper's own figures, beside the series with this index."""
    return series_style(index, line, color=GREY, markerfacecolor=GREY, alpha=0.6, **overrides)


def ring(axes: Axes, x: Any, y: Any, label: str | None = None) -> None:
    """Mark the point that was chosen."""
    axes.plot(x, y, "o", color="black", markersize=11, markerfacecolor="none", label=label)


def mark(axes: Axes, x: float, y: float, marks: Iterable[str]) -> None:
    """Cross out a point that rests on a cell which has not learnt, or which ran other code."""
    if words := ", ".join(sorted(marks)):
        axes.plot(
            x, y, "x", color=RED, markersize=11, markeredgewidth=1.3, label=f"Marked: {words}", zorder=3
        )


def label_point(
    axes: Axes, text: str, at: tuple[float, float], offset: tuple[float, float], **style: Any
) -> None:
    """Write a number beside a point."""
    axes.annotate(
        text, at, xytext=offset, textcoords="offset points", gid=POINT_LABEL, **{"fontsize": 7.5, **style}
    )


def part_labels(figure: Figure) -> None:
    """Move each point's label up or down until it covers no earlier one. This lays the figure out."""
    for axes in figure.axes:
        labels = [
            text for text in axes.texts if isinstance(text, Annotation) and text.get_gid() == POINT_LABEL
        ]
        if len(labels) < 2:
            continue
        figure.draw_without_rendering()
        for index, label in enumerate(labels):
            across, up = label.xyann
            for shift in LABEL_SHIFTS:
                label.xyann = (across, up + shift)
                if not label.get_window_extent().count_overlaps(
                    [other.get_window_extent() for other in labels[:index]]
                ):
                    break


def plot_estimates(axes: Axes, estimates: Mapping[Any, Estimate | None], **style: Any) -> None:
    """Draw a line through estimates by their x, with their intervals."""
    known = {x: estimate for x, estimate in estimates.items() if estimate}
    axes.plot(list(known), [estimate.value for estimate in known.values()], **style)
    for x, estimate in known.items():
        low, high = np.nan_to_num(estimate.interval, nan=estimate.value)
        axes.vlines(x, low, high, color=style["color"], linewidth=0.8, alpha=0.6)
        mark(axes, x, estimate.value, estimate.marks)


def log_axis(axes: Axes, which: str, ticks: Iterable[float] = ()) -> None:
    """Make an axis logarithmic, with plain numbers: at `ticks` if they are few, else at round ones."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axes.get_xlim() if which == "x" else axes.get_ylim()
    ticks = sorted(set(ticks))
    least_gap = math.log(high / low) / 28
    are_apart = all(math.log(right / left) > least_gap for left, right in itertools.pairwise(ticks))
    if 0 < len(ticks) <= 8 and are_apart:
        axis.set_ticks(ticks)
    else:
        axis.set_major_locator(LogLocator(subs=_ticks_per_decade(high / low)))
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
    )
    axis.set_minor_formatter(NullFormatter())
    axis.set_minor_locator(NullLocator())


def _ticks_per_decade(span: float) -> tuple[float, ...]:
    if span > 300:
        return (1,)
    if span > 8:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 4, 5, 7)


def legend_below(figure: Figure, across: int = 3) -> None:
    """Put one legend under the panels, where it hides no data."""
    handles_by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    if not handles_by_label:
        return
    entry_inches = 0.065 * max(len(label) for label in handles_by_label) + 0.7
    columns = max(1, min(across, len(handles_by_label), int(figure.get_figwidth() / entry_inches)))
    rows = math.ceil(len(handles_by_label) / columns)
    figure.legend(
        handles_by_label.values(), handles_by_label.keys(), loc="outside lower center", ncols=columns
    )
    figure.set_figheight(figure.get_figheight() + 0.17 * rows)


def wrapped(text: str, width: int) -> str:
    """Break a title into lines, so that none of it is cut off."""
    return "\n".join(textwrap.wrap(text, width))


def shorten(text: str, most: int = 34) -> str:
    """Shorten a user's text to fit a figure."""
    return text if len(text) <= most else text[: most - 1] + "…"
