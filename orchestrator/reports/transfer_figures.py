"""The paper's Figures 5 to 8: what the head does for the tail, and the tail for the head."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from orchestrator.reports.blocks import per_recipe
from orchestrator.reports.findings import Family, Pooled, TwoLevel
from orchestrator.reports.intervals import Estimate
from orchestrator.reports.style import COLOURS, GREY, legend_below, log_axis, panels, plot_estimates, series

PART_MODELS = "a power_law cell, with its dataset.train_on: head and tail models"
HEAD_MODEL = "its head-only model (dataset.train_on: head, or the uniform cell of that size)"


def _histogram(axes: Axes, family: Family, whole: Pooled) -> None:
    """Draw the error rates of head and tail classes, in the joint model and in models of their own."""
    head, (head_model, tail_model) = whole.draw.head, family.part_models(whole.draw)
    parts = [
        ("Tail", whole.by_class[head:], tail_model, 0, ""),
        ("Head", whole.by_class[:head], head_model, 1, "////"),
    ]
    bins = np.linspace(0, 100, 11)
    for name, joint, alone, colour, hatch in parts:
        errors = 100 - joint[np.isfinite(joint)]
        if not len(errors):
            continue
        weights = np.full(len(errors), 100 / len(errors))
        look = {
            "facecolor": (COLOURS[colour], 0.3),
            "edgecolor": COLOURS[colour],
            "hatch": hatch,
            "linewidth": 0.6,
        }
        axes.hist(errors, bins, weights=weights, histtype="stepfilled", label=f"{name}, joint model", **look)
        axes.plot(errors.mean(), 1.0, transform=axes.get_xaxis_transform(), clip_on=False, **series(colour))
        if alone:
            errors = 100 - alone.by_class[np.isfinite(alone.by_class)]
            shares = np.histogram(errors, bins)[0] * 100 / len(errors)
            axes.plot(
                bins[:-1] + 5, shares, label=f"{name}-only model", **series(colour, 1) | {"markersize": 3.5}
            )
            axes.plot(errors.mean(), 0.95, transform=axes.get_xaxis_transform(), **series(colour, 1))
    counts = whole.draw.counts
    axes.set_title(
        f"{head:,} head, {len(counts) - (head or 0):,} tail; {counts[0]:,} to {counts[-1]:,} images", pad=10
    )
    axes.set(xlabel="A class's test error (%)", ylabel="Share of the part's classes (%)", xlim=(0, 100))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.12)


@per_recipe(
    "figure-5",
    "Figure 5. Transfer from head to tail",
    f"head_tail cells over dataset.head_images; for its second panel, {PART_MODELS}",
)
def figure_5(family: Family) -> tuple[str, object] | None:
    runs = [run for run in family.series() if not all(row.pooled.flat for row in run)]
    tails = [one for one in family.long_tails if any(family.part_models(one.draw))] or family.long_tails
    if not runs:
        return None
    figure, (axes, *second) = panels(1 + bool(tails), size=(5.2, 3.9))
    for index, run in enumerate(runs):
        heads, rests = ([row.mean(f"{part}_accuracy") for row in run] for part in ("head", "tail"))
        axes.plot(heads, rests, label=f"{run[0].name} of {run[0].tail_images:,}", **series(index))
        for row, x, y in zip(run, heads, rests, strict=True):
            shift = (4, 5) if index % 2 == 0 else (4, -11)
            axes.annotate(
                f"{row.head_images:,}",
                (x, y),
                xytext=shift,
                textcoords="offset points",
                fontsize=7.5,
                color=COLOURS[index % len(COLOURS)],
            )
    axes.set(
        title="(a) As the head grows",
        xlabel="Head accuracy (%)",
        ylabel="Tail accuracy (%)",
        xlim=(-3, 106),
        ylim=(-3, 106),
    )
    caption = (
        "(a) Numbers are images per head class. A line that rises to the right would mean that the head "
        "helps the tail. "
    )
    if tails:
        _histogram(second[0], family, max(tails, key=lambda one: sum(one.draw.counts)))
        second[0].set_title(f"(b) {second[0].get_title()}", pad=10)
    legend_below(figure, across=4)
    return caption + (
        "(b) The largest long tail; marks at the top are means."
        if tails
        else f"Panel (b) needs {PART_MODELS}."
    ), figure


@per_recipe("figure-6", "Figure 6. Head and tail, trained together and apart", PART_MODELS)
def figure_6(family: Family) -> tuple[str, object] | None:
    tails = [one for one in family.long_tails if any(family.part_models(one.draw))]
    if not tails:
        return None
    figure, grid = panels(len(tails), across=2, size=(5.0, 3.2))
    for axes, whole in zip(grid, tails, strict=True):
        _histogram(axes, family, whole)
    legend_below(figure, across=4)
    errors = ", ".join(f"{100 - one.mean():.1f}%" for one in tails)
    return (
        "Marks at the top are means: filled for the joint model, hollow for a part's own. Overall "
        f"joint error: {errors}.",
        figure,
    )


def _head_error(row: TwoLevel) -> Estimate | None:
    return 100 - found if (found := row.pooled.estimate("head_isolated_accuracy", row.head)) else None


@per_recipe("figure-7", "Figure 7. What the tail does for the head", f"a head_tail cell and {HEAD_MODEL}")
def figure_7(family: Family) -> tuple[str, object] | None:
    rows = [row for row in family.two_level() if family.part_models(row.pooled.draw, row.head)[0]]
    groups = {
        name: [row for row in rows if row.name == name] for name in dict.fromkeys(row.name for row in rows)
    }
    if not groups:
        return None
    figure, (uniform, *grid) = panels(1 + len(groups))
    for index, (axes, (name, group)) in enumerate(zip(grid, groups.items(), strict=True)):
        head, classes = group[0].head, group[0].classes
        alone = {images: 100 - one.accuracy for images, one in family.curves.get(head, {}).items()}
        equal = [
            TwoLevel(one, head, images, images) for images, one in family.curves.get(classes, {}).items()
        ]
        for where in (uniform, axes):
            plot_estimates(
                where,
                list(alone),
                list(alone.values()),
                label=f"{head:,} head classes alone",
                **series(index),
            )
        look = series(index, 1)
        plot_estimates(
            uniform,
            [row.head_images for row in equal],
            list(map(_head_error, equal)),
            label=f"{name}, equal counts",
            **look,
        )
        for line, tail in enumerate(sorted({row.tail_images for row in group})):
            run = [row for row in group if row.tail_images == tail]
            look = series(len(groups) + 2 * index + line, 1 + line)
            plot_estimates(
                axes,
                [row.head_images for row in run],
                list(map(_head_error, run)),
                label=f"{name} of {tail:,}",
                **look,
            )
        axes.set_title(f"({chr(98 + index)}) {name}")
    uniform.set_title("(a) Uniform datasets")
    for axes in figure.axes:
        axes.set(xlabel="Images per head class", ylabel="Error on the head (%)")
        log_axis(axes, "x", (x for line in axes.lines for x in np.asarray(line.get_xdata())))
    legend_below(figure, across=4)
    return (
        "Solid lines train on the head alone. Broken lines add the tail in training, and rule it out at test time.",
        figure,
    )


@per_recipe(
    "figure-8",
    "Figure 8. Validating on the head alone",
    "a cell with dataset.validate_on: head, and the same cell with all",
)
def figure_8(family: Family) -> tuple[str, object] | None:
    cases = {(one.draw.head, one.draw.counts): one for one in family.points if one.draw.head_validates}
    cases = {key: one for key, one in cases.items() if family.find(one.draw, sampling=one.sampling)}
    if not cases:
        return None
    figure, (axes,) = panels(1, size=(max(5.6, 2.3 * len(cases)), 3.2))
    bars = [
        ("Head alone", GREY, ""),
        ("Head and tail, validated on both", COLOURS[0], "//"),
        ("Head and tail, validated on the head", COLOURS[4], ".."),
    ]
    for place, one in enumerate(cases.values()):
        head_model, both = family.part_models(one.draw)[0], family.find(one.draw, sampling=one.sampling)
        joint = [point.estimate("head_isolated_accuracy", one.draw.head) for point in (both, one) if point]
        for slot, ((label, colour, hatch), found) in enumerate(
            zip(bars, [head_model.accuracy if head_model else None, *joint], strict=True)
        ):
            if found:
                error, x = 100 - found, place + 0.27 * (slot - 1)
                axes.bar(
                    x, error.value, 0.25, facecolor=(colour, 0.55), edgecolor=colour, hatch=hatch, label=label
                )
                axes.vlines(x, *error.interval, color="black", linewidth=0.9)
                axes.annotate(
                    f"{error.value:.1f}",
                    (x, error.value),
                    xytext=(2, 2),
                    textcoords="offset points",
                    fontsize=8,
                )
    names = [
        f"{head:,} head of {counts[0]:,}\n{len(counts) - (head or 0):,} tail of {counts[-1]:,}"
        for head, counts in cases
    ]
    axes.set_xticks(range(len(cases)), names)
    axes.set(ylabel="Error on the head (%)", xlim=(-0.6, len(cases) - 0.4))
    axes.yaxis.set_major_locator(MaxNLocator(6))
    axes.margins(y=0.12)
    axes.grid(axis="x", visible=False)
    complete = all(family.part_models(one.draw)[0] for one in cases.values())
    lacking = "" if complete else f" The grey bar needs {HEAD_MODEL}."
    legend_below(figure)
    return (
        f"Tail classes are ruled out at test time. Lines are 95% intervals.{lacking}",
        figure,
    )
