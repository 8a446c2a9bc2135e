"""Whole studies, run in this process."""

import itertools
import json
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch

import orchestrator
from orchestrator.execution.ray.session import free_port
from search_spaces.errors import BadInput
from tests.servers import runs_in
from tests.support import picture
from trainables.finetune.loop import TrainingLoop

pytestmark = pytest.mark.slow

UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}
ODD_MODES = {"L": "jpg", "CMYK": "JPG", "RGBA": "png", "P": "gif", "I;16": "tif", "RGB": "webp"}


def result_files(workspace):
    return {file.parent.name: file.read_text() for file in workspace.glob("trials/*/result.json")}


def add_odd_files(photos):
    (photos / "c0/cut.png").write_bytes((photos / "c0/000.png").read_bytes()[:500])
    (photos / "c1/empty.jpg").touch()
    (photos / "c1/Thumbs.db").touch()
    for mode, ending in ODD_MODES.items():
        source = picture(2, 99).convert("L") if mode == "I;16" else picture(2, 99)
        source.convert(mode).save(photos / f"c2/odd.{ending}")
    picture(2, 98, (300, 200)).save(photos / "c2/really a png.jpg", "PNG")


def test_a_study_runs_is_recorded_moves_and_grows(study, command, images, tmp_path, monkeypatch):
    add_odd_files(shutil.copytree(images, tmp_path / "old/photos"))
    experiments = {
        "grid": {"dataset": UNIFORM, "grid": {"method": ["finetune", "svm"], "dataset.images": [7, 500]}},
        "again": {"dataset": UNIFORM | {"head_classes": 2}},
        "everything": {"grid": {"remedy": ["none", "best"]}},
    }
    file = study(experiments, "old/s.yaml", collection="photos")
    workspace = tmp_path / "old/runs/s"
    status, out, err = command("run", file, "--in-process")
    assert status == 0
    assert "images=500 is short" in err
    assert out.endswith(f"Report: {workspace}/report/index.html\n")
    results = pd.read_csv(workspace / "report/results.csv", dtype={"trial": str})
    first = result_files(workspace)
    assert len(first) == 3
    assert list(results["head_accuracy"].notna()) == [False, False, True, False, False]
    excluded = pd.read_csv(next(workspace.glob("collections/*/excluded.csv")))
    assert list(excluded["image"]) == ["c0/cut.png", "c1/empty.jpg"]
    for row in results[results["remedy"] == "none"].itertuples():
        predictions = pd.read_csv(workspace / f"trials/{row.trial}/predictions.csv")
        assert row.accuracy == pytest.approx(100 * (predictions["label"] == predictions["predicted"]).mean())
    assert json.loads(command("status", file, "--json")[1])["done"] == 5

    shutil.move(tmp_path / "old", tmp_path / "new")
    file = tmp_path / "new/s.yaml"
    workspace = tmp_path / "new/runs/s"
    monkeypatch.setattr("orchestrator.execution.runner.ray_session", None)  # a finished study starts no Ray
    assert command("run", file)[0] == 0
    assert result_files(workspace) == first
    assert (
        command("run", file, "--in-process", "--set", "experiments.grid.grid.dataset.images=[7, 3]")[0] == 0
    )
    grown = result_files(workspace)
    assert len(grown) == 5
    assert first.items() <= grown.items()
    assert not (tmp_path / "old").exists()

    client, runs = runs_in(f"sqlite:///{workspace}/mlflow.db", "s")
    by_trial = {run.data.tags["trial"]: run for run in runs if "trial" in run.data.tags}
    assert set(by_trial) == set(grown)
    assert Counter(run.data.tags["longtail.kind"] for run in runs) == {
        "trial": 5,
        "cell": 7,
        "experiment": 3,
        "report": 1,
    }
    assert all("collection" in run.data.tags for run in runs)
    run = by_trial[results["trial"][0]]
    assert run.data.params["training.lr"] == "0.01"
    assert run.data.metrics["accuracy"] == pytest.approx(results["accuracy"][0])
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "val_loss")] == [1, 2, 3]
    assert "model/model.safetensors" in [
        file.path for file in client.list_artifacts(run.info.run_id, "model")
    ]
    (cell,) = (run for run in runs if run.data.params.get("experiment") == "again")
    assert cell.data.params["dataset.head_classes"] == "2"
    assert cell.data.metrics["head_accuracy"] == pytest.approx(results["head_accuracy"][2])

    assert command("run", file, "--in-process", "--set", "experiments.again.remedy=ncm")[0] == 0
    assert result_files(workspace) == grown
    picture(0, 77).save(tmp_path / "new/photos/c5/000.png")
    assert " ".join(orchestrator.plan(file)["status"]) == "done short done short done todo todo"


