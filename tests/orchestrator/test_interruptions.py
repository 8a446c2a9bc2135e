"""The real command, cut off in the ways that happen."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

import orchestrator
from orchestrator.execution.ray.session import free_port
from tests.faults_on_ray import outputs, run_faults, write_study
from tests.servers import alive, family, kill_family, longtail, wait_for

pytestmark = pytest.mark.ray


class OwnRay:
    """`longtail run` with a Ray of its own, on a fine-tune that would never end."""

    def __init__(self, file, workspace):
        self.arguments = ["run", file, "--workspace", workspace]
        self.workspace = workspace
        self.log = workspace.with_suffix(".log")
        self.process = longtail(*self.arguments, log=self.log, start_new_session=True)

    def wait_until_it_trains(self):
        wait_for(
            lambda: list(self.workspace.glob("trials/*/history.csv")) or self.process.poll() is not None, 400
        )
        assert self.process.poll() is None, self.log.read_text()
        self.processes = family(self.process)

    def check_end(self, status):
        assert self.process.wait(120) == status, self.log.read_text()
        wait_for(lambda: not alive(self.processes), 60)
        assert "Traceback" not in self.log.read_text()
        assert list(self.workspace.glob("trials/*/resume/checkpoint.pt"))


def test_ctrl_c_sigterm_and_a_kill_leave_no_process_and_no_lock(study, command, run_here, tmp_path):
    # No server listens there, so the three runs spend no time on MLflow's databases.
    no_server = f"http://127.0.0.1:{free_port()}"
    file = study({"endless": {"training": {"max_epochs": 10**6, "patience": None}}}, tracking_uri=no_server)
    runs = [OwnRay(file, tmp_path / name) for name in ("interrupted", "terminated", "killed")]
    interrupted, terminated, killed = runs
    try:
        interrupted.wait_until_it_trains()
        status, _, err = command(*interrupted.arguments)
        assert status == 2
        assert f"held by process {interrupted.process.pid}" in err
        os.killpg(interrupted.process.pid, signal.SIGINT)  # as a terminal does
        terminated.wait_until_it_trains()
        terminated.process.terminate()
        killed.wait_until_it_trains()
        killed.process.kill()

        interrupted.check_end(130)
        terminated.check_end(130)
        killed.check_end(-signal.SIGKILL)
    finally:
        for run in runs:
            kill_family(run.process)
    assert [(run.workspace / "lock.json").exists() for run in runs] == [False, False, True]
    assert run_here(orchestrator.load_study(file, killed.workspace), max_hours=0).exit_status == 3


def test_ray_starts_under_a_tmpdir_too_long_for_its_sockets(study, tmp_path):
    tmpdir = tmp_path / ("job-scratch-" * 4)
    tmpdir.mkdir()
    file = study({"a": {"method": "svm"}}, tracking_uri=f"http://127.0.0.1:{free_port()}")
    log = tmp_path / "run.log"
    longtail("run", file, log=log, env=os.environ | {"TMPDIR": str(tmpdir)}).wait(400)
    assert len(orchestrator.results(file)) == 1, log.read_text()


def test_a_kill_while_ray_starts_leaves_no_process(study, tmp_path):
    run = OwnRay(study({"a": {}}, tracking_uri=f"http://127.0.0.1:{free_port()}"), tmp_path / "runs")

    def raylet_has_children():
        with suppress(psutil.Error):
            return any(process.name() == "raylet" and process.children() for process in family(run.process))

    try:
        wait_for(raylet_has_children, 200)
        processes = family(run.process)
        run.process.kill()
        wait_for(lambda: not alive(processes), 20)
    finally:
        kill_family(run.process)


@pytest.mark.usefixtures("one_thread")
def test_random_kills_change_nothing(nodes, mlflow_server, run_here, images, tmp_path):
    file = write_study(tmp_path, images, epochs=30, workers=1)
    run_here(orchestrator.load_study(file, tmp_path / "undisturbed"))
    expected = outputs(tmp_path / "undisturbed")
    kills = run_faults(file, nodes, mlflow_server, expected, ["worker", "worker", "driver", "mlflow"], seed=0)
    assert kills == {"worker": 2, "driver": 1, "mlflow": 1}
