"""The shapes of the data, and error against its amount: the paper's Figures 1 and 2, and the forecast."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from orchestrator.analysis.paper import published
from orchestrator.analysis.results.forecast import Forecast
from orchestrator.analysis.results.power_laws import BrokenLaw
from orchestrator.analysis.results.recipes import RecipeGroup
from orchestrator.report.formatting import recipe_name
from orchestrator.report.plots.style import (
    COLOURS,
    legend_below,
    log_axis,
    make_panels,
    plot_estimates,
    published_style,
    series_style,
    wrapped,
)
from search_spaces.methods import METHODS
from search_spaces.shapes.subsets import Subset

SHAPE_TITLES = {
    "power_law": "Power-law datasets",
    "head_tail": "Head-and-tail datasets",
    "exponential": "Exponential datasets",
}


def plot_class_sizes(
    counts: np.ndarray, law: BrokenLaw | None, datasets: Mapping[str, list[Subset]]
) -> Figure:
    """Draw the collection's classes by rank, and a panel for each shape of dataset."""
    figure, (collection_axes, *dataset_axes) = make_panels(1 + len(datasets), size=(3.5, 3.5))
    ranks = np.arange(1, len(counts) + 1)
    collection_axes.plot(ranks, counts, label="Images", **series_style(0, markersize=3, linestyle="none"))
    if law:
        collection_axes.plot(
            ranks,
            law.images_at(ranks),
            color="black",
            linestyle="--",
            linewidth=1.1,
            label="Broken power law",
        )
    collection_axes.set(title="(a) The collection", ylabel="Images")
    for axes, letter, (shape, subsets) in zip(dataset_axes, "bcd", datasets.items(), strict=False):
        drawstyle = "steps-mid" if shape == "head_tail" else "default"
        for index, subset in enumerate(subsets):
            size = f"{subset.head_classes:,} head" if subset.head_classes else f"Ratio {subset.ratio:.3g}"
            label = f"{size}: {subset.counts[0]:,} to {subset.counts[-1]:,}"
            style = series_style(index, index, markevery=[0], drawstyle=drawstyle)
            axes.plot(range(1, subset.classes + 1), subset.counts, label=label, **style)
        axes.set(title=f"({letter}) {SHAPE_TITLES[shape]}", ylabel="Training images")
    for axes in figure.axes:
        axes.set_xlabel("Class, by rank")
        log_axis(axes, "x", range(1, int(axes.dataLim.x1) + 1))
        axes.set_ylim(axes.dataLim.minposy / 1.25, axes.dataLim.y1 * 1.25)
        log_axis(axes, "y")
        columns = 2 if len(axes.lines) > 4 else 1
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns, fontsize=7, columnspacing=0.8
        )
    return figure


def plot_learning_curves(recipes: Sequence[RecipeGroup]) -> Figure:
    """Draw error against images per class: a colour for each number of classes, and a line for each recipe."""
    figure, (axes,) = make_panels(1, size=(6.4, 3.8))
    sizes = {size for recipe in recipes for size in recipe.uniform}
    numbers_of_classes = sorted({size.classes for size in sizes})
    by_method = sorted(recipes, key=lambda recipe: list(METHODS).index(recipe.method.name))
    # As in the paper, frozen features have a broken line, also when they are alone.
    first_line = 1 if len(recipes) == 1 and not recipes[0].method.trains_on_images else 0
    for line, recipe in enumerate(by_method, start=first_line):
        for classes, curve in recipe.learning_curves.items():
            errors = {images: 100 - point.class_accuracy for images, point in curve.items()}
            label = f"{classes:,} classes, {wrapped(recipe_name(recipe), 40)}"
            plot_estimates(axes, errors, label=label, **series_style(numbers_of_classes.index(classes), line))

    comparable = {
        size for recipe in recipes if recipe.method.has_published_figures for size in recipe.uniform
    }
    for index, classes in enumerate(numbers_of_classes):
        shared = sorted(size for size in comparable if size.classes == classes and size in published.UNIFORM)
        if shared:
            published_errors = [100 - published.UNIFORM[size] for size in shared]
            label = f"{classes:,} classes, published on eBird"
            axes.plot(
                [size.images for size in shared], published_errors, label=label, **published_style(index, 2)
            )

    axes.set(xlabel="Training images per class", ylabel="Test error, averaged over classes (%)")
    log_axis(axes, "x", (size.images for size in sizes))
    lowest_error = min(min(line.get_ydata()) for line in axes.lines)
    if lowest_error > 0.5:
        axes.set_ylim(bottom=max(axes.dataLim.y0 * 0.85, 0.3), top=axes.dataLim.y1 * 1.15)
        log_axis(axes, "y")
    legend_below(figure)
    return figure


class Mistake(NamedTuple):
    """A misclassified image."""

    pixels: np.ndarray
    label: str
    predicted: str


def plot_mistakes(mistakes: Sequence[Mistake]) -> Figure:
    """Show images with their class and what they were taken for."""
    figure, panels = make_panels(len(mistakes), across=4, size=(2.5, 2.6))
    for axes, mistake in zip(panels, mistakes, strict=True):
        axes.imshow(mistake.pixels)
        axes.set_title(
            wrapped(mistake.label, 34) + "\n" + wrapped(f"taken for {mistake.predicted}", 34), fontsize=8
        )
        axes.set_axis_off()
    return figure


def plot_forecast(forecast: Forecast) -> Figure:
    """Draw the fitted curve with its interval, through the cells that it was fitted to."""
    figure, (axes,) = make_panels(1, size=(6.0, 3.2))
    sizes = list(filter(forecast.reaches, np.geomspace(min(forecast.curve), forecast.furthest_images, 40)))
    predicted = [forecast.accuracy(size) for size in sizes]
    lows, highs = np.reshape([estimate.interval for estimate in predicted], (-1, 2)).T
    axes.fill_between(sizes, lows, highs, color=COLOURS[1], alpha=0.15, linewidth=0)
    values = [estimate.value for estimate in predicted]
    label = f"Forecast for all {forecast.collection_classes:,} classes, with its 95% interval"
    axes.plot(sizes, values, color=COLOURS[1], linestyle="--", label=label)
    measured = {images: point.class_accuracy for images, point in forecast.curve.items()}
    plot_estimates(
        axes, measured, label=f"Measured on {forecast.classes:,} classes", **series_style(0, linestyle="none")
    )
    axes.set(xlabel="Training images per class", ylabel="Class-averaged accuracy (%)")
    log_axis(axes, "x")
    legend_below(figure)
    return figure
