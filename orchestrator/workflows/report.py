"""How every run ends, and what `longtail report` does: write the report, and fill in MLflow."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from orchestrator.analysis.results.study_results import StudyResults, read_results
from orchestrator.execution.listeners.mlflow_recorder import MlflowRecorder
from orchestrator.logs import logging_to_workspace
from orchestrator.report.caveats import describe_marked_cells, describe_savings, describe_winners_at_an_edge
from orchestrator.report.writing import write_report
from search_spaces.config.study import Study
from storage.fs.lock import lock_holder
from storage.tracking.store import Tracking, import_mlflow
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.report")

EXIT_TRIAL_FAILED = 1
EXIT_OUT_OF_TIME = 3


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run or a report ended. `exit_status` is what `longtail run` would return."""

    results: pd.DataFrame
    points: pd.Series  # the grid point of each row of `results`
    marks: dict[str, set[str]]  # the words that mark each grid point
    caveats: list[str]  # why, and what to change
    headline_metric: str
    report: str
    failed: dict[str, str]  # cells, with their reasons
    short: dict[str, str]
    unfinished: int
    unrecorded: str | None  # a sentence on what MLflow lacks
    exit_status: int


def report_study(study: Study) -> Outcome:
    """Rebuild the report from whatever has finished, and fill in MLflow unless a run is doing that."""
    with logging_to_workspace(Workspace.open(study.workspace)):
        results = read_results(study)
        workspace = Workspace.open(study.workspace, create=True)
        recorder = None if lock_holder(workspace.path) else open_recorder(study, results.plan.folder)
        return conclude(results, recorder, redraw=True)


def open_recorder(study: Study, folder: StudyFolder) -> MlflowRecorder | None:
    """Check the study's MLflow store, if it has one."""
    tracking = Tracking.of(study)
    if tracking is None:
        log.warning(
            "Note: with a bucket and no tracking server, nothing goes to MLflow now. `longtail ui` rebuilds it."
        )
        return None
    import_mlflow()  # here, since importing from two threads at once can deadlock
    tracking.check_access(study.name)
    return MlflowRecorder(tracking, study.name, folder)


def conclude(
    results: StudyResults, recorder: MlflowRecorder | None, only: Sequence[str] = (), redraw: bool = False
) -> Outcome:
    """Report on the whole study. What is failed, short or unfinished counts `only` some experiments, if given."""
    table = write_report(results, force=redraw)
    state = results.state.only(only)
    reasons: dict[str, dict[str, str]] = defaultdict(dict)
    for cell in state.cells():
        status = state.status(cell)
        reasons[status.name][str(cell)] = status.reason or ""
    for cell, _ in state.lacking_scores():
        cause = state.workspace.trial(cell.trial.id).failure() if cell.trial else None
        reasons["failed" if cause else "todo"][str(cell)] = cause or ""
    for candidate in state.candidates():
        if cause := state.failure(candidate):
            reasons["failed"][str(candidate)] = cause
    exit_status = 0
    if reasons["todo"]:
        exit_status = EXIT_OUT_OF_TIME
    elif reasons["failed"]:
        exit_status = EXIT_TRIAL_FAILED
    marks: dict[str, set[str]] = defaultdict(set)
    runs = results.reported_cells
    points = [run.cell.point_name + " (earlier)" * run.is_superseded for run in runs]
    for point, run in zip(points, runs, strict=True):
        marks[point].update(caveat.word for caveat in run.caveats)
    return Outcome(
        marks=marks,
        caveats=describe_marked_cells(results.reported_cells)
        + describe_winners_at_an_edge(results)
        + describe_savings(results),
        results=table,
        points=pd.Series(points),
        headline_metric="accuracy" if all(run.has_balanced_test for run in runs) else "class_accuracy",
        report=str(state.workspace.report_page),
        failed=reasons["failed"],
        short=reasons["short"],
        unfinished=len(reasons["todo"]),
        unrecorded=recorder.catch_up(results.collection.id) if recorder else None,
        exit_status=exit_status,
    )
