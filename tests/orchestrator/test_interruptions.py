"""The real command, cut off in the ways that happen."""

import os
import signal

import pandas as pd
import pytest

from tests.faults import run_faults, write_study
from tests.servers import alive, family, kill_family, longtail, wait_for

pytestmark = pytest.mark.ray


def test_a_search_survives_ctrl_c_sigterm_and_a_kill_and_then_grows(study, command, tmp_path):
    search = {"trials": 6, "space": {"training.lr": {"low": 1e-5, "high": 0.1, "log": True}}}
    file = study({"rate": {"training": {"max_epochs": 20, "patience": None}, "search": search}})
    workspace, log = tmp_path / "runs/study", tmp_path / "log"

    def histories():
        return [one.read_text() for one in sorted(workspace.glob("trials/*/history.csv"))]

    def finished():
        return {one: one.read_text() for one in workspace.glob("trials/*/result.json")}

    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
        before, run = histories(), longtail("run", file, log=log, start_new_session=True)
        try:
            wait_for(lambda: (finished() and histories() != before) or run.poll() is not None, 200)  # noqa: B023
            started = family(run)
            if number == signal.SIGINT:
                refused, _, err = command("run", file)
                assert refused == 2 and f"held by process {run.pid}" in err
                os.killpg(run.pid, number)  # as a terminal does
            else:
                run.send_signal(number)
            assert run.wait(60) == status, log.read_text()
            wait_for(lambda: not alive(started), 30)  # noqa: B023
            assert (workspace / "lock.json").exists() == (number == signal.SIGKILL)
        finally:
            kill_family(run)
    kept = finished()
    assert len(kept) < 6 and "Traceback" not in log.read_text()
    proposed = {one.name for one in (workspace / "trials").iterdir()}

    assert longtail("run", file, "--set", "experiments.rate.search.trials=8", log=log).wait() == 0, (
        log.read_text()
    )
    candidates, results = (
        pd.read_csv(workspace / f"report/{name}.csv", dtype={"trial": str})
        for name in ("searches", "results")
    )
    assert len(candidates) == candidates["training.lr"].nunique() == len(finished()) == 8
    assert kept.items() <= finished().items() and proposed <= set(candidates["trial"])
    assert list(results["val_accuracy"]) == [candidates["val_accuracy"].max()]


def test_random_kills_change_nothing(nodes, mlflow_server, images, tmp_path):
    file = write_study(tmp_path, images, epochs=30, workers=1)
    assert (
        run_faults(file, nodes, mlflow_server, ["worker", "worker", "driver", "mlflow"], seed=0).total() == 4
    )
