"""Every point of a study with its interval, in groups that trained on the same dataset."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.report.plots.style import legend_below, make_panels, mark, series_style, shorten
from search_spaces.methods import METHODS

INCHES_PER_ROW = 0.19


def plot_comparison(groups: Mapping[str, Sequence[tuple[str, SeedAggregate]]], metric_name: str) -> Figure:
    """Draw a row for each point, under a heading for its dataset. Each method has its own marker."""
    labels: list[str] = []
    headings = []
    figure, (axes,) = make_panels(
        1, size=(8.0, 0.5 + INCHES_PER_ROW * sum(len(group) + 1 for group in groups.values()))
    )
    for dataset, group in groups.items():
        headings.append(len(labels))
        labels.append(shorten(dataset, 60))
        for label, point in group:
            estimate = point.class_accuracy
            style = series_style(list(METHODS).index(point.method.name), linestyle="none")
            axes.hlines(
                len(labels),
                *np.nan_to_num(estimate.interval, nan=estimate.value),
                color=style["color"],
                linewidth=1,
            )
            axes.plot(estimate.value, len(labels), **style)
            mark(axes, estimate.value, len(labels), estimate.marks)
            labels.append(shorten(label, 60))
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for row in headings:
        axes.get_yticklabels()[row].set_fontweight("bold")
    axes.set(xlabel=f"Test {metric_name} (%)", ylim=(len(labels) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    legend_below(figure)
    return figure
