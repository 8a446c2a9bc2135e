"""The paper's Figures 3 and 4: uniform against natural sampling."""

from collections import Counter

import numpy as np

from orchestrator.reports.blocks import per_recipe
from orchestrator.reports.findings import Family, Pooled
from orchestrator.reports.style import COLOURS, GREY, legend_below, log_axis, panels, plot_estimates, series

NEEDS = "head_tail fine-tunes with unequal counts, under both training.sampling: natural and uniform"
PARTS = {
    "accuracy": "(a) All classes",
    "head_accuracy": "(b) Head classes",
    "tail_accuracy": "(c) Tail classes",
}


def _uniformly(family: Family, natural: Pooled) -> Pooled | None:
    return family.find(natural.draw, sampling="uniform")


@per_recipe("figure-3", "Figure 3. Uniform and natural sampling, by error", NEEDS)
def figure_3(family: Family) -> tuple[str, object] | None:
    runs = [[row for row in run if _uniformly(family, row.pooled)] for run in family.series()]
    runs = [run for run in runs if not all(row.pooled.flat for row in run)]
    if not runs:
        return None
    figure, grid = panels(3)
    for axes, (metric, title) in zip(grid, PARTS.items(), strict=True):
        for index, run in enumerate(runs):
            for line, sampling in enumerate(("natural", "uniform")):
                points = [family.find(row.pooled.draw, sampling=sampling) for row in run]
                errors = [
                    100 - found if one and (found := one.estimate(metric, run[0].head)) else None
                    for one in points
                ]
                label = f"{run[0].name} of {run[0].tail_images:,}: {sampling}"
                plot_estimates(
                    axes, [row.head_images for row in run], errors, label=label, **series(index, line)
                )
        axes.set(title=title, xlabel="Images per head class", ylabel="Test error (%)")
        log_axis(axes, "x", (row.head_images for run in runs for row in run))
    legend_below(figure, across=4)
    return (
        "Solid lines shuffle the images; dashed lines draw every class equally often. Bars are 95% intervals.",
        figure,
    )


@per_recipe("figure-4", "Figure 4. Uniform and natural sampling, class by class", NEEDS)
def figure_4(family: Family) -> tuple[str, object] | None:
    rows = [row for row in family.two_level() if not row.pooled.flat and _uniformly(family, row.pooled)]
    most_skewed = {row.name: row for row in sorted(rows, key=lambda row: row.head_images / row.tail_images)}
    if not most_skewed:
        return None
    figure, grid = panels(len(most_skewed), across=2, size=(4.4, 4.2))
    caption = (
        "Each mark is the classes with that pair of accuracies; larger marks hold more. Above the "
        "diagonal, natural sampling did better."
    )
    for axes, row in zip(grid, most_skewed.values(), strict=True):
        uniform = _uniformly(family, row.pooled)
        assert uniform
        pairs = np.column_stack([uniform.by_class, row.pooled.by_class]).round()
        axes.plot([0, 100], [0, 100], color=GREY, linewidth=0.8)
        for part, ranks, marker, colour in (
            ("Tail", slice(row.head, None), "o", 0),
            ("Head", slice(row.head), "*", 1),
        ):
            marks = Counter(map(tuple, pairs[ranks]))
            areas = (80 if part == "Head" else 22) * np.sqrt(list(marks.values()))
            look = {
                "marker": marker,
                "color": COLOURS[colour],
                "edgecolors": "black" if part == "Head" else "none",
            }
            axes.scatter(
                *np.array(list(marks)).T, s=areas, alpha=0.6, linewidths=0.5, label=f"{part} classes", **look
            )
        axes.set(
            xlabel="Accuracy, uniform sampling (%)", ylabel="Accuracy, natural sampling (%)", aspect="equal"
        )
        axes.set_title(f"{row.name}; {row.head_images:,} and {row.tail_images:,} images")
        caption += (
            f" With {row.name}, the tail averages {uniform.mean('tail_accuracy', row.head):.1f}% under uniform "
            f"sampling and {row.mean('tail_accuracy'):.1f}% under natural."
        )
    legend_below(figure)
    return caption, figure
