"""The remedies compared, on the trials that they share."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from orchestrator.reports.blocks import Block, Figure, Missing, Table
from orchestrator.reports.comparisons import difference
from orchestrator.reports.findings import METHODS, Findings, Pooled
from orchestrator.reports.measured import SHOTS
from orchestrator.reports.style import legend_below, panels, series
from search_spaces.remedies import REMEDIES, why_not
from storage.workspace.layout import read_arrays

MOST_TRIALS = 6
COLUMNS = {"Overall": "accuracy", "Head": "head_accuracy", "Tail": "tail_accuracy"}
COLUMNS |= dict(zip(("Many-shot", "Medium-shot", "Few-shot"), SHOTS, strict=True))


def remedy_comparisons(findings: Findings) -> Iterator[Block]:
    """Compare all the remedies that have been fitted to a point's trials with none."""
    cases: dict[object, Pooled] = {}
    for one in findings.points:
        if one.settings.remedy != "none":
            cases.setdefault((tuple(run.folder.id for run in one.runs), one.draw.head), one)
    if not cases:
        yield Missing("Remedies", "a cell with remedy: best, or with any remedy. Adding one retrains nothing")
    largest = sorted(cases.values(), key=lambda one: -sum(one.draw.counts))[:MOST_TRIALS]
    for number, point in enumerate(largest, 1):
        fitted = [name for name in (*REMEDIES, "best") if all(run.folder.fitted(name) for run in point.runs)]
        variants = {
            name: Pooled([run.with_remedy(name) for run in point.runs], findings.bootstrap)
            for name in ["none", *fitted]
        }
        draw, method = point.draw, point.settings.method
        name = (
            f"{point.point.experiment}, {METHODS[method]} on {len(draw.counts):,} classes and "
            f"{sum(draw.counts):,} images"
        )
        yield Table(f"remedies-{number}", f"Remedies: {name}", _caption(variants, method), _table(variants))
        if (
            (paths := [name for name in ("logit_adjust", "tau_norm") if name in variants])
            and point.estimate("tail_accuracy")
            and point.estimate("head_accuracy")
        ):
            yield _trade(f"tau-{number}", name, variants, paths)


def _caption(variants: dict[str, Pooled], method: str) -> str:
    if "best" in variants:
        picks = Counter(run.remedy for run in variants["best"].runs).most_common()
        picked = "Validation picked " + ", ".join(
            f"{name} at {count} of {len(variants['best'].runs)} seeds" for name, count in picks
        )
    else:
        picked = (
            f"Of these, {max(variants, key=lambda name: variants[name].val_accuracy)} is best on validation"
        )
    excuses = "".join(f" The {reason}." for name in REMEDIES if (reason := why_not(name, method)))
    return (
        f"{picked}. Test accuracy in percent, then the paired difference from none with its 95% interval; * marks one "
        f"that excludes 0. Many-shot classes have over 100 training images, few-shot under 20.{excuses}"
    )


def _table(variants: dict[str, Pooled]) -> pd.DataFrame:
    rows = []
    for name, one in variants.items():
        row: dict[str, object] = {"Remedy": name, "Validation": one.val_accuracy}
        for column, metric in COLUMNS.items():
            if (found := one.estimate(metric)) and (base := variants["none"].estimate(metric)):
                row |= {
                    column: found.value,
                    f"Δ {column.lower()}": "" if name == "none" else difference(found - base),
                }
        rows.append(row)
    return pd.DataFrame(rows)


def _trade(name: str, title: str, variants: dict[str, Pooled], paths: Sequence[str]) -> Figure:
    figure, (axes,) = panels(1, size=(5.8, 3.8))
    base = variants["none"]
    targets, in_head = base.first.targets, (base.first.ranks < (base.draw.head or 0))[base.first.targets]
    for index, remedy in enumerate(paths):
        runs = variants[remedy].runs
        right = np.mean(
            [
                read_arrays(run.folder.remedy(remedy) / "path.safetensors")["predicted"] == targets
                for run in runs
            ],
            axis=0,
        )
        heads, tails = (100 * right[:, part].mean(axis=1) for part in (in_head, ~in_head))
        taus = [tried["tau"] for tried in (runs[0].folder.fitted(remedy) or {})["tried"]]
        look = series(index, index)
        axes.plot(heads, tails, label=remedy, **look | {"markersize": 2.5})
        labelled: list[tuple[float, float]] = []
        for tau, x, y in zip(taus, heads, tails, strict=True):
            apart = all(
                np.hypot(x - a, y - b) > max(np.ptp(heads), np.ptp(tails), 10) / 7 for a, b in labelled
            )
            if apart and round(tau, 1) == tau:
                labelled.append((x, y))
                axes.annotate(
                    f"{tau:g}",
                    (x, y),
                    xytext=(4, 4) if index else (-12, -11),
                    textcoords="offset points",
                    fontsize=7.5,
                    color=look["color"],
                )
        chosen = variants[remedy].mean("head_accuracy"), variants[remedy].mean("tail_accuracy")
        axes.plot(
            *chosen,
            label=f"{remedy}, τ from validation",
            **look | {"markersize": 10, "linestyle": "none", "markeredgecolor": "black"},
        )
    axes.plot(
        base.mean("head_accuracy"),
        base.mean("tail_accuracy"),
        "*",
        color="black",
        markersize=11,
        label="none",
    )
    axes.set(xlabel="Head accuracy (%)", ylabel="Tail accuracy (%)")
    axes.margins(0.08)
    legend_below(figure)
    return Figure(
        name,
        f"Head against tail as τ varies: {title}",
        "Numbers are τ. These test accuracies show the trade; they chose nothing.",
        figure,
    )
