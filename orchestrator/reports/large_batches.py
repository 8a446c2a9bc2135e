"""Top-1 error by Goyal's protocol, against the batch size and the warm-up."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from orchestrator.reports import published
from orchestrator.reports.blocks import MOST_RECIPES, Block, Figure, Table
from orchestrator.reports.findings import Findings, Pooled
from orchestrator.reports.style import GREY, legend_below, log_axis, panels, series

RUNS = 5
VARIED = ("training.batch_size", "training.piece_size", "training.warmup", "training.warmup_epochs")
WARMUPS = ("none", "constant", "gradual")


def _errors(one: Pooled) -> list[float]:
    """List each seed's top-1 error. A run that diverged has no last five epochs, and is counted apart."""
    return [run.value("top1_error") or 0.0 for run in one.runs if run.result["outcome"] == "complete"]


def _published(one: Pooled) -> tuple[float, float] | None:
    training = one.settings.training
    as_in_paper = one.settings.model.name.startswith("resnet50") and training.reference_batch == 256
    return published.LARGE_BATCH.get((training.batch_size, training.warmup)) if as_in_paper else None


def top1_table(findings: Findings) -> Iterator[Block]:
    """List the cells that select by `last5`."""
    rows = []
    for point in findings.plan.study.points:
        runs = [one for one in findings.finished if one.cell.point is point]
        if not runs or point.settings.method != "finetune" or point.settings.training.select != "last5":
            continue
        pooled = next((one for one in findings.points if one.point is point), None)
        errors, theirs = (_errors(pooled), _published(pooled)) if pooled else ([], None)
        spread = f" ± {np.std(errors, ddof=1):.2f}" if len(errors) > 1 else ""
        notes = [f"fewer than {RUNS} runs"] * (len(errors) < RUNS) + [
            f"{len(runs) - len(errors)} diverged"
        ] * (len(errors) < len(runs))
        rows.append(
            {
                "Cell": f"{point.experiment} {runs[0].cell.at}".strip(),
                "Batch": runs[0].cell.settings.training.batch_size,
                "Warm-up": runs[0].cell.settings.training.warmup,
                "Top-1 error (%)": f"{np.mean(errors):.2f}{spread}" if errors else "none",
                "n": len(errors),
                "Published on ImageNet": "{:.2f} ± {:.2f}".format(*theirs) if theirs else "",
                "Note": "; ".join(notes),
            }
        )
    if rows:
        table = pd.DataFrame(rows)
        caption = (
            "Each run's error is the median of its last five epochs; shown as mean ± standard deviation "
            "over n seeds."
        )
        yield Table("top1-error", "Top-1 error", caption, table.loc[:, (table != "").any()])


def batch_figures(findings: Findings) -> Iterator[Block]:
    """Draw error against batch size, and training by warm-up, for cells that differ only in those."""
    groups: dict[str, dict[tuple[int, str], Pooled]] = {}
    for one in findings.points:
        if one.settings.method == "finetune" and _errors(one):
            key = one.settings.training.batch_size, one.settings.training.warmup
            groups.setdefault(repr(one.settings_without(*VARIED)), {})[key] = one
    for number, group in enumerate([one for one in groups.values() if len(one) > 1][:MOST_RECIPES], 1):
        suffix, group = f"-{number}" if number > 1 else "", dict(sorted(group.items()))
        yield _error_by_batch(group, suffix)
        yield _curves_by_warmup(group, suffix)


def _error_by_batch(group: dict[tuple[int, str], Pooled], suffix: str) -> Figure:
    figure, (axes,) = panels(1, size=(6.0, 3.3))
    for index, warmup in enumerate(WARMUPS):
        points = {batch: one for (batch, kind), one in group.items() if kind == warmup}
        if points:
            errors = [_errors(one) for one in points.values()]
            spread = [np.std(one, ddof=1) if len(one) > 1 else 0 for one in errors]
            axes.errorbar(
                list(points),
                list(map(np.mean, errors)),
                spread,
                capsize=3,
                label=f"Warm-up: {warmup}",
                **series(index, index),
            )
        if theirs := {batch: found[0] for batch, one in points.items() if (found := _published(one))}:
            look = series(index) | {"color": GREY, "markerfacecolor": GREY, "linestyle": "none", "alpha": 0.6}
            axes.plot(
                list(theirs),
                list(theirs.values()),
                label=f"{warmup.capitalize()}, published on ImageNet",
                **look,
            )
    axes.set(xlabel="Batch size", ylabel="Top-1 error (%)")
    log_axis(axes, "x", (batch for batch, _ in group))
    legend_below(figure)
    return Figure(
        f"batch-size{suffix}", "Error against batch size", "Mean ± standard deviation over seeds.", figure
    )


def _curves_by_warmup(group: dict[tuple[int, str], Pooled], suffix: str) -> Figure:
    warmups = [kind for kind in WARMUPS if any(kind == other for _, other in group)]
    figure, grid = panels(len(warmups))
    reference, sizes = (
        min(group, key=lambda key: (key[0], key[1] != "none")),
        sorted({batch for batch, _ in group}),
    )
    for axes, warmup in zip(grid, warmups, strict=True):
        for (batch, kind), one in group.items():
            if kind == warmup or (batch, kind) == reference:
                curve = pd.concat(
                    [
                        pd.DataFrame(run.folder.history())
                        for run in one.runs
                        if run.result["outcome"] == "complete"
                    ]
                )
                losses, index = curve.groupby("epoch")["train_loss"].mean(), sizes.index(batch)
                look = series(index, index) | {"markevery": max(1, len(losses) // 10), "markersize": 3.5}
                if kind != warmup:
                    look |= {"color": GREY, "marker": "", "linewidth": 1}
                axes.plot(
                    losses,
                    label=f"Batch {batch:,}" + (f", warm-up: {kind}" if kind != warmup else ""),
                    **look,
                )
        axes.set(title=f"Warm-up: {warmup}", xlabel="Epoch", ylabel="Training loss")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    top = max(axes.get_ylim()[1] for axes in grid)
    for axes in grid:
        axes.set_ylim(0, top)
    legend_below(figure, across=4)
    return Figure(
        f"warm-up{suffix}",
        "Training by warm-up",
        "Mean over seeds. The smallest batch is in every panel.",
        figure,
    )
