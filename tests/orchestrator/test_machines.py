"""Machines that come late, or never, and a Tuner of the user's own. All on the Ray that the tests share."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
from ray.util.placement_group import placement_group_table

import orchestrator
from orchestrator.execution.capacity import Capacity, ComputeOptions
from orchestrator.execution.ray.autoscaler import HeadNodeInfo
from orchestrator.execution.ray.cluster import survey
from orchestrator.execution.ray.launches import read_cluster_file
from orchestrator.execution.ray.node_checks import NodeChecker
from orchestrator.execution.ray.private_api import ask_autoscaler
from orchestrator.execution.ray.task_pool import TaskPool
from orchestrator.execution.ray.trainable import config_of
from orchestrator.execution.ray.tune import TuneDriver
from orchestrator.execution.waiting import MachineWait
from orchestrator.execution.watchdog import TimeLimits
from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from tests.servers import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")]
ROOT = Path(__file__).parents[2]
UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}


def groups_not_removed():
    groups = placement_group_table().values()
    return [list(group["bundles"].values()) for group in groups if group["state"] != "REMOVED"]


def test_preparation_asks_for_the_trials_own_machines_and_gives_up_on_them(study, command, monkeypatch):
    requests = []
    has_run_out = MachineWait.has_run_out

    def watching(wait, *arguments):
        requests.append(groups_not_removed())
        return has_run_out(wait, *arguments)

    monkeypatch.setattr(MachineWait, "has_run_out", watching)
    file = study({"a": {"seeds": [0, 1, 2]}})
    status, _, err = command("run", file, "--device", "gpu", "--max-gpus", 8, "--max-wait", 0.04)
    assert status == 3
    assert "Waiting for 1 GPU. The run gives up in" in err
    assert err.count("After 2 s, gave up waiting for 1 GPU") == 1
    cluster = read_cluster_file(StoragePath(str(ROOT / "cluster.yaml")))
    assert ask_autoscaler(cluster, requests[0]) == {"head": 1, "one_gpu": 3}
    assert wait_for(lambda: not groups_not_removed(), 30)


def test_predict_gives_up_on_gpus_that_never_come(nodes, command, images):
    model = ROOT / "tests/fixtures/format-1/model"
    options = ["--address", nodes.address, "--device", "gpu", "--max-wait", 0.04]
    status, _, err = command("predict", model, images, *options)
    assert status == 3
    assert "gave up waiting for 1 GPU" in err


def test_max_hours_ends_a_trial_whose_workers_wait_for_gpus(study, command, run_here):
    run_here(study({"resizes": {"training": {"max_epochs": 1}}}, dataset=UNIFORM))
    file = study({"a": {"training": {"workers": 2}}}, dataset=UNIFORM)
    status, _, err = command("run", file, "--device", "gpu", "--max-hours", 12 / 3600)
    assert status == 3
    assert "never got a machine" in err
    assert wait_for(lambda: not groups_not_removed(), 30)


def test_workers_that_get_machines_and_fail_to_start_say_why_and_end_the_wait(study, nodes, monkeypatch):
    def asking_for_nccl(job):
        return config_of(replace(job, resources={"GPU": 0.5}, avoided_nodes=()))

    def interrupt(driver, job, failure):
        job_ended(driver, job, failure)
        driver._wait.seconds = 1
        raise KeyboardInterrupt(failure, driver._wait.has_run_out("2 GPUs"))

    job_ended = TuneDriver.job_ended
    monkeypatch.setattr("orchestrator.execution.ray.tune.config_of", asking_for_nccl)
    monkeypatch.setattr(TuneDriver, "job_ended", interrupt)
    with nodes.with_claimed_gpu(), pytest.raises(KeyboardInterrupt) as ended:
        orchestrator.run(study({"a": {"training": {"workers": 2}}}, dataset=UNIFORM), device="cpu")
    failure, has_given_up = ended.value.args
    assert (failure.retryable, has_given_up) == (True, False)
    assert "NCCL" in failure.cause
    assert 'File "' not in failure.cause


def test_a_late_node_is_checked_and_its_gpu_tasks_leave_no_process(nodes, tmp_path):
    @dataclass(frozen=True)
    class NoteProcess:
        needs_device = True

        def __call__(self, piece, allocation):
            return os.getpid()

    files = {"workspace": StoragePath(str(tmp_path / "lock.json"))}
    (tmp_path / "lock.json").touch()
    checker = NodeChecker(files, "cpu", joined=True)
    checker.check_new_nodes()
    with nodes.with_claimed_gpu() as late_node:
        checker.check_new_nodes()
        assert late_node.node_id in checker._reports
        with TaskPool(Capacity(slots=1, gpus=1, most_workers=1), [1], MachineWait(60), checker) as pool:
            pid, next_pid = pool.run(NoteProcess(), "ab", TimeLimits())
        assert pid == next_pid
        assert wait_for(lambda: not psutil.pid_exists(pid), 30)


def test_a_gpu_that_torch_cannot_use_leaves_the_cpu_and_a_note(nodes, monkeypatch):
    notes = []
    monkeypatch.setattr(
        "orchestrator.execution.ray.node_checks.log.warning", lambda *words: notes.append(words)
    )
    with nodes.with_claimed_gpu():
        capacity = survey(NodeChecker({}, "auto", joined=False), ComputeOptions(), [1])
        with pytest.raises(BadInput, match="--device gpu: This machine has a GPU that torch cannot use"):
            survey(NodeChecker({}, "gpu", joined=False), ComputeOptions(device="gpu"), [1])
    assert capacity.resources() == {"CPU": 1}
    assert "Trials there run on the CPU" in notes[0][1]


def test_fit_asks_the_cluster_for_its_gpus_and_not_the_driver(nodes, images, tmp_path, monkeypatch):
    def design_fit(options, has_gpus):
        raise BadInput(f"has_gpus is {has_gpus}")

    monkeypatch.setattr("orchestrator.workflows.fit.design_fit", design_fit)
    head = HeadNodeInfo(read_cluster_file(StoragePath(str(ROOT / "cluster.yaml"))), is_kuberay=False)
    monkeypatch.setattr("orchestrator.execution.ray.cluster.inspect_head_node", lambda: head)
    for device, has_gpus in (("auto", True), ("cpu", False)):
        with pytest.raises(BadInput, match=f"has_gpus is {has_gpus}"):
            orchestrator.fit(images, tmp_path / "model", address=nodes.address, device=device)


@pytest.mark.usefixtures("one_thread")
def test_the_documented_tuner_fills_the_workspace_and_asha_prunes(study, run_here, tmp_path, monkeypatch):
    grid = {"grid": {"training.lr": [0.01, 0.02, 1e-7, 1e-8]}, "remedy": "ncm"}
    training = {"optimizer": "adamw", "batch_size": 8, "max_epochs": 9, "patience": None}
    file = study({"rates": grid}, dataset=UNIFORM, training=training)
    _, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tune.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.tune.result.DEFAULT_STORAGE_PATH", str(tmp_path / "ray"), raising=False)
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path / "ray"))
    exec(example.replace("    tune.Tuner(", "    grid = tune.Tuner("), notebook := {})

    assert (len(notebook["grid"]), notebook["grid"].errors) == (4, [])
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    results = {
        workspace.trial(name).spec().training.lr: result for name, result in workspace.results().items()
    }
    assert len(results) == 4
    assert (results[1e-8].outcome, results[1e-8].accuracy) == ("pruned", None)
    assert results[1e-8].epochs < 9
    finished = notebook["sweep"].outcome.results
    assert len(finished) == sum(result.outcome == "complete" for result in results.values()) > 0

    completed = run_here(file).results
    alone = run_here(orchestrator.load_study(file, tmp_path / "alone")).results
    assert list(completed["accuracy"]) == list(alone["accuracy"])


@pytest.mark.usefixtures("one_thread")
def test_a_scheduler_that_pauses_trials_costs_no_epoch_twice(study, run_here, tmp_path):
    from ray import tune

    class PausingEveryOther(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            epochs.append(result["epoch"])
            return self.PAUSE if result["epoch"] % 2 == 0 else self.CONTINUE

    epochs = []
    file = study({"a": {"training": {"max_epochs": 5, "patience": None}}}, dataset=UNIFORM)
    with orchestrator.sweep(file) as sweep:
        options = {
            "tune_config": tune.TuneConfig(scheduler=PausingEveryOther(), reuse_actors=True),
            "run_config": tune.RunConfig(storage_path=str(tmp_path / "ray")),
        }
        grid = tune.Tuner(sweep.trainable, param_space=sweep.param_space, **options).fit()
    assert (epochs, grid[0].metrics["epoch"], grid.errors) == ([1, 2, 3, 4], 5, [])
    run_here(orchestrator.load_study(file, tmp_path / "alone"))
    paused, alone = (file.read_bytes() for file in tmp_path.glob("**/scores.safetensors"))
    assert paused == alone
