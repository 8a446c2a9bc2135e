"""What the head does for the tail, and the tail for the head: the paper's Figures 5 to 8."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.recipes import HeadTailPoint, RecipeGroup
from orchestrator.analysis.statistics.intervals import Estimate
from orchestrator.report.formatting import head_tail_name, with_marks
from orchestrator.report.plots.style import (
    COLOURS,
    GREY,
    label_point,
    legend_below,
    log_axis,
    make_panels,
    mark,
    plot_estimates,
    series_style,
    wrapped,
)

ERROR_BINS = np.linspace(0, 100, 11)
BAR_WIDTH = 0.25
BAR_SPACING = 0.27


def plot_tail_against_head(
    recipe: RecipeGroup, all_series: Sequence[Sequence[HeadTailPoint]], long_tail: SeedAggregate | None
) -> Figure:
    """Draw the tail's accuracy against the head's as the head grows, and beside it one long tail's errors."""
    figure, panels = make_panels(2 if long_tail else 1, size=(5.2, 3.9))
    axes = panels[0]
    for index, series in enumerate(all_series):
        heads = [point.mean("head_accuracy") for point in series]
        tails = [point.mean("tail_accuracy") for point in series]
        style = series_style(index)
        axes.plot(heads, tails, label=f"{head_tail_name(series[0])} of {series[0].tail_images:,}", **style)
        offset = (4, 5) if index % 2 == 0 else (4, -11)
        for point, head, tail in zip(series, heads, tails, strict=True):
            label_point(axes, f"{point.head_images:,}", (head, tail), offset, color=style["color"])
            mark(axes, head, tail, point.aggregate.marks)
    axes.set(
        title="(a) As the head grows",
        xlabel="Head accuracy (%)",
        ylabel="Tail accuracy (%)",
        xlim=(-3, 106),
        ylim=(-3, 106),
    )
    if long_tail:
        _draw_error_histogram(panels[1], recipe, long_tail, title_prefix="(b) ")
    legend_below(figure, across=4)
    return figure


def plot_error_histograms(recipe: RecipeGroup, long_tails: Sequence[SeedAggregate]) -> Figure:
    """Draw a histogram of class errors for each long tail."""
    figure, panels = make_panels(len(long_tails), across=2, size=(5.0, 3.2))
    for axes, long_tail in zip(panels, long_tails, strict=True):
        _draw_error_histogram(axes, recipe, long_tail)
    legend_below(figure, across=4)
    return figure


def _draw_error_histogram(
    axes: Axes, recipe: RecipeGroup, joint: SeedAggregate, title_prefix: str = ""
) -> None:
    """Draw the error rates of head and tail classes, in the joint model and in models of their own."""
    subset = joint.subset
    head_classes = subset.head_classes or 0
    alone = recipe.part_models(subset)
    _draw_part(axes, "Tail", joint.accuracy_by_rank[head_classes:], alone.tail, colour_index=0, hatch="")
    _draw_part(axes, "Head", joint.accuracy_by_rank[:head_classes], alone.head, colour_index=1, hatch="////")
    sizes = f"{head_classes:,} head, {subset.classes - head_classes:,} tail"
    title = f"{title_prefix}{sizes}; {subset.counts[0]:,} to {subset.counts[-1]:,} images"
    marks = {word for point in (joint, *alone) if point for word in point.marks}
    axes.set_title(wrapped(with_marks(title, marks), 56), pad=10)
    axes.set(xlabel="A class's test error (%)", ylabel="Share of the part's classes (%)", xlim=(0, 100))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.12)


def _draw_part(
    axes: Axes,
    name: str,
    joint_accuracies: np.ndarray,
    alone: SeedAggregate | None,
    colour_index: int,
    hatch: str,
) -> None:
    errors = _class_errors(joint_accuracies)
    if not len(errors):
        return
    colour = COLOURS[colour_index]
    along_the_top = axes.get_xaxis_transform()
    axes.hist(
        errors,
        ERROR_BINS,
        weights=np.full(len(errors), 100 / len(errors)),
        histtype="stepfilled",
        label=f"{name}, joint model",
        facecolor=(colour, 0.3),
        edgecolor=colour,
        hatch=hatch,
        linewidth=0.6,
    )
    axes.plot(errors.mean(), 1.0, transform=along_the_top, clip_on=False, **series_style(colour_index))
    if alone:
        errors = _class_errors(alone.accuracy_by_rank)
        shares = np.histogram(errors, ERROR_BINS)[0] * 100 / len(errors)
        bin_centres = (ERROR_BINS[:-1] + ERROR_BINS[1:]) / 2
        axes.plot(
            bin_centres, shares, label=f"{name}-only model", **series_style(colour_index, 1, markersize=3.5)
        )
        axes.plot(errors.mean(), 0.95, transform=along_the_top, **series_style(colour_index, 1))


