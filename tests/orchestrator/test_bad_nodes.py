"""Faulty nodes and hanging trials, on the two nodes that the tests share."""

import os
import time
from dataclasses import dataclass

import pytest
import ray

import orchestrator
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.ray.node_checks import NodeChecker, NodeReport
from orchestrator.execution.ray.task_pool import TaskPool
from orchestrator.execution.waiting import MachineWait
from orchestrator.execution.watchdog import TimeLimits
from storage.workspace.checkpoints import load_checkpoint
from storage.workspace.layout import Workspace
from tests.orchestrator.troubles import troubled
from tests.servers import wait_for
from trainables.inference.features import Encoder

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")]
UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}


def log_of(tmp_path):
    return (tmp_path / "runs/study/logs/longtail.log").read_text()


@pytest.mark.usefixtures("hub_cache")
def test_workers_need_no_hub_and_no_network_runs_in_the_driver(study, tmp_path, monkeypatch):
    """Only this process has these weights in its cache."""
    monkeypatch.setattr(Encoder, "encode", None)
    experiments = {"svm": {"method": "svm", "remedy": "ncm"}, "tuned": {"training": {"max_epochs": 1}}}
    outcome = orchestrator.run(study(experiments, dataset=UNIFORM, model={"name": "facebook/dinov2-small"}))
    assert (outcome.exit_status, len(outcome.results)) == (0, 2), outcome.failed
    assert "Looking for related images" in log_of(tmp_path)


def test_a_node_on_which_trials_fail_gets_no_more_work(study, nodes, tmp_path):
    loss = troubled(tmp_path, "bad_node", node=nodes.worker.node_id, at=2)
    outcome = orchestrator.run(
        study({"a": {"training": {"loss": loss}, "seeds": list(range(8))}}, dataset=UNIFORM)
    )
    assert (outcome.exit_status, len(outcome.results)) == (0, 8), outcome.failed
    # A third may have asked for its node before that was left out.
    assert (tmp_path / "troubles").read_text().count("bad_node") in (2, 3)
    assert log_of(tmp_path).count("is left out, since work keeps failing there. OSError: Input/output") == 1


def test_pieces_of_work_leave_a_bad_node_too(nodes):
    @dataclass(frozen=True)
    class FailingOn:
        node: str
        needs_device = False

        def __call__(self, piece, allocation):
            if ray.get_runtime_context().get_node_id() == self.node:
                raise ModuleNotFoundError("No module named 'timm'")
            time.sleep(0.5)
            return piece

    checker = NodeChecker({}, "cpu", joined=True)
    with TaskPool(Capacity(slots=2, cpus=1, most_workers=2), [1, 1], MachineWait(60), checker) as pool:
        assert list(pool.run(FailingOn(nodes.worker.node_id), range(16), TimeLimits())) == list(range(16))
    assert checker.nodes_to_avoid({"CPU": 1}) == (nodes.worker.node_id,)
    assert checker.nodes_to_avoid({"CPU": 1}, workers=2) == ()  # it could go nowhere else


def test_work_that_fails_everywhere_leaves_no_node_blamed():
    @dataclass(frozen=True)
    class Failing:
        needs_device = False

        def __call__(self, piece, allocation):
            raise FileNotFoundError("teacher.pt")

    checker = NodeChecker({}, "cpu", joined=True)
    with TaskPool(Capacity(slots=2, cpus=1, most_workers=2), [1, 1], MachineWait(60), checker) as pool:
        (failure,) = pool.run(Failing(), ["piece"], TimeLimits())
    assert "teacher.pt" in failure.cause
    assert checker.nodes_to_avoid({"CPU": 1}) == ()


