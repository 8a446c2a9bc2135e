"""A run from start to end: check, lock, plan, compute what is missing, and report."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.execution.capacity import ComputeOptions
from orchestrator.execution.events import Listener
from orchestrator.execution.listeners.mlflow_recorder import MlflowRecorder
from orchestrator.execution.listeners.progress import ProgressDisplay
from orchestrator.execution.listeners.status_file import StatusFileWriter
from orchestrator.execution.machines import Machines
from orchestrator.execution.ray.session import cluster_address
from orchestrator.execution.repair import repaired_state
from orchestrator.execution.runner import Runner
from orchestrator.execution.watchdog import handling_signal
from orchestrator.logs import logging_to_workspace
from orchestrator.planning.cells import trials_of
from orchestrator.planning.changes import PlanChanges
from orchestrator.planning.costs import TimeEstimator
from orchestrator.planning.plan import make_plan
from orchestrator.planning.recorded import record_plan, record_plans_in_use
from orchestrator.planning.state import StudyState
from orchestrator.planning.study_as_run import keep_study
from orchestrator.prediction.related import find_related_before_running, find_related_by_features
from orchestrator.workflows.report import Outcome, conclude, open_recorder
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.wording import did_you_mean
from storage.fs.lock import hold_lock
from storage.fs.paths import StorageError, StorageFailedDuringRun, StoragePath
from storage.tracking.artifact_links import tidy_artifacts
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.run")

MOST_SHORT_CELLS_NAMED = 10


def run_study(study: Study, options: ComputeOptions, resplit: bool = False) -> Outcome:
    """Run the trials that have no result, then write the report."""
    check_before_running(study, options)
    with holding_workspace(study) as (folder, lock_lost):
        with folder.workspace.listed():
            state = plan_to_run(study, options, resplit)
            for sentence in PlanChanges(state.only(options.only)).sentences():
                log.info("%s", sentence)
        for warning in state.plan.warnings:
            log.warning("Note: %s", warning)
        check_some_cell_can_run(state.only(options.only))
        recorder = open_recorder(study, folder)
        compute_missing(state, Runner(state, options, lock_lost), recorder)
        with folder.workspace.listed():
            return conclude(StudyResults(state), recorder, only=options.only)


def plan_to_run(study: Study, options: ComputeOptions, resplit: bool = False) -> StudyState:
    """Plan a study on its final groups, which features have a say in, and repair what is damaged."""
    machines = Machines(
        options if options.in_process else replace(options, address=cluster_address(options.address))
    )
    look = partial(find_related_by_features, study=study, machines=machines)
    return repaired_state(make_plan(study, group_by_features=look, resplit=resplit), options.only)


def plan_without_running(study: Study, annotations_only: bool = False, resplit: bool = False) -> StudyState:
    """Plan a study on the groups that its run will have, as far as this machine can find them."""
    look = None if annotations_only else partial(find_related_before_running, study=study)
    return StudyState(
        make_plan(study, annotations_only, may_be_offline=True, group_by_features=look, resplit=resplit)
    )


@contextmanager
def holding_workspace(study: Study) -> Iterator[tuple[StudyFolder, threading.Event]]:
    """Make and lock a workspace, and log to it. The event is set if another run takes the lock."""
    workspace = Workspace.open(study.workspace, create=True)
    with _stopping_on_signals(), hold_lock(workspace.path) as lock_lost, logging_to_workspace(workspace):
        yield StudyFolder.for_writing(study), lock_lost


def compute_missing(state: StudyState, runner: Runner, recorder: MlflowRecorder | None) -> None:
    """Write the plan down, and run what it lacks."""
    with state.workspace.listed():
        record_run(state, runner)
        if not runner.has_work():
            return
    _compute(runner, state, recorder)
    with state.workspace.listed():
        record_end_of_run(state)


def record_end_of_run(state: StudyState) -> None:
    """Write down how far the run has come, and what it chose for itself."""
    state.plan.folder.write_last_run(state.to_record())
    record_plans_in_use(state)
    keep_study(state)


def record_run(state: StudyState, runner: Runner) -> None:
    """Check that the run can start, and write down what it is a run of."""
    log.debug("Running the study %s", state.plan.study.name)
    runner.check_and_stage_weights()
    runner.resume_stopped_trials()
    record_plan(state)
    state.plan.folder.write_last_run(state.to_record())
    state.plan.folder.write_running_trials([])
    _tidy_finished_trials(state)
    tidy_artifacts(state.workspace)


def check_before_running(study: Study, options: ComputeOptions) -> None:
    """Refuse what can be seen to be wrong before the workspace is touched."""
    for name in options.only:
        if name not in study.experiments:
            raise BadInput(
                f"--only {name}: the study has no such experiment.{did_you_mean(name, study.experiments)} "
                f"Its experiments are: {', '.join(study.experiments)}."
            )
    source = StoragePath(study.collection.location)
    if not source.exists():
        raise BadInput(f"The collection {source} does not exist. Give a folder of images, or a manifest.")


def check_some_cell_can_run(state: StudyState) -> None:
    """Refuse a study whose cells are all short."""
    if not state.runnable():
        cells = state.cells()[:MOST_SHORT_CELLS_NAMED]
        reasons = [f"{cell} is short: {state.status(cell).reason}" for cell in cells]
        raise BadInput("\n  ".join(["No cell can run.", *reasons]))


def _tidy_finished_trials(state: StudyState) -> None:
    """Drop the checkpoint of a trial whose process died just after it wrote its result."""
    for trial in trials_of(cell for cell in state.cells_and_folds() if state.result(cell)):
        folder = state.workspace.trial(trial.id)
        if folder.resume.exists():
            folder.tidy()


def _compute(runner: Runner, state: StudyState, recorder: MlflowRecorder | None) -> None:
    display = ProgressDisplay(
        state.workspace, TimeEstimator.from_workspace(state), state.reuse.planned(state.remaining_trials())
    )
    status_file = StatusFileWriter(state)
    listeners: list[Listener] = [status_file, display]
    if recorder:
        listeners.append(recorder)
    try:
        with status_file.writing(), display.showing(), recorder.following() if recorder else nullcontext():
            runner.run(listeners)
    except StorageError as error:
        raise StorageFailedDuringRun(str(error)) from error


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that either frees the lock and ends Ray."""
    interrupt = signal.default_int_handler
    with handling_signal(signal.SIGTERM, interrupt), handling_signal(signal.SIGINT, interrupt):
        yield
