"""One look for all figures. Series differ in marker or line as well as colour, so greyscale loses nothing."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from orchestrator.reports.intervals import Estimate

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<")
LINES = ("-", "--", ":", "-.")
GREY = "#666666"
RC: dict[str, Any] = {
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


def panels(count: int, across: int = 3, size: tuple[float, float] = (3.5, 3.2)) -> tuple[Figure, list[Axes]]:
    """Start a figure with some panels."""
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Figure(figsize=(max(5.6, across * size[0]), down * size[1] + 0.4), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def series(index: int, line: int = 0) -> dict[str, Any]:
    """Return the look of a series. Those with a broken line have hollow markers."""
    colour = COLOURS[index % len(COLOURS)]
    look = {"color": colour, "marker": MARKERS[index % len(MARKERS)], "linestyle": LINES[line % len(LINES)]}
    return look | {"markerfacecolor": "white" if line else colour}


def plot_estimates(
    axes: Axes, xs: Sequence[float], estimates: Sequence[Estimate | None], **look: Any
) -> None:
    """Draw a line through estimates, with their intervals."""
    known = [(x, one) for x, one in zip(xs, estimates, strict=True) if one]
    axes.plot([x for x, _ in known], [one.value for _, one in known], **look)
    for x, one in known:
        axes.vlines(
            x, *np.nan_to_num(one.interval, nan=one.value), color=look["color"], linewidth=0.8, alpha=0.6
        )


def log_axis(axes: Axes, which: str, ticks: Iterable[float] = ()) -> None:
    """Make an axis logarithmic, with plain numbers: at `ticks` if they are few, else at round ones."""
    axes.set(**{f"{which}scale": "log"})
    axis, ticks = getattr(axes, f"{which}axis"), sorted(set(ticks))
    low, high = getattr(axes, f"get_{which}lim")()
    apart = all(math.log(b / a) > math.log(high / low) / 28 for a, b in itertools.pairwise(ticks))
    if 0 < len(ticks) <= 8 and apart:
        axis.set_ticks(ticks)
    else:
        axis.set_major_locator(
            LogLocator(
                subs=(1,) if high / low > 300 else (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 4, 5, 7)
            )
        )
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
    )
    axis.set_minor_formatter(NullFormatter())
    axis.set_minor_locator(NullLocator())


def legend_below(figure: Figure, across: int = 3) -> None:
    """Put one legend under the panels, where it hides no data."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        longest = max(map(len, entries))
        across = max(1, min(across, len(entries), int(figure.get_figwidth() / (0.065 * longest + 0.7))))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=across)
        figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(len(entries) / across))


def clip(text: str, most: int = 34) -> str:
    """Shorten a user's text to fit a figure."""
    return text if len(text) <= most else text[: most - 1] + "…"
