"""Whole studies on the shared Ray."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import orchestrator
from orchestrator.local_ray import free_port
from storage.workspace.layout import Workspace
from tests.servers import answers, kill_family, longtail, runs_in, wait_for
from tests.support import picture, write_images
from trainables.trial import run_trial
from trainables.worker import Worker

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_ray")]
UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}


def results_files(workspace):
    return {file.parent.name: file.read_text() for file in workspace.glob("trials/*/result.json")}


def test_a_study_runs_is_recorded_moves_and_grows(study, command, images, tmp_path, monkeypatch):
    photos = shutil.copytree(images, tmp_path / "old/photos")
    (photos / "c0/cut.png").write_bytes((photos / "c0/000.png").read_bytes()[:500])
    (photos / "c1/empty.jpg").touch()
    (photos / "c1/Thumbs.db").touch()
    for mode, ending in (
        ("L", "jpg"),
        ("CMYK", "JPG"),
        ("RGBA", "png"),
        ("P", "gif"),
        ("I;16", "tif"),
        ("RGB", "webp"),
    ):
        picture(2, 99).convert("L" if mode == "I;16" else mode).convert(mode).save(
            photos / f"c2/odd.{ending}"
        )
    picture(2, 98, (300, 200)).save(photos / "c2/really a png.jpg", "PNG")
    experiments = {
        "grid": {"dataset": UNIFORM, "grid": {"method": ["finetune", "svm"], "dataset.images": [7, 500]}},
        "again": {"dataset": UNIFORM | {"head_classes": 2}},
        "everything": {"grid": {"remedy": ["none", "best"]}},
    }
    file, workspace = study(experiments, "old/s.yaml", collection="photos"), tmp_path / "old/runs/s"
    status, out, err = command("run", file)
    assert (
        status == 0
        and "images=500 is short" in err
        and out.endswith(f"Report: {workspace}/report/index.html\n")
    )
    results, first = (
        pd.read_csv(workspace / "report/results.csv", dtype={"trial": str}),
        results_files(workspace),
    )
    assert (
        len(results) == 5
        and len(first) == 3
        and list(results["head_accuracy"].notna()) == [False, False, True, False, False]
    )
    assert list(pd.read_csv(next(workspace.glob("collections/*/excluded.csv")))["image"]) == [
        "c0/cut.png",
        "c1/empty.jpg",
    ]
    for row in results[results["remedy"] == "none"].itertuples():
        predictions = pd.read_csv(workspace / f"trials/{row.trial}/predictions.csv")
        assert row.accuracy == pytest.approx(100 * (predictions["label"] == predictions["predicted"]).mean())
    assert json.loads(command("status", file, "--json")[1])["done"] == 5

    shutil.move(tmp_path / "old", tmp_path / "new")
    file, workspace = tmp_path / "new/s.yaml", tmp_path / "new/runs/s"
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.running.ray_session", None)
        assert command("run", file)[0] == 0 and results_files(workspace) == first
    assert command("run", file, "--set", "experiments.grid.grid.dataset.images=[7, 3]")[0] == 0
    grown = results_files(workspace)
    assert len(grown) == 5 and first.items() <= grown.items() and not (tmp_path / "old").exists()

    client, runs = runs_in(f"sqlite:///{workspace}/mlflow.db", "s")
    by_trial = {run.data.tags["trial"]: run for run in runs if "trial" in run.data.tags}
    assert (
        set(by_trial) == set(grown)
        and len(runs) == 5 + 7 + 3 + 1
        and all("collection" in run.data.tags for run in runs)
    )
    run = by_trial[results["trial"][0]]
    assert (run.data.params["training.lr"], run.data.metrics["accuracy"]) == (
        "0.01",
        pytest.approx(results["accuracy"][0]),
    )
    assert [one.step for one in client.get_metric_history(run.info.run_id, "val_loss")] == [1, 2, 3]
    assert "model/model.safetensors" in [one.path for one in client.list_artifacts(run.info.run_id, "model")]

    assert (
        command("run", file, "--set", "experiments.again.remedy=ncm")[0] == 0
        and results_files(workspace) == grown
    )
    picture(0, 77).save(tmp_path / "new/photos/c5/000.png")
    assert list(orchestrator.plan(file)["status"]) == [
        "done",
        "short",
        "done",
        "short",
        "done",
        "todo",
        "todo",
    ]


def test_two_workers_make_one_workers_updates_and_score_each_image_once(study, tmp_path):
    photos = write_images(
        tmp_path / "photos", [33, 32, 32]
    )  # 82 to train: a batch of 64, then 18 for one worker alone
    training = {"workers": 2, "batch_size": 64, "max_epochs": 2, "lr": 0.05, "select": "last5"}
    outcome = orchestrator.run(study({"two": {}}, collection=str(photos), training=training))
    two = Workspace.open(f"{tmp_path}/runs/study").trial(outcome.results["trial"][0])
    assert (
        outcome.exit_status == 0
        and two.result()["hardware"]["workers"] == 2
        and two.spec().training.piece_size == 32
    )
    tests, predictions = two.images().query("split == 'test'"), pd.read_csv(f"{two.place}/predictions.csv")
    assert len(tests) == 9 and list(predictions["image"]) == list(tests["image"])

    one = Workspace.open(f"{tmp_path}/alone", create=True).trial(two.id)
    one.write_inputs(two.spec(), two.images())
    run_trial(one, Worker(torch.device("cpu"), 1))
    weights = (safetensors.torch.load_file(f"{folder.model}/model.safetensors") for folder in (one, two))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert np.allclose(one.scores()["test"], two.scores()["test"], atol=1e-4)
    assert one.history()[-1] == pytest.approx(two.history()[-1], rel=1e-4)


def test_failures_stop_nothing_else_and_the_next_run_tries_again(study, command, tmp_path):
    (tmp_path / "losses.py").write_text(
        f"""import os, torch
