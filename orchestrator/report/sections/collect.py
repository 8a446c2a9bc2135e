"""What more images would bring, and where they should go."""

import math
from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.forecast import (
    ALLOWED_MISS,
    FEWEST_SIZES,
    FURTHEST_FACTOR,
    CollectingOptions,
    Forecast,
    collecting_budget,
    compare_collecting_options,
)
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, FigureBlock, MissingBlock, TableBlock, TextBlock
from orchestrator.report.formatting import format_estimate, recipe_name
from orchestrator.report.plots.scaling import plot_forecast
from search_spaces.config.study import as_percent
from search_spaces.wording import counted

WITHHELD_TITLE = "The forecast is withheld"


def forecast_blocks(
    results: StudyResults, forecast: Forecast | None, collect: pd.DataFrame
) -> Iterator[Block]:
    """Give the forecast with its checks, or say why it is withheld."""
    if not forecast:
        needs = f"uniform cells with the same classes and at least {FEWEST_SIZES} values of dataset.images"
        yield MissingBlock("The forecast", needs)
        if len(collect):
            yield _where_to_collect(collect)
        return
    checks = _describe_checks(forecast)
    if forecast.withheld_because:
        yield TextBlock(
            WITHHELD_TITLE, [f"It is withheld because {_describe_failed_check(forecast)}.", checks]
        )
        if len(collect):
            yield _where_to_collect(collect)
        return
    have = results.collection.index.classes["train"]
    basis = (
        f"The curve is a power law through {len(forecast.curve)} sizes of {forecast.classes:,} classes "
        f"({recipe_name(forecast.recipe)}). It takes every class of the collection to improve at that rate."
    )
    if not forecast.anchor:
        basis += (
            " It leaves out what imbalance itself costs, which that recipe would show at dataset.shape: all."
        )
    target = _describe_target(forecast, as_percent(results.study.collect.target))
    yield TextBlock("Forecast", [target, checks, basis])
    caption = "The interval covers sampling, not the choice of a power law."
    yield FigureBlock("forecast-curve", "The fitted curve", caption, plot_forecast(forecast))
    yield TableBlock(
        "forecast", "Accuracy by images per class", "", _accuracy_table(forecast, int(have.median()))
    )
    if len(collect):
        title = f"What {collecting_budget(results):,} more training images would bring"
        options = _options_table(compare_collecting_options(results, forecast))
        yield TableBlock(
            "collect-options", title, "For a model that trains on all the images that you have.", options
        )
        yield _where_to_collect(collect)


def _where_to_collect(collect: pd.DataFrame) -> TableBlock:
    table = collect.set_axis(["Class", "Have", "Add", "Expected gain", "Low", "High", "Recall (%)"], axis=1)
    caption = (
        "They go to the classes with mistakes that are rare, or weak for their size, the neediest first. "
        "`longtail select` finds them among unlabelled images."
    )
    if collect["expected_gain"].notna().any():
        caption += " Gains are in points of that class's accuracy."
    title = f"Where the next {collect['add'].sum():,} images should go"
    return TableBlock("collect", title, caption, table.dropna(axis=1, how="all"))


def _describe_checks(forecast: Forecast) -> str:
    back_test = forecast.back_test
    text = (
        "Back-test: fitted without the largest cell, the curve predicts "
        f"{format_estimate(back_test.predicted, unit='%')} at {max(forecast.curve):,} images per class, where "
        f"{back_test.measured.value:.1f}% was measured: {abs(back_test.overshoot.value):.1f} points off."
    )
    if check := forecast.larger_cell_check:
        text += (
            f" For the larger cell “{check.point.name}”, the whole curve predicts "
            f"{format_estimate(check.predicted, unit='%')}, and {format_estimate(check.measured, unit='%')} "
            "was measured."
        )
    if anchor := forecast.anchor:
        text += (
            f" In the largest cell with all classes (“{anchor.check.point.name}”, "
            f"{anchor.check.point.subset.train_images:,} images), class-averaged accuracy is "
            f"{format_estimate(anchor.check.measured, unit='%')}. The curve alone would give "
            f"{anchor.check.predicted.value:.1f}%, so it is moved to pass through what was measured."
        )
        if anchor.lead:
            text += (
                f" There it has the common classes {anchor.lead.predicted.value:.1f} points ahead of the rare ones, "
                f"and they lead by {format_estimate(anchor.lead.measured)}."
            )
    return text


def _describe_failed_check(forecast: Forecast) -> str:
    if forecast.withheld_because == "back_test":
        return f"the back-test missed by more than {ALLOWED_MISS:g} points"
    if forecast.withheld_because == "larger_cell" and forecast.larger_cell_check:
        return f"the larger cell “{forecast.larger_cell_check.point.name}” falls well short of the curve"
    if forecast.withheld_because == "no_anchor":
        return (
            f"the curve has {forecast.classes:,} of the collection's {forecast.collection_classes:,} classes, and "
            "more classes are harder. Add a cell of the same recipe with dataset.shape: all"
        )
    if forecast.withheld_because == "easy_classes":
        return (
            f"the curve's {forecast.classes:,} classes are far easier than the collection's "
            f"{forecast.collection_classes:,}, and so improve faster. Add uniform cells with more classes"
        )
    if forecast.withheld_because == "no_lead":
        return "in the largest cell with all classes, common classes lead rare ones by much less than the curve says"
    return "the fall in error with more images is not distinguishable from none"


def _describe_target(forecast: Forecast, target: float) -> str:
    images = forecast.law.images_for(error=100 - target)
    if images.value > forecast.furthest_images:
        return (
            f"Reaching {target:g}% would take over {forecast.furthest_images:,} images per class, which is too far "
            "beyond the cells to forecast."
        )
    return f"Reaching {target:g}% would take about {format_estimate(images, ',.0f', ' training images per class')}."


def _options_table(options: CollectingOptions) -> pd.DataFrame:
    gains = {
        "To the rarest first": options.rarest_first,
        f"Evenly to the {counted(options.tail_classes, 'tail class')}": options.tail_evenly,
        "Evenly to all classes": options.all_evenly,
        f"Evenly to the {counted(options.head_classes, 'head class')}": options.head_evenly,
    }
    rows = [(name, format_estimate(gain, "+.2f")) for name, gain in gains.items()]
    return pd.DataFrame(rows, columns=["Where they go", "Gain in class accuracy, points (95% interval)"])


def _accuracy_table(forecast: Forecast, median_images: int) -> pd.DataFrame:
    sizes = set(forecast.curve) | {max(forecast.curve) * factor for factor in (2, 3, 5, FURTHEST_FACTOR)}
    if 0 < median_images <= forecast.furthest_images:
        sizes.add(median_images)
    rows = []
    for size in filter(forecast.reaches, sorted(sizes)):
        predicted = forecast.accuracy(size)
        measured = forecast.curve[size].class_accuracy.value if size in forecast.curve else math.nan
        rows.append((size, predicted.value, *predicted.interval, measured))
    is_whole = forecast.classes == forecast.collection_classes
    measured_on = "Measured" if is_whole else f"Measured on {forecast.classes:,} classes"
    return pd.DataFrame(rows, columns=["Images per class", "Forecast", "Low", "High", measured_on])
