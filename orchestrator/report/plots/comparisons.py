"""Grid points compared with their intervals, and the trade between head and tail under a remedy."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.remedy_effects import TauPath
from orchestrator.report.plots.style import (
    label_point,
    legend_below,
    make_panels,
    mark,
    series_style,
    shorten,
)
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


def plot_tau_paths(paths: Sequence[TauPath], without_remedy: SeedAggregate) -> Figure:
    """Draw tail accuracy against head accuracy along each remedy's τ."""
    figure, (axes,) = make_panels(1, size=(5.8, 3.8))
    for index, path in enumerate(paths):
        style = series_style(index, index, markersize=2.5)
        axes.plot(path.head_accuracies, path.tail_accuracies, label=path.remedy, **style)
        _label_taus(axes, path, offset=(4, 4) if index else (-12, -11), colour=style["color"])
        chosen_style = series_style(index, index, markersize=10, linestyle="none", markeredgecolor="black")
        axes.plot(*_head_and_tail(path.chosen), label=f"{path.remedy}, τ from validation", **chosen_style)
    axes.plot(*_head_and_tail(without_remedy), "*", color="black", markersize=11, label="none")
    mark(axes, *_head_and_tail(without_remedy), without_remedy.marks)
    axes.set(xlabel="Head accuracy (%)", ylabel="Tail accuracy (%)")
    axes.margins(0.08)
    legend_below(figure)
    return figure


def _head_and_tail(point: SeedAggregate) -> tuple[float, float]:
    return point.mean("head_accuracy"), point.mean("tail_accuracy")


def _label_taus(axes: Axes, path: TauPath, offset: tuple[float, float], colour: str) -> None:
    """Label the round values of τ that are far enough apart to be read."""
    least_distance = max(np.ptp(path.head_accuracies), np.ptp(path.tail_accuracies), 10) / 7
    labelled: list[tuple[float, float]] = []
    for tau, head, tail in zip(path.taus, path.head_accuracies, path.tail_accuracies, strict=True):
        is_apart = all(math.dist((head, tail), other) > least_distance for other in labelled)
        if is_apart and round(tau, 1) == tau:
            labelled.append((head, tail))
            label_point(axes, f"{tau:g}", (head, tail), offset, color=colour)