class Fragile(torch.nn.Module):
    def __init__(self, counts, how):
        super().__init__()
        self.how = how
    def forward(self, scores, targets):
        if len(targets) > 2 and not os.path.exists("{tmp_path}/mended"):
            with open("{tmp_path}/attempts", "a") as file:
                file.write(self.how + " ")
            errors = {{"memory": torch.OutOfMemoryError("CUDA out of memory"), "bug": ValueError("a slip")}}
            raise errors.get(self.how, OSError("away"))
        return torch.nn.functional.cross_entropy(scores, targets)
"""
    )
    own = {
        "training": {"loss": {"use": "losses.py:Fragile"}},
        "grid": {"training.loss.args.how": ["memory", "bug", "disk"]},
    }
    file = study({"own": own, "sound": {}}, dataset=UNIFORM, tracking_uri=f"http://127.0.0.1:{free_port()}")
    status, out, err = command("run", file)
    assert (
        status == 1
        and "ValueError: a slip" in err
        and "Lower training.piece_size" in err
        and "Traceback" not in err
    )
    assert "Unrecorded there" in err and "sound" in out
    assert sorted((tmp_path / "attempts").read_text().split()) == ["bug", *["disk"] * 4, "memory"]
    assert list(orchestrator.plan(file)["status"]) == ["failed"] * 3 + ["done"]
    (tmp_path / "mended").touch()
    assert command("run", file)[0] == 0 and len(orchestrator.results(file)) == 4


def test_max_hours_stops_at_a_checkpoint_and_exits_3(study, command, tmp_path, monkeypatch):
    file = study({"endless": {"training": {"max_epochs": 10**6, "patience": None}}}, dataset=UNIFORM)
    monkeypatch.setattr("orchestrator.running._recorder", lambda plan: None)
    for seconds in (15, 60):  # the first is enough, unless the machine is very busy
        status, out, _ = command("run", file, "--max-hours", seconds / 3600)
        if checkpoints := list(tmp_path.glob("runs/study/trials/*/resume/checkpoint.pt")):
            break
    assert status == 3 and "Report:" in out and checkpoints and not results_files(tmp_path / "runs/study")


def test_an_interrupted_run_frees_a_ray_that_outlives_it(study, monkeypatch):
    import ray

    def interrupt(board, id):
        raise KeyboardInterrupt

    monkeypatch.setattr("orchestrator.progress.Board.started", interrupt)
    monkeypatch.setattr("orchestrator.running._recorder", lambda plan: None)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(
            study({"endless": {"training": {"max_epochs": 10**6, "patience": None}}}, dataset=UNIFORM)
        )
    assert wait_for(lambda: ray.available_resources().get("CPU") == 2, 30)


def test_each_grid_point_searches_and_the_winner_runs_at_the_other_seeds(study, tmp_path):
    search = {"trials": 9, "space": {"training.optimizer": ["sgd", "adamw"], "model.image_size": [24, 32]}}
    file = study({"s": {"grid": {"dataset.images": [3, 7]}, "search": search}}, dataset=UNIFORM, seeds=[0, 1])
    outcome, candidates = (
        orchestrator.run(file),
        pd.read_csv(tmp_path / "runs/study/report/searches.csv", dtype={"trial": str}),
    )
    assert outcome.exit_status == 0 and len(candidates) == candidates["trial"].nunique() == 8
    for size, rows in outcome.results.groupby("dataset.images"):
        own = candidates[(candidates["dataset.images"] == size) & (candidates["outcome"] != "pruned")]
        assert rows["val_accuracy"].iloc[0] == pytest.approx(own["val_accuracy"].max()) and list(
            rows["seed"]
        ) == [0, 1]
        assert len(rows[list(search["space"])].drop_duplicates()) == 1


def test_what_the_cluster_cannot_do_is_refused_before_any_trial(study, command, tmp_path, monkeypatch):
    status, _, err = command(
        "run", study({"a": {"training": {"piece_size": 2}, "grid": {"training.workers": [3, 1]}}})
    )
    assert status == 2 and "training.workers is 3" in err and "only 2 CPUs" in err
    if Path(
        "/proc/self/cwd"
    ).exists():  # a path that is another folder in each process, like each node's own disk
        monkeypatch.chdir(tmp_path)
        status, _, err = command("run", study({"a": {}}), "--workspace", "/proc/self/cwd/private")
        assert status == 2 and "cannot see the workspace" in err
    assert not list(tmp_path.glob("**/trials"))


def test_the_documented_job_runs_on_two_nodes_from_a_bucket(study, nodes, mlflow_server, images, tmp_path):
    from orchestrator.loading import load_study
    from storage.fs.paths import StoragePath

    bucket = StoragePath("s3://birds")
    bucket.fs.mkdir("birds")
    StoragePath(str(images)).copy_into(bucket / "photos")
    experiments = {"spread": {"training": {"workers": 2}}, "svm": {"method": "svm", "remedy": "ncm"}}
    file = study(
        experiments,
        dataset=UNIFORM,
        collection="s3://birds/photos",
        workspace="s3://birds/runs",
        tracking_uri=mlflow_server.url,
    )
    (tmp_path / "storage.py").write_text("raise SystemExit('the wrong storage was imported')")
    docs = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    line = next(line for line in docs.splitlines() if line.startswith("ray job submit"))
    line = line.replace("http://127.0.0.1:8265", nodes.dashboard)
    job = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert job.returncode == 0 and "Report: s3://birds/runs/report/index.html" in job.stdout, (
        job.stdout + job.stderr
    )

    results = Workspace.open(load_study(file).workspace).results()
    assert sorted(result["hardware"]["workers"] for result in results.values()) == [1, 2]
    assert sorted(
        run.data.tags["trial"] for run in runs_in(mlflow_server.url, "study")[1] if "trial" in run.data.tags
    ) == sorted(results)
    assert not any(b"test-secret" in data for data in bucket.fs.cat(bucket.fs.find("birds/runs")).values())

    # With the cluster's MLflow gone, `ui` rebuilds the record from the bucket.
    port, log = free_port(), tmp_path / "ui.log"
    ui = longtail("ui", file, "--set", "tracking_uri=null", "--port", port, log=log)
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/health") or ui.poll() is not None, every=0.3)
        assert ui.poll() is None, log.read_text()
        assert len(runs_in(f"http://127.0.0.1:{port}", "study")[1]) == 2 + 2 + 2 + 1
    finally:
        kill_family(ui)


def test_a_trial_runs_in_plain_python(images, tmp_path):
    from tests.support import trial

    folder = trial(tmp_path, images)
    banned = ["ray", "pydantic", "mlflow", "optuna", "sklearn", "psutil"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({banned})); "
        "runpy.run_module('trainables.trial', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, folder.place.url], check=True, capture_output=True)
    assert folder.result()["outcome"] == "complete"
