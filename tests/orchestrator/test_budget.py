"""What `plan` says each experiment costs, what `status` says is running, and the study that a workspace keeps."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.listeners.status_file import StatusFileWriter
from orchestrator.execution.scheduler import Scheduler
from orchestrator.planning.recorded import record_plan
from storage.fs.lock import hold_lock
from tests.orchestrator.finished import planned
from tests.orchestrator.test_own_code import NETWORK
from tests.support import write_images

SMALL = {"shape": "uniform", "classes": 3, "images": 4}
CLUSTER = Path(__file__).parents[2] / "cluster.yaml"


def test_plan_counts_a_shared_trial_for_the_first_experiment_and_gives_gpu_hours_for_a_cluster(
    study, command
):
    experiments = {"short": {}, "same": {"remedy": "ncm"}, "long": {"training": {"max_epochs": 3000}}}
    file = study(experiments, dataset=SMALL)
    costs = json.loads(command("plan", file, "--json", "--cluster", CLUSTER)[1])["costs"]
    assert [(cost["trials"], cost["images"]) for cost in costs.values()] == [
        (1, 3 * 18 + 9),
        (0, 0),
        (1, (3000 - 3) * 18 + 9),  # it goes on from the short one
    ]
    for hours in ("hours", "gpu_hours"):
        assert costs["same"][hours] == 0 < costs["short"][hours] < costs["long"][hours]
    assert "No GPU was timed" in command("plan", file, "--cluster", CLUSTER)[1]


@pytest.mark.slow
@pytest.mark.usefixtures("hub_cache")
def test_init_writes_a_smaller_study_for_fewer_hours(command, tmp_path):
    photos = write_images(tmp_path / "photos", [90] * 10, size=(200, 200))
    hours = {}
    for asked in (0.015, 1000):
        file = tmp_path / f"{asked}.yaml"
        assert command("init", photos, "--hours", asked, "--cluster", CLUSTER, "-o", file)[0] == 0
        hours[asked] = (orchestrator.plan(file)["training.max_epochs"].max(), len(orchestrator.plan(file)))
    assert hours[0.015] < hours[1000]
    status, _, err = command(
        "init", photos, "--hours", 0.001, "--preset", "cpu", "-o", tmp_path / "none.yaml"
    )
    assert (status, "the smallest study needs" in err) == (2, True)


def test_status_calls_a_trial_running_only_while_its_run_lives(study, command):
    file = study({"a": {"grid": {"dataset.images": [4, 5]}}}, dataset=SMALL)
    state = planned(file)
    record_plan(state)
    state.plan.folder.write_last_run(state.to_record())
    scheduler = Scheduler(state, Capacity(slots=1, cpus=1, most_workers=1), StatusFileWriter(state))

    def statuses():
        return [cell["status"] for cell in json.loads(command("status", file, "--json")[1])["cells"]]

    with hold_lock(state.workspace.path):
        scheduler.job_started(scheduler.next_job().folder.id)
        assert statuses() == ["todo", "running"]
    assert statuses() == ["todo", "todo"]


def test_the_kept_study_plans_the_same_trials_without_the_users_folder(study, run_here, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/net.py").write_text(NETWORK)
    experiments = {
        "1e5": {
            "training": {"lr": 1e-5, "max_epochs": 2},
            "grid": {"variant": ["own"], "training.momentum": [0.5, 0.6]},
        },
        "searched": {"search": {"trials": 2, "space": {"training.momentum": {"low": 0.1, "high": 0.9}}}},
    }
    file = study(experiments, "mine/s.yaml", dataset=SMALL, variants={"own": {"model.name": "net.py:whole"}})
    overrides = {"training.max_epochs": 1, "training.momentum": 0.7}
    ran = run_here(orchestrator.load_study(file, tmp_path / "workspace", overrides)).results
    shutil.rmtree(tmp_path / "mine")
    again = orchestrator.plan(
        orchestrator.load_study(tmp_path / "workspace/study-as-run.yaml", tmp_path / "elsewhere")
    )
    assert again[["experiment", "trial"]].to_dict() == ran[["experiment", "trial"]].to_dict()