@pytest.mark.usefixtures("without_page")
def test_failures_stop_nothing_else_and_the_next_run_tries_again(study, command, fragile_losses, tmp_path):
    no_server = f"http://127.0.0.1:{free_port()}"
    file = study({"own": fragile_losses, "sound": {}}, dataset=UNIFORM, tracking_uri=no_server)
    status, out, err = command("run", file, "--in-process")
    assert status == 1
    assert "ValueError: a slip" in err
    assert "Lower training.piece_size" in err
    assert "Traceback" not in err
    assert "Traceback" in (tmp_path / "runs/study/logs/longtail.log").read_text()
    assert "Unrecorded there" in err
    assert "sound" in out
    assert Counter((tmp_path / "attempts").read_text().split()) == {"bug": 1, "memory": 1, "disk": 4}
    assert list(orchestrator.plan(file)["status"]) == ["failed"] * 3 + ["done"]
    assert command("run", file, "--in-process", "--only", "sound")[0] == 0
    (tmp_path / "mended").touch()
    assert command("run", file, "--in-process")[0] == 0
    assert len(orchestrator.results(file)) == 4


def test_each_grid_point_searches_and_the_winner_runs_at_the_other_seeds(study, run_here, tmp_path):
    search = {"trials": 9, "space": {"training.optimizer": ["sgd", "adamw"], "model.image_size": [24, 32]}}
    file = study({"s": {"grid": {"dataset.images": [3, 7]}, "search": search}}, dataset=UNIFORM, seeds=[0, 1])
    outcome = run_here(file)
    candidates = pd.read_csv(tmp_path / "runs/study/report/searches.csv", dtype={"trial": str})
    assert outcome.exit_status == 0
    assert len(candidates) == candidates["trial"].nunique() == 8
    for size, rows in outcome.results.groupby("dataset.images"):
        own = candidates[(candidates["dataset.images"] == size) & (candidates["outcome"] != "pruned")]
        assert rows["val_accuracy"].iloc[0] == pytest.approx(own["val_accuracy"].max())
        assert list(rows["seed"]) == [0, 1]
        assert len(rows[list(search["space"])].drop_duplicates()) == 1


def test_an_interrupted_search_goes_on_and_then_grows(study, run_here, tmp_path, monkeypatch):
    search = {"trials": 6, "space": {"training.lr": {"low": 1e-5, "high": 0.1, "log": True}}}
    file = study({"rate": {"search": search}}, dataset=UNIFORM)
    workspace = tmp_path / "runs/study"
    train_epoch = TrainingLoop.train_epoch
    epochs = itertools.count(1)

    def interrupted_at_every_fifth(*arguments):
        if next(epochs) % 5 == 0:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "train_epoch", interrupted_at_every_fifth)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run_here(file)
    kept = result_files(workspace)
    proposed = {folder.name for folder in (workspace / "trials").iterdir()}
    assert (len(kept), len(proposed)) == (4, 5)

    outcome = run_here(orchestrator.load_study(file, overrides={"experiments.rate.search.trials": 8}))
    candidates = pd.read_csv(workspace / "report/searches.csv", dtype={"trial": str})
    assert len(candidates) == candidates["training.lr"].nunique() == len(result_files(workspace)) == 8
    assert kept.items() <= result_files(workspace).items()
    assert proposed <= set(candidates["trial"])
    assert list(outcome.results["val_accuracy"]) == pytest.approx([candidates["val_accuracy"].max()])


def test_max_hours_ends_a_run_in_this_process_with_exit_3(study, run_here, tmp_path):
    outcome = run_here(study({"a": {}}), max_hours=0)
    assert (outcome.exit_status, outcome.unfinished) == (3, 1)
    assert not result_files(tmp_path / "runs/study")


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_only_runs_the_named_experiments_and_reports_all(study, command):
    experiments = {name: {"training": {"lr": lr}} for name, lr in (("a", 0.1), ("b", 0.2), ("c", 0.3))}
    file = study(experiments, dataset=UNIFORM)
    assert command("run", file, "--in-process", "--only", "a", "--only", "c")[0] == 0
    assert list(orchestrator.plan(file)["status"]) == ["done", "todo", "done"]
    assert list(orchestrator.run(file, in_process=True, only="b").results["experiment"]) == ["a", "b", "c"]
    status, _, err = command("run", file, "--only", "bb")
    assert status == 2
    assert "Did you mean b?" in err


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_the_log_has_every_epoch_and_verbose_shows_them(study, command, tmp_path):
    file = study({"a": {}}, dataset=UNIFORM)
    _, _, quiet = command("run", file, "--in-process")
    logged = (tmp_path / "runs/study/logs/longtail.log").read_text()
    assert "'epoch': 3" in logged
    assert "split is unprotected" in logged
    assert "'epoch': 3" not in quiet
    assert "'epoch': 3" in command("run", file, "--in-process", "--verbose", "--workspace", tmp_path / "b")[2]
    assert "DEBUG" in command("--verbose", "plan", file)[2]
    assert "DEBUG" not in command("plan", file)[2]


def test_a_run_in_this_process_leaves_torch_as_it_was(study, run_here):
    torch.set_num_threads(2)
    random_state = torch.get_rng_state()
    run_here(study({"a": {"grid": {"training.lr": [0.1, 0.2]}}}, dataset=UNIFORM))
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_in_process_takes_no_address(study):
    with pytest.raises(BadInput, match="cannot take --address"):
        orchestrator.run(study({"a": {}}), in_process=True, address="auto")
