"""Training curves, penalty sweeps and searches."""

import math
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.planning.search_state import SearchState
from orchestrator.report.formatting import with_marks
from orchestrator.report.plots.style import (
    COLOURS,
    GREY,
    legend_below,
    log_axis,
    make_panels,
    ring,
    series_style,
    shorten,
    wrapped,
)
from search_spaces.config.keys import as_text

LOSS_LABELS = {"train_loss": "Training loss", "val_loss": "Validation loss"}
MOST_EPOCHS_WITH_MARKERS = 24
CANDIDATE_STYLES = {
    "complete": series_style(0, linestyle="none"),
    "pruned": {"marker": "x", "color": GREY, "linestyle": "none"},
    "diverged": {"marker": "v", "color": GREY, "linestyle": "none"},
}


def _history_table(run: CellResult) -> pd.DataFrame:
    return pd.DataFrame([row.values() for row in run.history()])


def plot_training_curves(runs: Sequence[CellResult]) -> Figure:
    """Draw each run's losses by epoch, with the selected epoch and the stop."""
    figure, panels = make_panels(len(runs), across=4, size=(2.65, 2.3))
    for axes, run in zip(panels, runs, strict=True):
        history = _history_table(run)
        marker_size = 2.5 if len(history) <= MOST_EPOCHS_WITH_MARKERS else 0
        for index, (column, label) in enumerate(LOSS_LABELS.items()):
            if column in history:
                style = series_style(index, index, markersize=marker_size)
                axes.plot(history["epoch"], history[column], label=label, **style)
        axes.axvline(run.result.best_epoch, color=COLOURS[2], linewidth=5, alpha=0.35, label="Selected epoch")
        axes.axvline(run.result.epochs, color="black", linewidth=1, linestyle=":", label="Stop")
        axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
        title = with_marks(run.cell.point_name, [caveat.word for caveat in run.caveats])
        axes.set_title(wrapped(title, 38), fontsize=7.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend_below(figure, across=4)
    return figure


def plot_penalty_curves(runs: Sequence[CellResult]) -> Figure:
    """Draw each SVM's validation accuracy along its penalties."""
    figure, (axes,) = make_panels(1, size=(7.5, 3.2))
    for index, run in enumerate(runs):
        history = _history_table(run)
        style = series_style(index, line=index // len(COLOURS))
        axes.plot(
            history["penalty"], history["val_accuracy"], label=wrapped(run.cell.point_name, 52), **style
        )
        ring(axes, run.result.penalty, run.result.val_accuracy)
    axes.set(xlabel="Penalty C", ylabel="Validation accuracy (%)")
    log_axis(axes, "x")
    legend_below(figure, across=2)
    return figure


def plot_searches(searched_keys: Sequence[tuple[SearchState, str]]) -> Figure:
    """Draw the candidates' validation accuracy against a searched key, a panel for each search and key."""
    figure, panels = make_panels(len(searched_keys), size=(3.5, 2.8))
    for axes, (search, key) in zip(panels, searched_keys, strict=True):
        _draw_search(axes, search, key)
    legend_below(figure, across=4)
    return figure


def _draw_search(axes: Axes, search: SearchState, key: str) -> None:
    settings = search.planned.settings
    ranges = [space[key] for space in (settings.space, *settings.by_variant.values()) if key in space]
    # Variants may each have a range of their own.
    choices = list({as_text(choice): None for each in ranges for choice in each.choices or ()})
    is_choice = all(each.choices for each in ranges)
    best = search.best_so_far()
    metric = best.trial.spec.selecting_metric if best and best.trial else None
    for candidate in search.candidates:
        result = search.result(candidate)
        if result is None or key not in candidate.searched:
            continue
        value = candidate.searched[key]
        x = choices.index(as_text(value)) if is_choice and as_text(value) in choices else value
        y = (result.val_metrics or {}).get(f"val_{metric}", math.nan) if metric else result.val_accuracy or 0
        axes.plot(x, y, label=result.outcome.capitalize(), **CANDIDATE_STYLES[result.outcome])
        if candidate is best:
            ring(axes, x, y, label="Best")
    if is_choice:
        axes.set_xticks(range(len(choices)), [shorten(choice, 14) for choice in choices])
    else:
        for end in {end for each in ranges if not each.choices for end in (each.low, each.high)}:
            axes.axvline(end or 0, color=GREY, linestyle=":", linewidth=1, label="Ends of the range")
        if any(each.log for each in ranges):
            log_axis(axes, "x")
    grid_values = " ".join(as_text(value) for value in search.point.grid.values())
    axes.set(
        xlabel=key,
        ylabel=f"Validation {metric or 'accuracy (%)'}",
        title=wrapped(f"{search.point.experiment} {grid_values}", 40),
    )
