"""Uniform against natural sampling: the paper's Figures 3 and 4."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.analysis.results.recipes import HeadTailPoint
from orchestrator.report.formatting import head_tail_name, with_marks
from orchestrator.report.plots.style import (
    COLOURS,
    GREY,
    legend_below,
    log_axis,
    make_panels,
    plot_estimates,
    series_style,
    wrapped,
)

PANEL_TITLES = {
    "accuracy": "(a) All classes",
    "head_accuracy": "(b) Head classes",
    "tail_accuracy": "(c) Tail classes",
}


class SamplingPair(NamedTuple):
    """One dataset under both samplings."""

    natural: HeadTailPoint
    uniform: HeadTailPoint


def plot_errors_by_sampling(all_series: Sequence[Sequence[SamplingPair]]) -> Figure:
    """Draw error as the head grows: a colour for each series, and a line for each sampling."""
    figure, panels = make_panels(3)
    for axes, (metric, title) in zip(panels, PANEL_TITLES.items(), strict=True):
        for index, series in enumerate(all_series):
            first = series[0].natural
            name = f"{head_tail_name(first)} of {first.tail_images:,}"
            natural = {pair.natural.head_images: pair.natural.error(metric) for pair in series}
            uniform = {pair.uniform.head_images: pair.uniform.error(metric) for pair in series}
            plot_estimates(axes, natural, label=f"{name}: natural", **series_style(index, line=0))
            plot_estimates(axes, uniform, label=f"{name}: uniform", **series_style(index, line=1))
        axes.set(title=title, xlabel="Images per head class", ylabel="Test error (%)")
        log_axis(axes, "x", (pair.natural.head_images for series in all_series for pair in series))
    legend_below(figure, across=4)
    return figure


def plot_classes_by_sampling(pairs: Sequence[SamplingPair]) -> Figure:
    """Draw each class's accuracy under one sampling against that under the other."""
    figure, panels = make_panels(len(pairs), across=2, size=(4.4, 4.2))
    for axes, (natural, uniform) in zip(panels, pairs, strict=True):
        accuracies = np.column_stack(
            [uniform.aggregate.accuracy_by_rank, natural.aggregate.accuracy_by_rank]
        ).round()
        head = accuracies[: natural.head_classes]
        tail = accuracies[natural.head_classes :]
        axes.plot([0, 100], [0, 100], color=GREY, linewidth=0.8)
        _scatter_classes(
            axes, tail, area=22, label="Tail classes", marker="o", color=COLOURS[0], edgecolors="none"
        )
        _scatter_classes(
            axes, head, area=80, label="Head classes", marker="*", color=COLOURS[1], edgecolors="black"
        )
        axes.set(
            xlabel="Accuracy, uniform sampling (%)", ylabel="Accuracy, natural sampling (%)", aspect="equal"
        )
        title = f"{head_tail_name(natural)}; {natural.head_images:,} and {natural.tail_images:,} images"
        axes.set_title(wrapped(with_marks(title, natural.aggregate.marks | uniform.aggregate.marks), 50))
    legend_below(figure)
    return figure


def _scatter_classes(axes: Axes, accuracies: np.ndarray, area: float, **style: Any) -> None:
    """Draw classes with the same two accuracies as one larger mark."""
    classes_at = Counter(map(tuple, accuracies))
    xs, ys = np.array(list(classes_at)).T
    axes.scatter(xs, ys, s=area * np.sqrt(list(classes_at.values())), alpha=0.6, linewidths=0.5, **style)
