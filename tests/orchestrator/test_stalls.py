"""Trials that hang, and the hard end of a run's time. Nothing here starts Ray."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import orchestrator
from orchestrator.execution.events import TrialStarted, WorkChanged
from orchestrator.execution.listeners.progress import ProgressDisplay
from orchestrator.execution.watchdog import TimeLimits
from orchestrator.planning.costs import TimeEstimator
from storage.workspace.checkpoints import load_checkpoint
from storage.workspace.layout import Workspace
from storage.workspace.records import HistoryRow
from tests.orchestrator.finished import finish_trial, planned
from tests.orchestrator.troubles import troubled

UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}
HANGING = """
import re, sys, pathlib, os, signal
from orchestrator.execution.watchdog import TimeLimits, Watchdog
def holding_the_gil():
    re.match("(a*)*b", "a" * 99)
def frozen():
    os.kill(os.getpid(), signal.SIGSTOP)
with Watchdog(TimeLimits(stall_seconds=0.5), pathlib.Path(sys.argv[1])) as watchdog, watchdog.watching():
    globals()[sys.argv[2]]()
"""


def only_trial(tmp_path):
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    return workspace.trial(*workspace.trial_ids())


def test_a_trial_that_hangs_once_is_logged_and_ends_as_if_it_had_not(study, run_here, tmp_path):
    file = study({"a": {"training": {"loss": troubled(tmp_path, "hang_once")}}}, dataset=UNIFORM)
    assert run_here(file, stall_minutes=0.05).exit_status == 0
    log = (tmp_path / "runs/study/logs/longtail.log").read_text()
    assert "in hang_once" in log
    assert log.count("was lost, and will resume. It showed no progress") == 1
    run_here(orchestrator.load_study(file, tmp_path / "alone"))
    scores = [file.read_bytes() for file in tmp_path.glob("**/scores.safetensors")]
    assert scores == [scores[0]] * 2


def test_a_trial_that_always_hangs_fails_and_the_others_go_on(study, run_here, tmp_path):
    experiments = {"good": {}, "hangs": {"training": {"loss": troubled(tmp_path, "hang")}}}
    outcome = run_here(study(experiments, dataset=UNIFORM), stall_minutes=0.04)
    assert (outcome.exit_status, list(outcome.results["experiment"])) == (1, ["good"])
    assert "--stall-minutes" in outcome.failed["hangs"]
    assert (tmp_path / "troubles").read_text().count("hang") == 3
    (failure,) = tmp_path.glob("runs/study/trials/*/failure.json")
    assert "in hang" in json.loads(failure.read_text())["details"]


def test_a_trial_that_is_slow_but_steady_is_left_alone(study, run_here, tmp_path):
    training = {"loss": troubled(tmp_path, "crawl"), "batch_size": 2, "max_epochs": 1}
    outcome = run_here(study({"a": {"training": training}}, dataset=UNIFORM), stall_minutes=0.05)
    assert outcome.exit_status == 0
    assert "no progress" not in (tmp_path / "runs/study/logs/longtail.log").read_text()


def test_the_default_limit_follows_the_pace_and_the_deadline():
    assert TimeLimits().seconds_for_step(is_update=True, longest_so_far=0) == 600
    assert TimeLimits().seconds_for_step(is_update=True, longest_so_far=0.1) == 120
    assert TimeLimits().seconds_for_step(is_update=True, longest_so_far=50) == 500
    assert TimeLimits(earlier_stalls=2).seconds_for_step(is_update=False, longest_so_far=1) == 2400
    assert TimeLimits(stall_seconds=7, earlier_stalls=2).seconds_for_step(False, 50) == 7
    assert TimeLimits(deadline=time.time()).seconds_for_step(False, 50) == pytest.approx(60, abs=5)


@pytest.mark.parametrize("how", ["holding_the_gil", "frozen"])
def test_a_worker_is_killed_however_it_hangs(tmp_path, how):
    done = subprocess.run([sys.executable, "-c", HANGING, tmp_path / "stack", how], timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert "No progress" in (tmp_path / "stack").read_text()
    assert how == "frozen" or f"in {how}" in (tmp_path / "stack").read_text()


def test_max_hours_ends_a_trial_that_hangs(study, run_here, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.execution.watchdog.GRACE_SECONDS", 1)
    monkeypatch.setattr("orchestrator.api.deadline_in", lambda _: time.time() + 8)
    file = study({"a": {"training": {"loss": troubled(tmp_path, "hang")}}}, dataset=UNIFORM)
    outcome = run_here(file, max_hours=1)
    assert (outcome.exit_status, outcome.failed, outcome.unfinished) == (3, {}, 1)


def test_max_hours_covers_the_search_for_related_images(study, command, backbones, tmp_path):
    file = study({"a": {"method": "svm"}}, model={"name": str(backbones / "resnet")})
    status, _, err = command("run", file, "--in-process", "--max-hours", 0)
    assert (status, "The time is up" in err) == (3, True)
    assert not list(tmp_path.glob("runs/study/cache/features-*/*"))


def test_sigterm_leaves_a_checkpoint_of_the_very_update(study, run_here, tmp_path):
    file = study(
        {"a": {"training": {"loss": troubled(tmp_path, "terminate", pid=os.getpid())}}}, dataset=UNIFORM
    )
    with pytest.raises(KeyboardInterrupt):
        run_here(file)
    progress = load_checkpoint(only_trial(tmp_path).checkpoint)["progress"]
    assert (len(progress["history"]), progress["updates"]) == (1, 2)
    assert run_here(file).exit_status == 0


def test_the_display_gives_no_time_left_for_a_trial_that_is_overdue(study, monkeypatch):
    state = planned(study({"a": {"seeds": [0, 1], "training": {"max_epochs": 9}}}, dataset=UNIFORM))
    finished, running = state.remaining_trials()
    state.workspace.trial(finished.id).write_inputs(finished.spec, finished.images())
    finish_trial(state.workspace.trial(finished.id), epochs=9)
    estimator = TimeEstimator()
    estimator.add(finished.spec, state.workspace.trial(finished.id).result())
    display = ProgressDisplay(state.workspace, estimator)
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    display(WorkChanged({state.cells()[1].key: running}, (), 1))
    display(TrialStarted(running))

    def shown_at(seconds, epochs):
        clock[0] = seconds
        state.workspace.trial(running.id).write_history([HistoryRow(epoch=n + 1) for n in range(epochs)])
        return display._describe_state()

    assert "not known yet" in shown_at(1000, epochs=1)
    assert "about 70 s" in shown_at(1010, epochs=2)
    assert "has made no step for" in shown_at(1500, epochs=2)
