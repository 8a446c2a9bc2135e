"""How trials got there: training curves, penalty sweeps and searches."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from orchestrator.reports.blocks import Block, Figure, Text
from orchestrator.reports.findings import Findings, Pooled
from orchestrator.reports.style import COLOURS, GREY, clip, legend_below, log_axis, panels, series
from search_spaces.config.keys import as_text

MOST_PANELS = 12


def _largest(findings: Findings, method: str) -> tuple[list[Pooled], str]:
    """Pick the trials to draw, and say if others were left out."""
    points = list(
        {
            one.first.folder.id: one for one in reversed(findings.points) if one.settings.method == method
        }.values()
    )[::-1]
    kept = sorted(points, key=lambda one: -sum(one.draw.counts))[:MOST_PANELS]
    rest = (
        f" These are the {len(kept)} largest of {len(points)}; MLflow has all."
        if len(kept) < len(points)
        else ""
    )
    return [one for one in points if one in kept], rest


def _title(one: Pooled) -> str:
    return f"{clip(one.point.experiment, 36)}\n{clip(one.first.cell.at, 40)}".strip()


def cut_short(findings: Findings) -> Iterator[Block]:
    """Warn of fine-tunes that `max_epochs` ended while they were still learning."""
    tuned = {
        one.folder.id: one for one in findings.finished if one.has_model and one.cell.settings.method != "svm"
    }
    ended = [
        one
        for one in tuned.values()
        if one.result["epochs"] == one.cell.settings.training.max_epochs
        and one.cell.settings.training.select == "best"
    ]
    learning = sum(
        np.argmin([epoch["val_loss"] for epoch in one.folder.history()]) == one.result["epochs"] - 1
        for one in ended
    )
    if learning:
        sentence = (
            f"{learning:,} of {len(tuned):,} fine-tunes reached training.max_epochs with validation "
            "loss still falling. "
            "Small datasets get few updates, so more epochs would help them most, and would soften these effects."
        )
        yield Text("Read with care", [sentence])


def training_curves(findings: Findings) -> Iterator[Block]:
    """Draw each fine-tune's losses, with the selected epoch and the stop."""
    points, rest = _largest(findings, "finetune")
    if not points:
        return
    figure, grid = panels(len(points), across=4, size=(2.65, 2.1))
    for axes, one in zip(grid, points, strict=True):
        history, result = pd.DataFrame(one.first.folder.history()), one.first.result
        for index, (column, label) in enumerate(
            {"train_loss": "Training loss", "val_loss": "Validation loss"}.items()
        ):
            if column in history:
                axes.plot(
                    history["epoch"],
                    history[column],
                    label=label,
                    **series(index, index) | {"markersize": 2.5 * (len(history) < 25)},
                )
        axes.axvline(result["best_epoch"], color=COLOURS[2], linewidth=5, alpha=0.35, label="Selected epoch")
        axes.axvline(result["epochs"], color="black", linewidth=1, linestyle=":", label="Stop")
        axes.set(xlabel="Epoch", ylim=(0, None))
        axes.set_title(_title(one), fontsize=7.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend_below(figure, across=4)
    yield Figure("training-curves", "Training curves", f"The first seed of each fine-tune.{rest}", figure)


def penalty_curves(findings: Findings) -> Iterator[Block]:
    """Draw each SVM's validation accuracy along its penalties, and name those that won at an end."""
    points, rest = _largest(findings, "svm")
    if not points:
        return
    figure, (axes,) = panels(1, size=(7.5, 3.2))
    for index, one in enumerate(points):
        history, result = pd.DataFrame(one.first.folder.history()), one.first.result
        axes.plot(
            history["penalty"],
            history["val_accuracy"],
            label=clip(str(one), 52),
            **series(index, index // len(COLOURS)),
        )
        axes.plot(
            result["penalty"],
            result["val_accuracy"],
            "o",
            color="black",
            markersize=11,
            markerfacecolor="none",
        )
    axes.set(xlabel="Penalty C", ylabel="Validation accuracy (%)")
    log_axis(axes, "x")
    legend_below(figure, across=2)
    yield Figure(
        "penalty-curves",
        "SVM penalties",
        f"The first seed of each SVM. Rings mark the selected penalty.{rest}",
        figure,
    )
    at_end = {one.folder.id: one for one in findings.finished if one.result.get("penalty_at_end")}
    if at_end:
        names = "; ".join(f"{one.cell} (C = {one.result['penalty']:g})" for one in list(at_end.values())[:6])
        more = f"; and {len(at_end) - 6} more" if len(at_end) > 6 else ""
        yield Text(
            "Penalties at an end of the range", [f"A wider svm.penalties might do better for: {names}{more}."]
        )


def search_curves(findings: Findings) -> Iterator[Block]:
    """Draw validation accuracy against each searched setting."""
    plan = findings.plan
    cases = [
        (search, key)
        for search in plan.searches.values()
        for key in search.search.space
        if search.winner(plan.results)
    ]
    if not cases:
        return
    figure, grid = panels(len(cases[:MOST_PANELS]), size=(3.5, 2.8))
    for axes, (search, key) in zip(grid, cases, strict=False):
        one_range, winner = search.search.space[key], search.winner(plan.results)
        choices = list(one_range.choices or [])
        for candidate in search.candidates:
            if result := search.result(candidate, plan.results):
                value = candidate.searched[key]
                at = choices.index(value) if choices else value, result.get("val_accuracy") or 0
                look = (
                    series(0)
                    if result["outcome"] == "complete"
                    else {"marker": "x" if result["outcome"] == "pruned" else "v", "color": GREY}
                )
                axes.plot(*at, label=result["outcome"].capitalize(), **look | {"linestyle": "none"})
                if candidate is winner:
                    axes.plot(*at, "o", color="black", markersize=11, markerfacecolor="none", label="Best")
        if choices:
            axes.set_xticks(range(len(choices)), [clip(as_text(choice), 14) for choice in choices])
        elif one_range.log:
            log_axis(axes, "x")
        grid_values = " ".join(as_text(value) for value in search.point.grid.values())
        axes.set(
            xlabel=key,
            ylabel="Validation accuracy (%)",
            title=clip(f"{search.point.experiment} {grid_values}", 40),
        )
    legend_below(figure, across=4)
    yield Figure(
        "search-curves", "Searches", "Each candidate's best epoch. searches.csv lists them all.", figure
    )
