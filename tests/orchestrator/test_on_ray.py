"""What only Ray can show, on the two nodes that the tests share."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ray
import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

import orchestrator
from orchestrator.execution.ray.placement_groups import (
    freeing_resources_if_cut_short,
    wait_for_freed_resources,
)
from orchestrator.execution.ray.session import free_port, ray_session
from orchestrator.execution.scheduler import Scheduler
from orchestrator.prediction.predictor import Predictor
from storage.fs.paths import StoragePath
from storage.fs.tables import read_csv_as_text
from storage.workspace.layout import Workspace
from tests.servers import answers, kill_family, longtail, runs_in, wait_for
from tests.support import write_images

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_ray")]
UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}
ENDLESS = {"endless": {"training": {"max_epochs": 10**6, "patience": None}}}


def trial_files(workspace):
    """Read all that the trials wrote, but for the records that hold times and tracebacks."""
    files = [
        file
        for file in (workspace / "trials").rglob("*.*")
        if file.name not in ("result.json", "failure.json")
    ]
    return {file.relative_to(workspace): without_times(file) for file in files}


def without_times(file):
    if file.name != "state.pt":
        return file.read_bytes()
    state = torch.load(file)
    state["progress"] |= {"seconds": 0, "train_seconds": 0}
    return tree_map_only(torch.Tensor, torch.Tensor.tolist, state)


@pytest.mark.usefixtures("one_thread")
def test_ray_and_this_process_give_the_same_files_and_the_same_failures(
    study, run_here, fragile_losses, tmp_path
):
    experiments = {
        "own": fragile_losses,
        "grid": {"grid": {"method": ["finetune", "svm"]}, "remedy": "ncm"},
        "second": {"start_from": "rate", "training": {"init": "keep", "max_epochs": 1}},
        "rate": {"search": {"trials": 6, "space": {"training.lr": {"low": 1e-5, "high": 0.1, "log": True}}}},
    }
    file = study(
        experiments,
        dataset=UNIFORM,
        tests={"other": str(write_images(tmp_path / "other", [3] * 3, (50, 40)))},
    )
    under_ray = orchestrator.run(orchestrator.load_study(file, tmp_path / "ray"))
    attempts = Counter((tmp_path / "attempts").read_text().split())
    assert (attempts["bug"], attempts["memory"]) == (1, 2)
    assert 4 <= attempts["disk"] <= 6  # one that puts a node under suspicion does not count against the trial
    here = run_here(orchestrator.load_study(file, tmp_path / "here"))
    assert (under_ray.exit_status, len(under_ray.results), len(under_ray.failed)) == (1, 4, 3)
    assert under_ray.failed == here.failed
    assert trial_files(tmp_path / "ray") == trial_files(tmp_path / "here")


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_max_hours_stops_at_a_checkpoint_and_exits_3(study, command, tmp_path):
    file = study(ENDLESS, dataset=UNIFORM)
    for seconds in (25, 90):  # the first is enough, unless the machine is very busy
        status, out, _ = command("run", file, "--max-hours", seconds / 3600)
        if checkpoints := list(tmp_path.glob("runs/study/trials/*/resume/checkpoint.pt")):
            break
    assert status == 3
    assert "Report:" in out
    assert checkpoints
    assert not list(tmp_path.glob("runs/study/trials/*/result.json"))


@pytest.mark.usefixtures("without_mlflow")
def test_an_interrupted_run_frees_a_ray_that_outlives_it(study, monkeypatch):
    def interrupt(scheduler, trial_id):
        raise KeyboardInterrupt

    for _ in range(900):  # a driver's earlier sweeps, which overflow the state API's listing
        ray.util.remove_placement_group(ray.util.placement_group([{"absent": 1}]))
    monkeypatch.setattr(Scheduler, "job_started", interrupt)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(study(ENDLESS, dataset=UNIFORM))
    assert wait_for(lambda: ray.available_resources().get("CPU") == 2, 30)


def test_an_interruption_leaves_another_drivers_placement_group(nodes):
    script = (
        f"import ray; ray.init({nodes.address!r}); "
        "ray.util.placement_group([{'absent': 1}], name='theirs', lifetime='detached')"
    )

    def states():
        return {group["name"]: group["state"] for group in ray.util.placement_group_table().values()}

    with suppress(KeyboardInterrupt), freeing_resources_if_cut_short(lambda: False):
        subprocess.run([sys.executable, "-c", script], check=True)
        ray.util.placement_group([{"absent": 1}], name="ours")
        raise KeyboardInterrupt
    assert (states()["ours"], states()["theirs"]) == ("REMOVED", "PENDING")


@pytest.mark.usefixtures("without_mlflow")
def test_what_the_cluster_cannot_do_is_refused_before_any_trial(study, command, tmp_path, monkeypatch):
    status, _, err = command(
        "run", study({"a": {"training": {"piece_size": 2}, "grid": {"training.workers": [3, 1]}}})
    )
    assert status == 2
    assert "training.workers is 3, but this run can have only 2 CPUs" in err
    # This path is another folder in each process, like each node's own disk.
    if Path("/proc/self/cwd").exists():
        monkeypatch.chdir(tmp_path)
        status, _, err = command("run", study({"a": {}}), "--workspace", "/proc/self/cwd/private")
        assert status == 2
        assert "cannot see the workspace" in err
    assert not list(tmp_path.glob("**/trials"))


@pytest.mark.usefixtures("one_thread")
def test_an_adapter_on_two_workers_and_a_probe_give_what_this_process_does(
    study, run_here, backbones, tmp_path
):
    experiments = {
        "adapter": {"method": "adapter", "training": {"workers": 2, "max_epochs": 2}},
        "probe": {"method": "probe"},
    }
    file = study(experiments, dataset=UNIFORM, model={"name": str(backbones / "timm_vit")})
    trial_ids = orchestrator.run(orchestrator.load_study(file, tmp_path / "ray")).results["trial"]
    run_here(orchestrator.load_study(file, tmp_path / "here"))
    under_ray, here = (Workspace.open(str(tmp_path / name)) for name in ("ray", "here"))
    assert [under_ray.trial(trial_id).result().hardware.workers for trial_id in trial_ids] == [2, 1]
    for trial_id in trial_ids:
        assert np.allclose(
            under_ray.trial(trial_id).scores()["test"], here.trial(trial_id).scores()["test"], atol=1e-3
        )


@pytest.mark.usefixtures("without_page")
def test_fit_computes_on_the_cluster_that_it_is_given(images, nodes, tmp_path):
    overrides = {"model.weights": "random", "model.image_size": 32, "split.folds": 2}
    options = {"model": "test_resnet", "workspace": tmp_path / "w", "overrides": overrides}
    fitted = orchestrator.fit(images, tmp_path / "model", address=nodes.address, **options)
    assert fitted.class_accuracy > 50
    assert "3 trials to run on 2 CPUs" in (tmp_path / "w/logs/longtail.log").read_text()


class TestTheDocumentedJob:
    """One job on two nodes, from a bucket: a fine-tune with two workers, and an SVM with a remedy."""

    @pytest.fixture(scope="class")
    def job(self, nodes, mlflow_server, tmp_path_factory):
        folder = tmp_path_factory.mktemp("job")
        # 82 images train: a batch of 64, and then 18 for one worker alone.
        photos = write_images(tmp_path_factory.mktemp("photos"), [33, 32, 32])
        bucket = StoragePath("s3://birds")
        bucket.fs.mkdir("birds")
        StoragePath(str(photos)).copy_into(bucket / "photos")
        study = {
            "collection": "s3://birds/photos",
            "workspace": "s3://birds/runs",
            "tracking_uri": mlflow_server.url,
            "split": {"test": 3, "val": 2},
            "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
            "experiments": {
                "two": {
                    "training": {
                        "workers": 2,
                        "batch_size": 64,
                        "max_epochs": 2,
                        "lr": 0.05,
                        "select": "last5",
                    }
                },
                "svm": {"method": "svm", "remedy": "ncm"},
            },
        }
        (folder / "study.yaml").write_text(json.dumps(study))
        (folder / "storage.py").write_text("raise SystemExit('the wrong storage was imported')")
        docs = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
        line = next(line for line in docs.splitlines() if line.startswith("ray job submit"))
        line = line.replace("http://127.0.0.1:8265", nodes.dashboard)
        done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Report: s3://birds/runs/report/index.html" in done.stdout
        return orchestrator.load_study(folder / "study.yaml")

    def test_it_is_recorded_in_mlflow_and_writes_no_credential(self, job, mlflow_server):
        workspace = Workspace.open(job.workspace)
        results = workspace.results()
        _, runs = runs_in(mlflow_server.url, "study")
        assert sorted(result.hardware.workers for result in results.values()) == [1, 2]
        assert sorted(run.data.tags["trial"] for run in runs if "trial" in run.data.tags) == sorted(results)
        assert b"2 trials to run on 2 CPUs" in (workspace.logs / "longtail.log").read()
        bucket = workspace.path.fs
        assert not any(b"test-secret" in data for data in bucket.cat(bucket.find("birds/runs")).values())

    def test_two_workers_make_one_workers_updates_and_score_each_image_once(self, job, run_here, tmp_path):
        outcome = run_here(replace(job, workspace=str(tmp_path)), only="two")
        (trial_id,) = outcome.results["trial"]
        one_worker = Workspace.open(str(tmp_path)).trial(trial_id)
        two_workers = Workspace.open(job.workspace).trial(trial_id)
        assert (one_worker.result().hardware.workers, two_workers.result().hardware.workers) == (1, 2)
        assert two_workers.spec().training.piece_size == 32
        predictions = read_csv_as_text(two_workers.path / "predictions.csv")
        assert len(predictions) == 9
        assert list(predictions["image"]) == list(two_workers.images().query("split == 'test'")["image"])
        weights = [
            safetensors.torch.load((folder.model / "model.safetensors").read())
            for folder in (one_worker, two_workers)
        ]
        torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
        assert np.allclose(one_worker.scores()["test"], two_workers.scores()["test"], atol=1e-4)
        assert one_worker.history()[-1].values() == pytest.approx(
            two_workers.history()[-1].values(), rel=1e-4
        )

    def test_ui_rebuilds_the_record_from_the_bucket(self, job, tmp_path):
        port = free_port()
        log = tmp_path / "ui.log"
        ui = longtail("ui", f"{job.folder}/study.yaml", "--set", "tracking_uri=null", "--port", port, log=log)
        try:
            wait_for(lambda: answers(f"http://127.0.0.1:{port}/health") or ui.poll() is not None, every=0.3)
            assert ui.poll() is None, log.read_text()
            _, runs = runs_in(f"http://127.0.0.1:{port}", "study")
        finally:
            kill_family(ui)
        assert Counter(run.data.tags["longtail.kind"] for run in runs) == {
            "trial": 2,
            "cell": 2,
            "experiment": 2,
            "report": 1,
        }


def test_a_pile_on_ray_gives_what_this_process_does_though_a_node_dies(nodes, tmp_path, monkeypatch):
    model = Path(__file__).parents[1] / "fixtures/format-1/model"
    pile = write_images(tmp_path / "pile", [80] * 4)
    monkeypatch.setattr("orchestrator.prediction.predictor.CHUNK_SAMPLES", 32)
    here = orchestrator.predict(model, pile)
    classify = Predictor._classify
    killed = []

    def kill_a_node_at_the_first_chunk(*arguments):
        if not killed:
            killed.append(nodes.replace_worker())
        return classify(*arguments)

    monkeypatch.setattr(Predictor, "_classify", kill_a_node_at_the_first_chunk)
    assert orchestrator.predict(model, pile, address=nodes.address).equals(here)


def test_the_next_work_asks_for_machines_only_once_they_are_seen_to_be_free(nodes, tmp_path):
    with ray_session(nodes.address, tmp_path / "ray.log", for_ray_train=False):
        for _ in range(5):
            group = ray.util.placement_group([{"CPU": 1}])
            wait_for(lambda group=group: f"CPU_group_{group.id.hex()}" in ray.cluster_resources(), 60)
            ray.util.remove_placement_group(group)
            wait_for_freed_resources()
            assert f"CPU_group_{group.id.hex()}" not in ray.available_resources()


def test_predict_on_a_cluster_prints_its_rows_and_its_notes(nodes, command, tmp_path):
    model = Path(__file__).parents[1] / "fixtures/format-1/model"
    pile = write_images(tmp_path / "pile", [3])
    (pile / "empty.png").touch()
    _, rows, notes = command("predict", model, pile, "--address", nodes.address)
    assert rows == command("predict", model, pile)[1]
    assert "Unreadable: empty.png" in notes


@pytest.mark.usefixtures("without_mlflow", "without_page", "one_thread")
def test_work_is_reused_in_a_bucket_under_tune_and_under_ray_train(study, run_here, tmp_path):
    def lasting(epochs, workspace):
        training = {"max_epochs": epochs, "patience": None, "piece_size": 4}
        experiments = {
            "spread": {"training": training | {"workers": 2, "lr": 0.003}},
            "lone": {"training": training, "grid": {"training.reweight_from": [None, 2]}},
        }
        return orchestrator.load_study(study(experiments, dataset=UNIFORM), workspace)

    bucket = StoragePath("s3://reused")
    bucket.fs.mkdir(bucket.path)
    orchestrator.run(lasting(2, bucket.url))
    trials = orchestrator.run(lasting(4, bucket.url)).results["trial"]
    run_here(lasting(4, tmp_path / "here"))
    for trial, atol in zip(trials, (0.05, 0, 0), strict=True):
        continued, alone = (Workspace.open(str(url)).trial(trial) for url in (bucket.url, tmp_path / "here"))
        assert continued.result().reused_epochs == 2
        assert np.allclose(continued.scores()["test"], alone.scores()["test"], atol=atol, rtol=0)
