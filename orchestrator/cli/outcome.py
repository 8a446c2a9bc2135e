"""How `longtail run` and `longtail report` end: the results, what is missing, and where the report is."""

import itertools
import logging
from collections.abc import Iterable, Mapping

import pandas as pd

from orchestrator.analysis.statistics.intervals import SeedSpread
from orchestrator.report.formatting import format_spread, with_marks
from orchestrator.terminal import show, show_table
from orchestrator.workflows.report import Outcome
from search_spaces.wording import counted

log = logging.getLogger("longtail.run")

METRIC_HEADERS = {"accuracy": "accuracy", "head_accuracy": "head", "tail_accuracy": "tail"}
MOST_CELLS_NAMED = 20


def show_outcome(outcome: Outcome) -> None:
    """Print a row for each grid point, as mean ± standard deviation over its seeds."""
    headers = METRIC_HEADERS
    if outcome.headline_metric == "class_accuracy":
        headers = {"class_accuracy": "class accuracy"} | headers
    points = outcome.results.groupby(outcome.points, sort=False)
    rows = [_describe_point(name, runs, headers, outcome.marks[name]) for name, runs in points]
    show()
    show_table(["cell", "classes", "images", "seeds", *headers.values(), ""], rows)
    if outcome.headline_metric == "class_accuracy":
        show("\nClasses have unequal numbers of test images. In class accuracy, every class counts alike.")
    show()
    for caveat in outcome.caveats[:MOST_CELLS_NAMED]:
        show(caveat)
    _name_cells(outcome.short, "is short")
    _name_cells(outcome.failed, "failed")
    if outcome.unfinished:
        log.warning(
            "%s did not finish. `longtail run` goes on from the checkpoints.",
            counted(outcome.unfinished, "cell"),
        )
    if outcome.unrecorded:
        log.warning("%s", outcome.unrecorded)
    show(f"Report: {outcome.report}")


def _describe_point(
    name: str, runs: pd.DataFrame, metrics: Iterable[str], marks: Iterable[str]
) -> list[object]:
    first = runs.iloc[0]
    sizes = [int(first["classes"]), int(first["train_images"]), int(runs["accuracy"].count())]
    spreads = [format_spread(SeedSpread.of(runs[metric].dropna().tolist())) for metric in metrics]
    return [name, *sizes, *spreads, with_marks("", marks).strip()]


def _name_cells(reasons: Mapping[str, str], verb: str) -> None:
    for cell, reason in itertools.islice(reasons.items(), MOST_CELLS_NAMED):
        log.warning("%s %s: %s", cell, verb, reason)
    if len(reasons) > MOST_CELLS_NAMED:
        log.warning("... and %s more, which the report lists.", f"{len(reasons) - MOST_CELLS_NAMED:,}")
