"""What `run`, `report`, `fit`, `export` and `tally` print when they end."""

import itertools
import json
import logging
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict

import pandas as pd

from orchestrator.analysis.statistics.intervals import SeedSpread
from orchestrator.report.formatting import METRIC_NAMES, format_spread, with_marks
from orchestrator.terminal import show, show_table
from orchestrator.workflows.export import Export, export_again, register_export
from orchestrator.workflows.fit import FitOutcome
from orchestrator.workflows.report import Outcome
from orchestrator.workflows.tally import TallyOutcome
from search_spaces.errors import BadInput
from search_spaces.wording import counted

log = logging.getLogger("longtail.run")

METRIC_HEADERS = {"accuracy": "accuracy", "head_accuracy": "head", "tail_accuracy": "tail"}
MOST_CELLS_NAMED = 20


MOST_CLASSES = 25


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
            "%s did not finish. `longtail run` resumes from the checkpoints.",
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


def show_fit(fitted: FitOutcome, as_json: bool) -> None:
    """Print a few lines, or one JSON object."""
    if as_json:
        show(json.dumps(asdict(fitted)))
        return
    show()
    for sentence in fitted.summary:
        show(sentence)
    show()
    show(f"Report:  {fitted.report}")
    triage = "" if fitted.accepted_share is None else " --triage"
    show(f"Predict: longtail predict {shlex.quote(fitted.model)} NEW_IMAGES{triage}")
    show(f"Improve: {fitted.advice}")


def show_tally(tally: TallyOutcome, as_json: bool) -> None:
    """Print a few lines and a table, or one JSON object."""
    if as_json:
        show(json.dumps(asdict(tally)))
        return
    show(
        f"Of {tally.images:,} images, the model decided {tally.by_model:,}, a person {tally.by_person:,}, "
        f"and nobody {tally.undecided:,}."
    )
    show("\n".join([*tally.summary, ""]))
    has_events = any("events" in row for row in tally.counts)
    rows = [
        [row["label"], row["images"], row["estimate"], f"{row['estimate_low']} to {row['estimate_high']}"]
        + ([row["events"]] if has_events else [])
        for row in tally.counts[:MOST_CLASSES]
    ]
    show_table(["class", "labelled", "estimate", "95% interval"] + (["events"] if has_events else []), rows)
    if len(tally.counts) > MOST_CLASSES:
        show(f"These are the commonest of {len(tally.counts):,} classes.")
    show(f"\nWrote labels.csv and counts.csv in {tally.output}")


def show_export(export: Export, output: str, register_as: str | None) -> None:
    """Say what was exported, and register it if asked to."""
    run = export.run
    accuracy = "not measured"
    if run.is_measured:
        accuracy = f"test {METRIC_NAMES[run.headline_metric]} {run.metric(run.headline_metric):.1f}%"
        accuracy = with_marks(accuracy, [caveat.word for caveat in run.caveats])
    show(
        f"Exported {run.cell.experiment} (trial {run.trial.id}, remedy {run.remedy}, {accuracy}) to {output}"
    )
    if register_as:
        version, tracking = register_export(export, register_as)
        show(f"Registered as models:/{register_as}/{version} at {tracking}")


def export_folder(model: str, output: str, onnx: bool, force: bool, has_study_options: bool) -> None:
    """Export a model folder again, which needs no study."""
    if model.endswith((".yaml", ".yml")) or has_study_options:
        raise BadInput("Name the trial or the experiment after the study. A model folder takes only --onnx.")
    export_again(model, output, onnx, force)
    show(f"Exported {model} to {output}")
