"""The scheduler's decisions, with the test in the executor's place. Nothing trains."""

import threading
import time

import pytest

from orchestrator.execution.capacity import Capacity
from orchestrator.execution.events import (
    TrialFinished,
    TrialStarted,
    TrialStopped,
    TrialSubmitted,
    WorkChanged,
)
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.scheduler import Scheduler
from orchestrator.planning.state import StudyState
from storage.fs.paths import StorageError
from storage.workspace.records import HistoryRow
from tests.orchestrator.finished import finish_trial, planned

LOST = JobFailure("Its node died.", retryable=True)
SIZES = {"dataset": {"shape": "uniform", "classes": 3}, "grid": {"dataset.images": [2, 9, 5]}}
SEARCH = {"trials": 6, "space": {"training.lr": {"low": 0.001, "high": 0.1, "log": True}}}


@pytest.fixture
def events():
    return []


@pytest.fixture
def schedule(study, events):
    def make(experiments, slots=2, single_process=False, workspace="runs", only=(), **options):
        state = planned(study(experiments, workspace=workspace))
        capacity = Capacity(slots=slots, cpus=1, most_workers=slots, single_process=single_process)
        return Scheduler(state.only(only), capacity, events.append, **options), state

    return make


def finish(scheduler, job, val_accuracy=50.0, **fields):
    job.folder.write_history([HistoryRow(epoch=1, val_accuracy=val_accuracy)])
    finish_trial(job.folder, val_accuracy, **fields)
    scheduler.job_ended(job.folder.id)


def images_of(job):
    return job.folder.spec().dataset.images


def lr_of(job):
    return job.folder.spec().training.lr


def test_the_longest_trials_go_first_as_slots_come_free(schedule):
    scheduler, _ = schedule({"a": SIZES})
    first = scheduler.next_job()
    second = scheduler.next_job()
    assert (images_of(first), images_of(second)) == (9, 5)
    assert scheduler.next_job() is None
    finish(scheduler, second)
    assert images_of(scheduler.next_job()) == 2


def test_shared_and_finished_trials_are_not_handed_out_again(schedule):
    experiments = {"a": {}, "same": {"remedy": "ncm"}}
    scheduler, _ = schedule(experiments)
    job = scheduler.next_job()
    assert scheduler.next_job() is None
    finish(scheduler, job)
    assert not schedule(experiments)[0].has_work()


def test_listeners_hear_of_each_step(schedule, events):
    scheduler, _ = schedule({"a": {}})
    job = scheduler.next_job()
    assert not scheduler.is_computing
    scheduler.job_started(job.folder.id)
    assert scheduler.is_computing
    finish(scheduler, job, 75.0)
    assert [type(event) for event in events] == [WorkChanged, TrialSubmitted, TrialStarted, TrialFinished]
    assert [trial.id for trial in events[0].pending.values()] == [job.folder.id]
    assert events[-1].result.val_accuracy == 75


def test_a_trial_with_two_workers_waits_for_two_slots(schedule):
    scheduler, _ = schedule({"a": {}, "b": {"training": {"workers": 2}}})
    lone = scheduler.next_job(distributed=False)
    assert scheduler.next_job(distributed=True) is None
    finish(scheduler, lone)
    assert scheduler.next_job(distributed=True).workers == 2


def test_in_a_single_process_every_trial_has_one_worker(schedule):
    scheduler, _ = schedule({"a": {"training": {"workers": 4}}}, single_process=True)
    assert scheduler.next_job().workers == 1


def test_a_trial_that_is_lost_four_times_at_one_epoch_fails(schedule, events):
    scheduler, state = schedule({"a": {}})
    while job := scheduler.next_job():
        scheduler.job_ended(job.folder.id, LOST)
    assert [event.how for event in events if isinstance(event, TrialStopped)] == [
        "lost",
        "lost",
        "lost",
        "failed",
    ]
    assert StudyState(state.plan).status(state.cells()[0]) == ("failed", "Its node died.")


def test_a_trial_that_makes_progress_may_lose_any_number_of_workers(schedule):
    scheduler, _ = schedule({"a": {}})
    for epochs in range(1, 10):
        job = scheduler.next_job()
        job.folder.write_history([HistoryRow(epoch=epoch) for epoch in range(epochs)])
        scheduler.job_ended(job.folder.id, LOST)
    assert scheduler.has_work()


def test_a_new_checkpoint_within_one_epoch_is_progress(schedule):
    scheduler, _ = schedule({"a": {}})
    for updates in range(1, 10):
        job = scheduler.next_job()
        job.folder.checkpoint.write(bytes(updates))
        scheduler.job_ended(job.folder.id, LOST)
    assert scheduler.has_work()


def test_a_trials_own_error_fails_it_at_once_and_the_next_run_tries_again(schedule):
    scheduler, _ = schedule({"a": {}})
    scheduler.job_ended(scheduler.next_job().folder.id, JobFailure("ValueError: a slip"))
    assert not scheduler.has_work()
    assert schedule({"a": {}})[0].has_work()


