"""The paper's Figures 1 and 2: the shapes of the data, and error against its amount."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from orchestrator.reports import published
from orchestrator.reports.blocks import MOST_RECIPES, Block, Figure, Missing
from orchestrator.reports.findings import Findings
from orchestrator.reports.laws import fit_broken_law
from orchestrator.reports.style import GREY, clip, legend_below, log_axis, panels, plot_estimates, series
from storage.cache.images import read_original
from storage.images import UnusableImage, centre_crop, decode

GALLERY = 8


def figure_1(findings: Findings) -> Iterator[Block]:
    """Draw the collection's class sizes with the fitted law, and the long-tailed datasets."""
    drawn = {}
    for shape in ("power_law", "head_tail"):
        cells = [cell for cell in findings.plan.cells if cell.settings.dataset.shape == shape]
        drawn[shape] = sorted(
            {
                (one.draw.head, one.draw.counts)
                for one in cells
                if one.draw and one.draw.head and len(set(one.draw.counts)) > 1
            }
        )
    drawn = {shape: datasets for shape, datasets in drawn.items() if datasets}
    figure, (whole, *others) = panels(1 + len(drawn), size=(3.5, 3.5))
    counts = np.sort(findings.plan.pool.classes["images"].to_numpy())[::-1]
    ranks = np.arange(1, len(counts) + 1)
    whole.plot(ranks, counts, label="Images", **series(0) | {"markersize": 3, "linestyle": "none"})
    caption = (
        f"The collection has {counts.sum():,} images of {len(counts):,} classes, from {counts[0]:,} down to "
        f"{counts[-1]:,}. "
    )
    if law := fit_broken_law(counts):
        whole.plot(
            ranks, law.at(ranks), color="black", linestyle="--", linewidth=1.1, label="Broken power law"
        )
        caption += (
            f"The fitted law starts at {law.top:,.0f} images and breaks at class {law.head:,}, with exponents "
            f"{law.head_exponent:z.2f} and {law.tail_exponent:z.2f} (published on eBird: -0.35 and -1.71). "
        ).replace("-", "−")
    whole.set(title="(a) The collection", ylabel="Images")
    for axes, letter, (shape, datasets) in zip(others, "bc", drawn.items(), strict=False):
        for index, (head, sizes) in enumerate(datasets):
            look = series(index, index) | {
                "markevery": [0],
                "drawstyle": "steps-mid" if shape == "head_tail" else "default",
            }
            axes.plot(
                range(1, len(sizes) + 1), sizes, label=f"{head:,} head: {sizes[0]:,} to {sizes[-1]:,}", **look
            )
        axes.set(
            title=f"({letter}) {'Power-law' if shape == 'power_law' else 'Head-and-tail'} datasets",
            ylabel="Training images",
        )
    for axes in figure.axes:
        axes.set_xlabel("Class, by rank")
        log_axis(axes, "x", range(1, int(axes.dataLim.x1) + 1))
        log_axis(axes, "y")
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
            ncols=1 + (len(axes.lines) > 4),
            fontsize=7,
            columnspacing=0.8,
        )
    absent = [shape for shape in ("power_law", "head_tail") if shape not in drawn]
    caption += f"Panels of datasets need cells of shape {' and '.join(absent)}." if absent else ""
    yield Figure("figure-1", "Figure 1. The long tail", caption, figure)


def figure_2a(findings: Findings) -> Iterator[Block]:
    """Draw error against images per class, a line for each number of classes and each recipe."""
    title = "Figure 2a. Error against images per class"
    families = [family for family in findings.families if family.uniform]
    families = [one for one in families if len(one.uniform) > 1] or families
    families = sorted(families, key=lambda one: -len(one.uniform))[:MOST_RECIPES]
    if not families:
        yield Missing(title, "cells with dataset.shape: uniform")
        return
    figure, (axes,) = panels(1, size=(6.4, 3.8))
    sizes = {size for family in families for size in family.uniform}
    class_counts = sorted({classes for classes, _ in sizes})
    for line, family in enumerate(sorted(families, key=lambda one: one.method)):
        for classes, curve in family.curves.items():
            look = series(
                class_counts.index(classes), line or int(family.method == "svm" and len(families) == 1)
            )
            errors = [100 - one.accuracy for one in curve.values()]
            plot_estimates(
                axes, list(curve), errors, label=f"{classes:,} classes, {clip(family.name)}", **look
            )
    tuned = {size for family in families if family.method == "finetune" for size in family.uniform}
    for classes in class_counts:
        known = {
            images: 100 - value
            for (count, images), value in published.UNIFORM.items()
            if count == classes and (count, images) in tuned
        }
        if known:
            look = series(class_counts.index(classes), 2) | {
                "color": GREY,
                "markerfacecolor": GREY,
                "alpha": 0.6,
            }
            axes.plot(
                list(known), list(known.values()), label=f"{classes:,} classes, published on eBird", **look
            )
    axes.set(xlabel="Training images per class", ylabel="Test error (%)")
    log_axis(axes, "x", (images for _, images in sizes))
    if min(min(line.get_ydata()) for line in axes.lines) > 0.5:
        axes.set_ylim(bottom=max(axes.dataLim.y0 * 0.85, 0.3), top=axes.dataLim.y1 * 1.15)
        log_axis(axes, "y")
    legend_below(figure)
    yield Figure(
        "figure-2a",
        title,
        "Uniform datasets. Points are means over seeds, and bars are 95% intervals.",
        figure,
    )


def figure_2b(findings: Findings) -> Iterator[Block]:
    """Show the most confident mistakes of the best-fed model that made any."""
    title = "Figure 2b. Misclassified images"
    erring = [one for one in findings.points if (one.first.predicted != one.first.targets).any()]
    if not erring:
        yield Missing(title, "a finished cell that got a test image wrong")
        return
    point = max(
        erring,
        key=lambda one: (min(one.draw.counts), one.settings.method == "finetune", len(one.draw.counts)),
    )
    run, plan = point.first, findings.plan
    scores = run.scores()
    wrong = np.flatnonzero(run.predicted != run.targets)
    wrong = wrong[np.argsort(scores[wrong, run.targets[wrong]] - scores[wrong, run.predicted[wrong]])]
    shown = []
    for index in wrong[:GALLERY]:
        row = plan.pool.table.iloc[run.rows[index]]
        with suppress(OSError, UnusableImage):
            picture = decode(read_original(plan.collection.root, row["image"], row["digest"]), at_least=256)
            shown.append((index, centre_crop(picture, 256, 1.0, "bicubic")))
    if not shown:
        yield Missing(title, "the collection's images, which cannot be read")
        return
    figure, grid = panels(len(shown), across=4, size=(2.5, 2.6))
    for axes, (index, pixels) in zip(grid, shown, strict=True):
        axes.imshow(pixels)
        axes.set_title(
            f"{clip(run.classes[run.targets[index]], 30)}\ntaken for {clip(run.classes[run.predicted[index]], 24)}",
            fontsize=8,
        )
        axes.set_axis_off()
    caption = (
        f"The cell “{run.cell}” got {len(wrong):,} of {len(run.rows):,} test images wrong. These are its most "
        "confident mistakes."
    )
    yield Figure("figure-2b", title, caption, figure)
