"""What to collect: forecasts from the study's own error curve, each backed by a test of that curve."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.reports.blocks import Block, Figure, Table, Text
from orchestrator.reports.findings import Findings, Pooled
from orchestrator.reports.intervals import Estimate, derive
from orchestrator.reports.laws import ErrorLaw
from orchestrator.reports.style import COLOURS, legend_below, log_axis, panels, plot_estimates, series
from search_spaces.config.study import as_percent

FEWEST_SIZES = 3
ALLOWED_MISS = 3.0
FURTHEST = 10
COLUMNS = ["label", "have", "add", "expected_gain", "expected_gain_low", "expected_gain_high"]


@dataclass(frozen=True)
class Forecast:
    """A fitted curve. `withheld` says why it must not be used, if so."""

    name: str
    classes: int
    curve: Mapping[int, Pooled]
    law: ErrorLaw
    back_test: str
    withheld: str | None

    def accuracy(self, images: np.ndarray | float) -> Estimate:
        """Predict the class-averaged accuracy of classes with these training images."""
        return 100 - self.law.error(images, chance=100 - 100 / self.classes)


def fit_forecast(findings: Findings) -> Forecast | None:
    """Fit the uniform cells with the most classes, among the runs that have enough sizes."""
    curves = [
        (classes, len(curve), family, curve)
        for family in findings.families
        for classes, curve in family.curves.items()
        if len(curve) >= FEWEST_SIZES
    ]
    if not curves:
        return None
    classes, _, family, curve = max(curves, key=lambda one: one[:2])
    largest, law = max(curve), ErrorLaw.of(curve)
    predicted = 100 - ErrorLaw.of({images: one for images, one in curve.items() if images < largest}).error(
        largest
    )
    miss = predicted.value - curve[largest].accuracy.value
    back_test = (
        f"Back-test: fitted without the largest cell, the curve predicts {predicted.text(unit='%')} at {largest:,} "
        f"images per class, where {curve[largest].accuracy.value:.1f}% was measured: {abs(miss):.1f} points off."
    )
    withheld = None
    if abs(miss) > ALLOWED_MISS:
        withheld = f"the back-test missed by more than {ALLOWED_MISS:g} points"
    elif not law.slope.interval[1] < 0:
        withheld = "the fall in error with more images is not distinguishable from none"
    forecast = Forecast(family.name, classes, curve, law, back_test, withheld)
    return forecast if withheld else _check_beyond(forecast, findings)


def _check_beyond(forecast: Forecast, findings: Findings) -> Forecast:
    """Test the curve on the best-fed cell that it was not fitted to, such as the whole collection's."""
    last, apart = forecast.curve[max(forecast.curve)], ("dataset", "training.sampling", "remedy")
    beyond = [
        one
        for one in findings.points
        if one.draw.labels == last.draw.labels
        and min(one.draw.counts) > max(forecast.curve)
        and one.settings_without(*apart) == last.settings_without(*apart)
    ]
    point = max(beyond, key=lambda one: (sum(one.draw.counts), one.val_accuracy), default=None)
    if not (point and (measured := point.estimate("class_accuracy"))):
        return forecast
    predicted = forecast.accuracy(np.array(point.draw.counts))
    miss, cell = predicted - measured, f"the larger cell “{point}”"
    failed = miss.value > ALLOWED_MISS and miss.differs_from(0)
    return replace(
        forecast,
        back_test=f"{forecast.back_test} For {cell}, the whole curve predicts {predicted.text(unit='%')}, and "
        f"{measured.text(unit='%')} was measured.",
        withheld=f"{cell} falls well short of the curve" if failed else None,
    )


def level_up(have: np.ndarray, budget: int) -> np.ndarray:
    """Give each next image to the class with the fewest. Under one falling curve, nothing gains more."""
    low, high = int(have.min()), int(have.min()) + budget + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if np.maximum(middle - have, 0).sum() <= budget else (low, middle)
    add = np.maximum(low - have, 0)
    add[np.argsort(have, kind="stable")[: budget - add.sum()]] += 1
    return add


def share_out(chosen: np.ndarray, budget: int) -> np.ndarray:
    """Divide a budget evenly among some classes."""
    add = np.zeros(len(chosen), dtype=int)
    add[chosen] = level_up(add[chosen], budget)
    return add