def test_a_trial_out_of_memory_beside_another_is_tried_alone(schedule):
    out_of_memory = JobFailure("Out of memory.", out_of_memory=True)
    scheduler, state = schedule({"a": SIZES})
    crowded = scheduler.next_job()
    neighbour = scheduler.next_job()
    scheduler.job_ended(crowded.folder.id, out_of_memory)
    finish(scheduler, neighbour)
    alone = scheduler.next_job()
    assert alone.folder.id == crowded.folder.id
    assert scheduler.next_job() is None
    scheduler.job_ended(alone.folder.id, out_of_memory)
    assert list(state.trials.failures) == [crowded.folder.id]


def test_giving_up_on_a_large_trial_leaves_the_small_ones_to_run(schedule, events):
    scheduler, state = schedule({"a": {}, "b": {"training": {"workers": 2}}})
    large = scheduler.next_job(distributed=True)
    scheduler.hold_back(workers=2)
    scheduler.job_ended(large.folder.id)
    assert events[-1].how == "unstarted"
    assert (scheduler.has_work(distributed=True), scheduler.has_work(distributed=False)) == (False, True)
    assert state.trials.failures == {}


def test_the_workspace_is_believed_over_the_executor(schedule):
    scheduler, state = schedule({"a": SIZES})
    died_after_its_result = scheduler.next_job()
    wrote_nothing = scheduler.next_job()
    finish_trial(died_after_its_result.folder)
    scheduler.job_ended(died_after_its_result.folder.id, LOST)
    scheduler.job_ended(wrote_nothing.folder.id)
    assert [state.status(cell).name for cell in state.cells()] == ["todo", "done", "failed"]


def test_past_the_deadline_trials_pause_and_none_starts(schedule, events, monkeypatch):
    deadline = time.time() + 1000
    scheduler, state = schedule({"a": SIZES}, deadline=deadline)
    job = scheduler.next_job()
    assert job.stop.deadline == deadline
    scheduler.job_started(job.folder.id)
    monkeypatch.setattr(time, "time", lambda: deadline + 1)
    scheduler.job_ended(job.folder.id)
    assert events[-1].how == "paused"
    assert scheduler.next_job() is None
    assert state.trials.failures == {}


def test_a_run_that_lost_its_lock_starts_nothing(schedule):
    lock_lost = threading.Event()
    scheduler, _ = schedule({"a": {}}, lock_lost=lock_lost)
    lock_lost.set()
    with pytest.raises(StorageError, match="another run has taken it"):
        scheduler.next_job()


def test_only_leaves_other_experiments_and_their_failures_alone(schedule):
    experiments = {"a": {}, "b": {"training": {"lr": 0.5}}, "c": {"search": SEARCH}}
    scheduler, _ = schedule(experiments, only=["a"])
    scheduler.job_ended(scheduler.next_job().folder.id, JobFailure("a slip"))
    scheduler, state = schedule(experiments, only=["b"])
    assert lr_of(scheduler.next_job()) == 0.5
    assert scheduler.next_job() is None
    assert state.status(state.cells()[0]) == ("failed", "a slip")


def test_a_median_search_is_the_same_whatever_order_its_candidates_finish_in(schedule):
    def run_search(workspace, slots, which_ends):
        scheduler, state = schedule(
            {"s": {"search": SEARCH | {"trials": 8, "prune": "median"}}}, slots, workspace=workspace
        )
        running = []
        curves_seen = {}
        while scheduler.has_work() or running:
            running += iter(scheduler.next_job, None)
            job = running.pop(which_ends)
            curves_seen[lr_of(job)] = job.stop.completed_curves
            finish(scheduler, job, val_accuracy=100 * lr_of(job))
        return curves_seen, state.cells()[0].searched

    curves_seen, winner = run_search("one-by-one", slots=1, which_ends=0)
    assert [len(curves) for curves in curves_seen.values()] == [0, 0, 1, 2, 3, 4, 5, 6]
    assert winner == {"training.lr": max(curves_seen)}
    assert run_search("oldest-first", slots=4, which_ends=0) == (curves_seen, winner)
    assert run_search("newest-first", slots=4, which_ends=-1) == (curves_seen, winner)


def test_a_pruned_candidate_never_wins_and_the_winner_runs_at_the_other_seeds(schedule):
    scheduler, _ = schedule({"s": {"seeds": [0, 1], "search": SEARCH | {"trials": 2, "prune": "median"}}})
    pruned = scheduler.next_job()
    complete = scheduler.next_job()
    finish(scheduler, pruned, 90.0, outcome="pruned", search=pruned.stop.search)
    assert scheduler.next_job() is None
    finish(scheduler, complete, 10.0)
    later = scheduler.next_job()
    assert (later.folder.spec().seed, lr_of(later)) == (1, lr_of(complete))
    assert later.stop.search is None


def test_a_grid_runs_to_the_end_what_a_search_pruned(schedule):
    scheduler, _ = schedule({"s": {"search": SEARCH}})
    pruned = scheduler.next_job()
    finish(scheduler, pruned, outcome="pruned", search=pruned.stop.search)
    scheduler, _ = schedule({"g": {"training": {"lr": lr_of(pruned)}}})
    again = scheduler.next_job()
    assert again.folder.id == pruned.folder.id
    assert again.folder.result() is None