def _class_errors(accuracies: np.ndarray) -> np.ndarray:
    return 100 - accuracies[np.isfinite(accuracies)]


def plot_head_errors(recipe: RecipeGroup, groups: Sequence[Sequence[HeadTailPoint]]) -> Figure:
    """Draw the head's error with and without the tail. Each group has the same head and tail classes."""
    figure, (uniform_axes, *panels) = make_panels(1 + len(groups))
    uniform_axes.set_title("(a) Uniform datasets")
    for index, (axes, points) in enumerate(zip(panels, groups, strict=True)):
        head_classes = points[0].head_classes
        name = head_tail_name(points[0])
        alone = {
            images: point.error() for images, point in recipe.learning_curves.get(head_classes, {}).items()
        }
        for panel in (uniform_axes, axes):
            plot_estimates(panel, alone, label=f"{head_classes:,} head classes alone", **series_style(index))
        uniform_curve = recipe.learning_curves.get(points[0].classes, {})
        with_equal_tail = {
            images: point.error("head_isolated_accuracy", head_classes)
            for images, point in uniform_curve.items()
        }
        plot_estimates(uniform_axes, with_equal_tail, label=f"{name}, equal counts", **series_style(index, 1))
        for line, tail_images in enumerate(sorted({point.tail_images for point in points})):
            errors = {
                point.head_images: point.error("head_isolated_accuracy")
                for point in points
                if point.tail_images == tail_images
            }
            style = series_style(len(groups) + 2 * index + line, 1 + line)
            plot_estimates(axes, errors, label=f"{name} of {tail_images:,}", **style)
        axes.set_title(f"({string.ascii_lowercase[(index + 1) % 26]}) {name}")
    for axes in figure.axes:
        axes.set(xlabel="Images per head class", ylabel="Error on the head (%)")
        log_axis(axes, "x", (x for line in axes.lines for x in np.asarray(line.get_xdata())))
    legend_below(figure, across=4)
    return figure


class ValidationCase(NamedTuple):
    """One dataset's head alone, and the whole of it validated on all classes and on the head."""

    head_alone: SeedAggregate | None
    on_both: SeedAggregate
    on_head: SeedAggregate


def plot_validation_cases(cases: Sequence[ValidationCase]) -> Figure:
    """Draw three bars of the head's error for each dataset."""
    figure, (axes,) = make_panels(1, size=(max(5.6, 2.3 * len(cases)), 3.2))
    names = []
    for x, case in enumerate(cases):
        subset = case.on_head.subset
        head_classes = subset.head_classes or 0
        if case.head_alone:
            _draw_bar(axes, x - BAR_SPACING, case.head_alone.error(), "Head alone", GREY, hatch="")
        on_both = case.on_both.error("head_isolated_accuracy", head_classes)
        _draw_bar(axes, x, on_both, "Head and tail, validated on both", COLOURS[0], hatch="//")
        on_head = case.on_head.error("head_isolated_accuracy", head_classes)
        _draw_bar(
            axes, x + BAR_SPACING, on_head, "Head and tail, validated on the head", COLOURS[4], hatch=".."
        )
        head = f"{head_classes:,} head of {subset.counts[0]:,}"
        tail = f"{subset.classes - head_classes:,} tail of {subset.counts[-1]:,}"
        names.append(f"{head}\n{tail}")
    axes.set_xticks(range(len(cases)), names)
    axes.set(ylabel="Error on the head (%)", xlim=(-0.6, len(cases) - 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(6))
    axes.margins(y=0.12)
    axes.grid(axis="x", visible=False)
    legend_below(figure)
    return figure


def _draw_bar(axes: Axes, x: float, error: Estimate | None, label: str, colour: str, hatch: str) -> None:
    if error:
        axes.bar(
            x, error.value, BAR_WIDTH, facecolor=(colour, 0.55), edgecolor=colour, hatch=hatch, label=label
        )
        axes.vlines(x, *error.interval, color="black", linewidth=0.9)
        label_point(axes, f"{error.value:.1f}", (x, error.value), offset=(2, 2), fontsize=8)
        mark(axes, x, error.value, error.marks)