def test_a_node_that_fails_its_check_is_left_out_and_the_run_goes_on(study, nodes, tmp_path, monkeypatch):
    bad = nodes.worker.node_id

    def inspect_node(files, gpus):
        return NodeReport(
            "cannot see the workspace." if ray.get_runtime_context().get_node_id() == bad else None
        )

    monkeypatch.setattr("orchestrator.execution.ray.node_checks.inspect_node", inspect_node)
    loss = troubled(tmp_path, "bad_node", node=bad, at=0)
    outcome = orchestrator.run(
        study({"a": {"training": {"loss": loss}, "seeds": [0, 1, 2]}}, dataset=UNIFORM)
    )
    assert outcome.exit_status == 0
    assert not (tmp_path / "troubles").exists()
    assert "cannot see the workspace. It gets no work." in log_of(tmp_path)


def test_a_gpu_that_fails_after_its_check_never_means_the_cpu(study, nodes, command, tmp_path, monkeypatch):
    """The node's GPU is only claimed. Its first check is made to pass, and all else is real."""
    from orchestrator.execution.ray.node_checks import inspect_node

    def passing_once(files, gpus):
        if gpus and not (tmp_path / "checked").exists():
            (tmp_path / "checked").touch()
            return NodeReport(working_gpus=1)
        return inspect_node(files, gpus)

    monkeypatch.setattr("orchestrator.execution.ray.node_checks.inspect_node", passing_once)
    with nodes.with_claimed_gpu():
        status, _, err = command("run", study({"a": {}}, dataset=UNIFORM))
    assert (status, "has a GPU that torch cannot use" in err) == (2, True), err
    assert not list(tmp_path.glob("runs/study/trials/*/history.csv"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_trial_that_hangs_is_restarted_and_its_stack_logged(study, tmp_path, workers):
    training = {"loss": troubled(tmp_path, "hang_once"), "workers": workers}
    outcome = orchestrator.run(study({"a": {"training": training}}, dataset=UNIFORM), stall_minutes=0.3)
    assert outcome.exit_status == 0
    assert "in hang_once" in log_of(tmp_path)
    assert "was lost, and will resume. It showed no progress" in log_of(tmp_path)
    assert "is left out" not in log_of(tmp_path)


def test_max_hours_ends_a_hanging_trial_and_frees_its_machine(study, tmp_path, monkeypatch):
    from orchestrator.execution.ray.tune import TuneDriver

    should_stop = TuneDriver.should_stop

    def out_of_time_once_it_hangs(driver):
        if (tmp_path / "troubles").exists():
            driver.scheduler.end_time_now()
        return should_stop(driver)

    monkeypatch.setattr(TuneDriver, "should_stop", out_of_time_once_it_hangs)
    monkeypatch.setattr("orchestrator.execution.ray.tune.GRACE_SECONDS", 1)
    file = study({"a": {"training": {"loss": troubled(tmp_path, "hang")}}}, dataset=UNIFORM)
    outcome = orchestrator.run(file, max_hours=1)
    assert (outcome.exit_status, outcome.failed) == (3, {})
    assert wait_for(lambda: ray.available_resources().get("CPU") == 2, 30)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_gets_sigterm_writes_a_checkpoint_first(study, tmp_path, workers):
    training = {"loss": troubled(tmp_path, "terminate", at=1), "workers": workers}
    assert orchestrator.run(study({"a": {"training": training}}, dataset=UNIFORM)).exit_status == 0
    assert "was lost, and will resume. InterruptedError: Its worker got SIGTERM." in log_of(tmp_path)


def test_sigterm_to_the_driver_pauses_the_trials_within_their_epoch(study, tmp_path):
    loss = troubled(tmp_path, "terminate", pid=os.getpid(), at=1)
    training = {"loss": loss, "batch_size": 2, "max_epochs": 10**6, "patience": None}
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(study({"a": {"training": training}}))
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    folder = workspace.trial(*workspace.trial_ids())
    assert "paused at a checkpoint" in log_of(tmp_path)
    progress = load_checkpoint(folder.checkpoint)["progress"]
    assert len(progress["history"]) == len(folder.history())
    assert progress["history"] or progress["updates"]
