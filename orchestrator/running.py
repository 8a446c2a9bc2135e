"""A run from start to end: check, lock, compute what is missing, report, record."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from orchestrator.agenda import Agenda
from orchestrator.capacity import ResourceLimits, check_workers
from orchestrator.cells import Cell, one_per_trial
from orchestrator.console import say
from orchestrator.costs import remaining
from orchestrator.local_ray import ray_session
from orchestrator.planning import Plan
from orchestrator.progress import Board
from orchestrator.recording import Recorder
from orchestrator.reports.writing import write_report
from search_spaces.config.study import Study
from search_spaces.errors import BadInput, counted
from search_spaces.hashing import fingerprint
from storage.fs.lock import hold, holder
from storage.fs.paths import StorageError, StoragePath, user_cache
from storage.tracking.store import Tracking, import_mlflow
from storage.workspace.layout import Workspace
from trainables.backbones.timm_backbone import check_weights
from trainables.backbones.weights import staged_weights


@dataclass(frozen=True)
class Outcome:
    """How a run or a report ended. `exit_status` is what `longtail run` would return.

    `points` names the grid point of each row of `results`; `failed` and `short` map cells to reasons.
    """

    results: pd.DataFrame
    points: pd.Series
    report: str
    failed: dict[str, str]
    short: dict[str, str]
    unfinished: int
    unrecorded: str | None
    exit_status: int


def run_study(
    study: Study, address: str | None, max_hours: float | None, spending: ResourceLimits
) -> Outcome:
    """Run the trials that have no result, then write the report."""
    deadline = math.inf if max_hours is None else time.time() + 3600 * max_hours
    source = StoragePath(study.collection.path or study.collection.train or "")
    if not source.exists():
        raise BadInput(f"The collection {source} does not exist. Give a folder of images, or a manifest.")
    workspace = Workspace.open(study.workspace, create=True)
    with _stopping_on_sigterm(), hold(workspace.place) as lock_lost:
        plan = Plan(study)
        for warning in plan.warnings:
            say(f"Note: {warning}")
        if all(cell.short for cell in plan.cells):
            raise BadInput(
                "\n  ".join(
                    ["No cell can run.", *(f"{cell} is short: {cell.short}" for cell in plan.cells[:10])]
                )
            )
        recorder = _recorder(plan)
        _stage_weights(plan)
        plan.record()
        for id in {cell.spec.id for cell in plan.cells if cell.spec and plan.result(cell)}:
            if workspace.trial(id).checkpoint.parent.exists():  # its process died just after the result
                workspace.trial(id).tidy()
        if remaining(plan) or any(map(plan.lacks_remedy, plan.cells)):
            with Board(plan) as board:
                if recorder:
                    recorder.follow(board.computing, board.touched)
                try:
                    _compute(plan, board, address, spending, deadline, lock_lost)
                except BaseException as error:
                    if isinstance(error, StorageError):
                        error.exit_status = 1  # by now it is a failure, not bad input
                    if recorder:
                        recorder.stop(patience=2)
                    raise
        return _conclude(plan, recorder)


def report_study(study: Study) -> Outcome:
    """Rebuild the report from whatever has finished, and fill in MLflow unless a run is doing that."""
    plan = Plan(study)
    Workspace.open(study.workspace, create=True)
    if holder(plan.workspace.place):
        return _conclude(plan, None, force=True, record=False)
    return _conclude(plan, _recorder(plan), force=True)


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {one: signal.signal(one, signal.default_int_handler) for one in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)


def _recorder(plan: Plan) -> Recorder | None:
    tracking = Tracking.of(plan.study.tracking_uri, plan.workspace.place)
    if tracking is None:
        say(
            "Note: with a bucket and no tracking server, nothing goes to MLflow now. `longtail ui` rebuilds it."
        )
        return None
    import_mlflow()  # here, since importing from two threads at once can deadlock
    tracking.check_access(plan.study.name)
    return Recorder(tracking, plan.study.name, plan.workspace)


def _to_run(plan: Plan) -> list[Cell]:
    """List cells that between them ask for all that the remaining trials can."""
    ends = [
        cell for search in plan.searches.values() if search.to_propose for cell in search.ends if cell.spec
    ]
    return remaining(plan) + ends


def _workers_of_fine_tunes(plan: Plan) -> list[int]:
    """List what shares the cores. SVMs are over too soon to count, unless there is nothing else."""
    cells = one_per_trial(cell for cell in plan.cells if not cell.point.search)
    cells += 2 * [max(search.ends, key=lambda cell: cell.workers) for search in plan.searches.values()]
    return [cell.workers for cell in cells if cell.settings.method != "svm"] or [1] * len(cells)


def _stage_weights(plan: Plan) -> None:
    """Fetch and check the starting weights, and put a user's file where every worker can read it."""
    cache, cells = (
        plan.workspace.cache,
        _to_run(plan) + [cell for cell in plan.cells if plan.lacks_remedy(cell)],
    )
    for network in {
        fingerprint(vars(cell.spec.model)): cell.spec.model for cell in cells if cell.spec
    }.values():
        check_weights(plan.maker.outline(network), network, cache)
        if network.weights_file:
            staged_weights(cache, network.weights).write(StoragePath(network.weights_file).read())


