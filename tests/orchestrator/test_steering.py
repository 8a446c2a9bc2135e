"""Watching and stopping the trials of a run, and what it records of how it was made."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import orchestrator
from orchestrator.workflows.status import read_status
from storage.workspace.study_folder import StudyFolder
from tests.orchestrator.test_reuse import DATASET, assert_as_from_scratch, trial_folders
from tests.servers import runs_in, wait_for
from trainables.finetune.loop import TrainingLoop


@pytest.mark.usefixtures("one_thread")
def test_a_stopped_trial_pauses_the_others_go_on_and_the_next_run_resumes_it(
    study, run_here, command, monkeypatch, tmp_path, epochs
):
    space = {"training.lr": [0.001, 0.003]}
    experiments = {
        "searched": {"search": {"trials": 2, "space": space, "prune": False}},
        "long": {"training": {"max_epochs": 6, "patience": None, "lr": 0.02}},
        "after": {"start_from": "long"},
        "unwanted": {"method": "svm"},
    }
    file = study(experiments, dataset=DATASET)
    assert "No run of study is going on" in command("stop", file, "long")[2]
    train_epoch, seen = TrainingLoop.train_epoch, {}

    def steering(loop, epoch, micro_batches):
        if epoch == 3 and not seen.get(name := "long" if loop.spec.training.lr == 0.02 else "candidate"):
            folder = StudyFolder.of(orchestrator.load_study(file))
            wait_for(
                lambda: len(loop.data.folder.history()) == 2 and read_status(folder).searches[0].best, 20
            )
            seen[name] = json.loads(command("status", file, "--json")[1]), command("status", file)[1]
            assert "no trial or experiment" in command("stop", file, "lung")[2]
            assert command("stop", file, loop.spec.id[:6], "unwanted")[0] == 0
            wait_for(loop.worker.is_asked_to_pause, 20)
        return train_epoch(loop, epoch, micro_batches)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "train_epoch", steering)
        outcome = run_here(file)
    assert (outcome.exit_status, outcome.failed, list(outcome.results["experiment"])) == (3, {}, ["searched"])
    assert list(orchestrator.results(file)["experiment"]) == ["searched"]
    status, text = seen["long"]
    (running,) = status["running_trials"]
    assert (running["name"], running["epochs"], running["most_epochs"]) == ("long", 2, 6)
    assert running["seconds_left"] > 0
    assert "2 of 6" in text
    assert "search-" not in seen["candidate"][1]

    assert run_here(file).exit_status == 0
    assert_as_from_scratch(trial_folders(file)[1], tmp_path / "scratch")
    assert epochs.total() - 6 == 3 + 3 + 6 + 3 + 2  # each stopped trial enters its third epoch twice


def test_threads_come_from_the_option_or_the_environment_and_a_continuation_keeps_them(
    study, run_here, monkeypatch
):
    def threads(max_epochs, lr, **options):
        file = study(
            {"a": {"training": {"max_epochs": max_epochs, "lr": lr, "patience": None}}}, dataset=DATASET
        )
        run_here(file, **options)
        return trial_folders(file)[0].result().hardware.threads

    monkeypatch.setattr("orchestrator.execution.in_process.usable_cores", lambda: 2)
    assert threads(1, 0.1) == 2
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        assert (threads(1, 0.2), threads(1, 0.3, threads=3)) == (1, 3)
    assert threads(2, 0.2) == 1


def test_a_trial_records_its_commit_and_the_installed_packages(study, run_here, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return subprocess.run(
            ["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    def provenance(seed, commits):
        file = study({"a": {"method": "svm"}}, dataset=DATASET, seeds=[seed])
        if commits:
            git("add", file.name)
            git("commit", "-m", "A study")
        run_here(file)
        return trial_folders(file)[0].result().provenance

    assert provenance(0, commits=False).commit is None
    git("init")
    clean, edited = provenance(1, commits=True), provenance(2, commits=False)
    assert (clean.commit, clean.dirty, edited.dirty) == (git("rev-parse", "HEAD").strip(), False, True)
    assert f"pytest=={pytest.__version__}\n" in (tmp_path / "runs/study" / clean.packages).read_text()


def bytes_on_disk(folder):
    files = [Path(inside, name).lstat() for inside, _, names in os.walk(folder) for name in names]
    return sum({file.st_ino: file.st_size for file in files}.values())


@pytest.mark.usefixtures("without_page")
def test_a_model_is_stored_once_and_clean_frees_what_it_says(study, command, tmp_path):
    workspace = tmp_path / "runs/study"
    for lr in (0.01, 0.02):
        file = study({"a": {"training": {"lr": lr, "schedule": {"kind": "cosine"}}}}, dataset=DATASET)
        orchestrator.run(file, in_process=True)
    assert [weights.stat().st_nlink for weights in workspace.glob("trials/*/model/model.safetensors")] == [
        1,
        1,
    ]
    assert bytes_on_disk(workspace / "mlflow-artifacts") < 50_000

    (trial,) = trial_folders(file)
    client, runs = runs_in(f"sqlite:///{workspace}/mlflow.db", "study")
    (run,) = (run for run in runs if run.data.tags.get("trial") == trial.id)
    model = client.download_artifacts(run.info.run_id, "model", str(tmp_path))
    assert orchestrator.load_model(model).classes == ["c0", "c1", "c2", "c3"]

    command("clean", file)
    before = bytes_on_disk(workspace / "trials") + bytes_on_disk(workspace / "mlflow-artifacts")
    said = command("clean", file, "--earlier-trials")[1]
    freed = before - bytes_on_disk(workspace / "trials") - bytes_on_disk(workspace / "mlflow-artifacts")
    assert f"Deleted 1 trial of earlier runs, {freed / 1e6:.1f} MB" in said
    assert freed > 1e6
    assert all(link.exists() for link in workspace.glob("mlflow-artifacts/*/*"))
