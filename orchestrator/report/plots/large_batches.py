"""Error against batch size, and training by warm-up."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.analysis.paper.large_batches import (
    BatchSetting,
    mean_training_loss,
    published_top1_error,
    top1_errors,
)
from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.statistics.intervals import SeedSpread
from orchestrator.report.plots.style import (
    GREY,
    legend_below,
    log_axis,
    make_panels,
    mark,
    published_style,
    series_style,
)

WARMUPS = ("none", "constant", "gradual", "from_zero")


def plot_error_by_batch(points: Mapping[BatchSetting, SeedAggregate]) -> Figure:
    """Draw top-1 error against batch size, a line for each warm-up."""
    figure, (axes,) = make_panels(1, size=(6.0, 3.3))
    for index, warmup in enumerate(WARMUPS):
        by_batch = {
            setting.batch_size: point for setting, point in points.items() if setting.warmup == warmup
        }
        ours = _known({batch: SeedSpread.of(top1_errors(point.runs)) for batch, point in by_batch.items()})
        if ours:
            means = [spread.mean for spread in ours.values()]
            deviations = [spread.deviation or 0 for spread in ours.values()]
            axes.errorbar(
                list(ours),
                means,
                deviations,
                capsize=3,
                label=f"Warm-up: {warmup}",
                **series_style(index, index),
            )
        for batch, spread in ours.items():
            mark(axes, batch, spread.mean, by_batch[batch].marks)
        theirs = _known({batch: published_top1_error(point.settings) for batch, point in by_batch.items()})
        if theirs:
            means = [spread.mean for spread in theirs.values()]
            label = f"{warmup.capitalize()}, published on ImageNet"
            axes.plot(list(theirs), means, label=label, **published_style(index, linestyle="none"))
    axes.set(xlabel="Batch size", ylabel="Top-1 error (%)")
    log_axis(axes, "x", (setting.batch_size for setting in points))
    legend_below(figure)
    return figure


def _known(spreads: Mapping[int, SeedSpread | None]) -> dict[int, SeedSpread]:
    return {batch: spread for batch, spread in spreads.items() if spread}


def plot_loss_by_warmup(points: Mapping[BatchSetting, SeedAggregate]) -> Figure:
    """Draw training loss, a panel for each warm-up. The smallest batch is in every panel, for reference."""
    warmups = [warmup for warmup in WARMUPS if any(setting.warmup == warmup for setting in points)]
    batch_sizes = sorted({setting.batch_size for setting in points})
    reference = min(points, key=lambda setting: (setting.batch_size, setting.warmup != "none"))
    figure, panels = make_panels(len(warmups))
    for axes, warmup in zip(panels, warmups, strict=True):
        for setting, point in points.items():
            if setting.warmup != warmup and setting != reference:
                continue
            losses = mean_training_loss(point)
            index = batch_sizes.index(setting.batch_size)
            style = series_style(index, index, markevery=max(1, len(losses) // 10), markersize=3.5)
            label = f"Batch {setting.batch_size:,}"
            if setting.warmup != warmup:
                style |= {"color": GREY, "marker": "", "linewidth": 1}
                label += f", warm-up: {setting.warmup}"
            axes.plot(losses, label=label, **style)
        axes.set(title=f"Warm-up: {warmup}", xlabel="Epoch", ylabel="Training loss")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    highest = max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(0, highest)
    legend_below(figure, across=4)
    return figure