def _compute(
    plan: Plan,
    board: Board,
    address: str | None,
    spending: ResourceLimits,
    deadline: float,
    lock_lost: threading.Event,
) -> None:
    place = plan.workspace.place
    log = (Path(place.url) if place.local else user_cache() / fingerprint(place.url)) / "logs" / "ray.log"
    board.stage = "Starting Ray"
    with ray_session(address, log) as joined:
        # These import Ray, which must come after its environment is set.
        from orchestrator.cluster import survey
        from orchestrator.preparation import fill_cache, fit_missing_remedies
        from orchestrator.tuning import run_agenda

        capacity = survey(plan, spending, _workers_of_fine_tunes(plan), joined)
        check_workers(max([1, *(cell.workers for cell in _to_run(plan))]), capacity)
        board.slots, board.stage = capacity.slots, None
        where = (
            counted(capacity.most_workers, "GPU")
            if capacity.gpus
            else counted(capacity.slots * capacity.cpus, "CPU")
        )
        board.say(f"{counted(len(remaining(plan)), 'trial')} to run on {where}. Ray's log is {log}")
        if capacity.gpus_to_come:
            board.say(
                "No GPU is up yet. Waiting for the autoscaler to bring GPUs; nothing will train on CPUs."
            )
        fill_cache(plan, remaining(plan), capacity, board, deadline)
        run_agenda(Agenda(plan, capacity, board, deadline, lock_lost))
        fit_missing_remedies(plan, capacity, board, deadline)


def _conclude(plan: Plan, recorder: Recorder | None, force: bool = False, record: bool = True) -> Outcome:
    if record:
        plan.record()
    results = write_report(plan, force)
    statuses = [(cell, *plan.status(cell)) for cell in plan.cells]
    failed = {str(cell): reason or "" for cell, status, reason in statuses if status == "failed"}
    failed |= {
        str(one): plan.failures[one.spec.id]
        for one in plan.candidates
        if one.spec and one.spec.id in plan.failures
    }
    short = {str(cell): reason or "" for cell, status, reason in statuses if status == "short"}
    unfinished = sum(status == "todo" for _, status, _ in statuses)
    unrecorded = recorder.finish() if recorder else None
    page = str(plan.workspace.report / "index.html")
    points = pd.Series(
        [f"{cell.point.experiment} {cell.at}".strip() for cell, status, _ in statuses if status == "done"]
    )
    return Outcome(
        results, points, page, failed, short, unfinished, unrecorded, 3 if unfinished else 1 if failed else 0
    )
