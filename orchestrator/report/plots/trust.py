"""What triage buys, and how accuracy follows a class's size."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.analysis.triage.fitting import TriageOutcome
from orchestrator.report.plots.style import (
    COLOURS,
    GREY,
    label_point,
    legend_below,
    log_axis,
    make_panels,
    ring,
    series_style,
)

FEW_TEST_IMAGES = 5
SIZE_BANDS = 6
MOST_VECTOR_MARKS = 500


def plot_acceptance(curve: Sequence[TriageOutcome], chosen: float) -> Figure:
    """Draw the measured precision against the share of images accepted."""
    figure, (axes,) = make_panels(1, size=(6.0, 2.8))
    points = [(outcome, outcome.precision) for outcome in curve if outcome.precision]
    axes.plot(
        [outcome.accepted for outcome, _ in points],
        [precision.value for _, precision in points],
        **series_style(0),
    )
    promises_at: dict[int, list[TriageOutcome]] = {}  # points that lie together share a label
    for outcome, precision in points:
        axes.vlines(
            outcome.accepted,
            *np.nan_to_num(precision.interval, nan=precision.value),
            color=COLOURS[0],
            linewidth=0.8,
        )
        promises_at.setdefault(round(outcome.accepted / 3), []).append(outcome)
        if outcome.promised == chosen:
            ring(axes, outcome.accepted, precision.value)
    for outcomes in promises_at.values():
        first = outcomes[0]
        assert first.precision
        text = ", ".join(f"{outcome.promised:g}" for outcome in outcomes)
        label_point(axes, text, (first.accepted, first.precision.value), (-7, -13), ha="right")
    axes.set(xlabel="Images accepted without a look (%)", ylabel="Measured precision (%)", xlim=(0, 102))
    return figure


def plot_accuracy_by_images(classes: pd.DataFrame, least_recall: float) -> Figure:
    """Draw each tested class, and the mean of classes of like size."""
    figure, (axes,) = make_panels(1, size=(7.0, 3.2))
    tested = classes[classes["test_images"] > 0]
    # Classes with the same counts would hide each other.
    images = tested["train_images"] * np.random.default_rng(0).uniform(0.95, 1.05, len(tested))
    has_few = tested["test_images"] < FEW_TEST_IMAGES
    is_crowded = len(tested) > MOST_VECTOR_MARKS
    for is_shown, face in ((~has_few, COLOURS[0]), (has_few, "none")):
        style = series_style(
            0, linestyle="none", markerfacecolor=face, markersize=2 if is_crowded else 4, alpha=0.55
        )
        axes.plot(images[is_shown], tested["recall"][is_shown], rasterized=is_crowded, **style)
    bands = pd.cut(np.log(tested["train_images"]), SIZE_BANDS)
    means = tested.groupby(bands, observed=True)[["train_images", "recall"]].mean()
    axes.plot(means["train_images"], means["recall"], label="Mean of classes of like size", **series_style(1))
    axes.axhline(least_recall, color=GREY, linestyle=":", label="trust.recall")
    axes.set(xlabel="Training images of the class", ylabel="Its test accuracy (%)", ylim=(-4, 104))
    log_axis(axes, "x")
    legend_below(figure)
    return figure