def _have_and_budget(findings: Findings) -> tuple[pd.Series, int]:
    have = findings.plan.pool.classes["train"]
    return have, findings.plan.study.collect.budget or max(1, int(have.sum()) // 4)


def collect_table(findings: Findings, forecast: Forecast | None) -> pd.DataFrame:
    """Make `collect.csv`. A gain is in points of that class's accuracy. It is empty if the forecast is withheld."""
    if not forecast or forecast.withheld:
        return pd.DataFrame(columns=COLUMNS)
    have, budget = _have_and_budget(findings)
    counts = list(zip(have.tolist(), level_up(have.to_numpy(), budget).tolist(), strict=True))
    gains = {
        (now, add): forecast.accuracy(now + add) - forecast.accuracy(now) for now, add in set(counts) if add
    }
    rows = [
        (label, *pair, gains[pair].value, *gains[pair].interval)
        for label, pair in zip(have.index, counts, strict=True)
        if pair[1]
    ]
    return pd.DataFrame(rows, columns=COLUMNS).sort_values(
        ["expected_gain", "label"], ascending=[False, True]
    )


def forecast_blocks(findings: Findings, forecast: Forecast | None, collect: pd.DataFrame) -> Iterator[Block]:
    """Say what more images would bring, and where they should go."""
    if not forecast:
        needs = f"uniform cells with the same classes and at least {FEWEST_SIZES} values of dataset.images"
        yield Text("The forecast is withheld", [f"There are too few cells: it needs {needs}."])
        return
    if forecast.withheld:
        yield Text(
            "The forecast is withheld", [f"It is withheld because {forecast.withheld}.", forecast.back_test]
        )
        return
    have, budget = _have_and_budget(findings)
    basis = (
        f"The curve is a power law through {len(forecast.curve)} sizes of {forecast.classes:,} classes "
        f"({forecast.name}). It takes all "
        f"{len(have):,} classes of the collection to follow it, and leaves out what imbalance itself costs."
    )
    yield Text(
        "Forecast",
        [_target(forecast, as_percent(findings.plan.study.collect.target)), forecast.back_test, basis],
    )
    heads = [one.draw.head for one in findings.points if one.draw.head and one.draw.head < len(have)]
    counts, in_head = have.to_numpy(), np.arange(len(have)) < max(heads, default=max(1, len(have) // 10))
    plans = {
        "To the rarest first, as listed below": level_up(counts, budget),
        f"Evenly to the {(~in_head).sum():,} tail classes": share_out(~in_head, budget),
        "Evenly to all classes": share_out(in_head | True, budget),
        f"Evenly to the {in_head.sum():,} head classes": share_out(in_head, budget),
    }
    gains = {
        name: (forecast.accuracy(counts + add) - forecast.accuracy(counts)).text("+.2f")
        for name, add in plans.items()
    }
    frame = pd.DataFrame(
        gains.items(), columns=["Where they go", "Gain in class accuracy, points (95% interval)"]
    )
    yield Table(
        "collect-options", f"What {budget:,} more training images would bring", forecast.back_test, frame
    )
    yield _figure(forecast)
    sizes = sorted(
        {
            *forecast.curve,
            *(max(forecast.curve) * times for times in (2, 3, 5, FURTHEST)),
            *(size for size in [int(have.median())] if 0 < size <= FURTHEST * max(forecast.curve)),
        }
    )
    rows = [
        (
            size,
            (found := forecast.accuracy(size)).value,
            *found.interval,
            forecast.curve[size].mean() if size in forecast.curve else np.nan,
        )
        for size in sizes
    ]
    yield Table(
        "forecast",
        "Accuracy by images per class",
        "",
        pd.DataFrame(rows, columns=["Images per class", "Forecast", "Low", "High", "Measured"]),
    )
    frame = collect.set_axis(["Class", "Have", "Add", "Expected gain", "Low", "High"], axis=1)
    yield Table(
        "collect", "Where the next images should go", "Gains are in points of that class's accuracy.", frame
    )


def _target(forecast: Forecast, target: float) -> str:
    def images(law: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum((np.log(100 - target) - law[0]) / np.minimum(law[1], -1e-9), 30))

    needed, furthest = (
        derive(images, [forecast.law.level, forecast.law.slope]),
        FURTHEST * max(forecast.curve),
    )
    if needed.value > furthest:
        return (
            f"Reaching {target:g}% would take over {furthest:,} images per class, which is too far beyond "
            "the cells to forecast."
        )
    return f"Reaching {target:g}% would take about {needed.text(',.0f', ' training images per class')}."


def _figure(forecast: Forecast) -> Figure:
    figure, (axes,) = panels(1, size=(6.0, 3.2))
    sizes = np.geomspace(min(forecast.curve), FURTHEST * max(forecast.curve), 40)
    line = [forecast.accuracy(size) for size in sizes]
    axes.fill_between(
        sizes, *np.array([one.interval for one in line]).T, color=COLOURS[1], alpha=0.15, linewidth=0
    )
    axes.plot(
        sizes,
        [one.value for one in line],
        color=COLOURS[1],
        linestyle="--",
        label="Forecast, with its 95% interval",
    )
    measured = [one.accuracy for one in forecast.curve.values()]
    plot_estimates(
        axes, list(forecast.curve), measured, label="Measured", **series(0) | {"linestyle": "none"}
    )
    axes.set(xlabel="Training images per class", ylabel="Test accuracy (%)")
    log_axis(axes, "x")
    legend_below(figure)
    return Figure(
        "forecast-curve",
        "The fitted curve",
        "The interval covers sampling, not the choice of a power law.",
        figure,
    )
