"""No epoch is computed twice, and a trial that reuses work equals one from scratch bit for bit."""

import json
import random
import shutil

import numpy as np
import pytest

import orchestrator
from search_spaces.trials import StopConditions
from storage.fs.checksums import read_checksums
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder
from tests.support import CPU
from tests.trainables.test_resume import HARD_CLASSES
from trainables.trial import run_trial

pytestmark = pytest.mark.usefixtures("one_thread")
DATASET = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 6, "tail_images": 2}
# What all the trials of one study have in common
FAMILIES = [
    {"training": {"ema": 0.9, "mix": {"kind": "mixup"}}},
    {"training": {"mix": {"kind": "cmo"}, "optimizer": "sgd", "batch_norm": "recomputed"}},
    {"training": {"recipe": {"use": "hard.py:HardClasses"}}, "model": {"args": {"drop_rate": 0.2}}},
    {"training": {"loss": "ldam"}, "model": {"views": "mirror"}},
]


def trial_folders(file):
    workspace = Workspace.open(orchestrator.load_study(file).workspace)
    return [workspace.trial(name) for name in orchestrator.plan(file)["trial"].dropna().unique()]


def assert_as_from_scratch(folder, scratch):
    alone = TrialFolder(StoragePath(str(scratch / "trials" / folder.id)))
    if alone.result() is None:
        alone.write_inputs(folder.spec(), folder.images())
        run_trial(alone, CPU, StopConditions())
    assert (folder.path / "history.csv").read() == (alone.path / "history.csv").read()
    for part, scores in alone.scores().items():
        assert np.array_equal(folder.scores()[part], scores)
    assert read_checksums(folder.model) == read_checksums(alone.model)
    kept = ("outcome", "epochs", "best_epoch", "val_accuracy", "accuracy", "top1_error", "val_metrics")
    assert [getattr(folder.result(), name) for name in kept] == [
        getattr(alone.result(), name) for name in kept
    ]


def random_experiment(rng, family):
    training = {
        "max_epochs": rng.randint(2, 8),
        "select": rng.choice(["best", "best", "best", "last", "last5"]),
    }
    if training["select"] == "best":
        training["patience"] = rng.choice([1, 2, None])
    training["schedule"] = rng.choice(
        [
            {"kind": "constant"},
            {"kind": "cosine"},
            {"every": 3},
            {"kind": "step", "milestones": [rng.randint(2, 5)]},
        ]
    )
    extra = rng.choice(["stage", "reweighting", "head", None])
    if extra == "stage" and "loss" not in family["training"]:
        training["classifier_stage"] = {"kind": rng.choice(["crt", "lws", "mislas"]), "epochs": 2}
    elif extra == "reweighting" and "recipe" not in family["training"]:
        training["reweight_from"] = rng.randint(2, training["max_epochs"])
    dataset = DATASET | {"validate_on": "head" if extra == "head" else "all"}
    return family | {"training": family["training"] | training, "dataset": dataset}


def check_random_study(seed, study, run, tmp_path, epochs):
    rng = random.Random(seed)
    (tmp_path / "hard.py").write_text(HARD_CLASSES)
    experiments = {
        f"e{number}": random_experiment(rng, FAMILIES[seed % len(FAMILIES)]) for number in range(8)
    }
    assert run(study(dict(list(experiments.items())[:4]))).exit_status == 0
    file = study(experiments)
    assert run(file).exit_status == 0
    computed = epochs.total()
    folders = trial_folders(file)
    for folder in folders:
        assert_as_from_scratch(folder, tmp_path / "scratch")
    return computed, sum(folder.result().epochs for folder in folders), folders


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_a_trial_that_reuses_work_equals_one_from_scratch(seed, study, run_here, tmp_path, epochs):
    computed, in_all, folders = check_random_study(seed, study, run_here, tmp_path, epochs)
    assert computed == in_all - sum(folder.result().reused_epochs or 0 for folder in folders) < in_all


def test_kills_change_nothing(study, run_here, tmp_path, epochs, monkeypatch):
    rng = random.Random(0)
    write = StoragePath.write

    def dying(path, data):
        if "/runs/study/trials/" in path.url and rng.random() < 0.04:
            raise KeyboardInterrupt
        write(path, data)

    def run_to_the_end(file):
        for kills in range(100):
            try:
                outcome = run_here(file)
            except KeyboardInterrupt:
                continue
            assert kills
            return outcome

    monkeypatch.setattr(StoragePath, "write", dying)
    monkeypatch.setattr("trainables.finetune.resume.CHECKPOINT_SECONDS", 0)
    check_random_study(6, study, run_to_the_end, tmp_path, epochs)


def test_training_longer_costs_only_the_new_epochs(study, run_here, command, tmp_path, epochs):
    def lasting(count):
        return study({"a": {"training": {"max_epochs": count, "patience": None}}}, dataset=DATASET)

    (first,) = trial_folders(lasting(3))
    run_here(lasting(3))
    plan = json.loads(command("plan", lasting(5), "--json")[1])
    assert (plan["reused_epochs"], plan["changes"]["superseded_trials"]) == (3, 1)
    assert plan["remaining"]["state_bytes"] > first.state.fs.size(first.state.path) / 2
    assert "training.max_epochs from 3 to 5" in command("run", lasting(5), "--in-process")[2]
    assert list(epochs.values()) == [3, 2]

    (second,) = trial_folders(lasting(5))
    shutil.rmtree(second.path.url)  # as the docs say, to train it again
    run_here(lasting(5))
    assert epochs[second.id] == 2 + 5
    assert "state that 2 finished trials kept" in command("clean", lasting(5))[1]
    run_here(lasting(6))
    assert list(epochs.values())[-1] == 6


def test_state_is_kept_only_where_training_could_go_on(study, run_here):
    trainings = {
        "ran_out": {"patience": None},
        "cosine": {"schedule": {"kind": "cosine"}},
        "impatient": {"patience": 1, "max_epochs": 40, "lr": 0.03},
    }
    file = study({name: {"training": training} for name, training in trainings.items()}, dataset=DATASET)
    run_here(file)
    assert [folder.state.exists() for folder in trial_folders(file)] == [True, False, False]


def test_branches_share_the_epochs_before_they_part(study, run_here, command, epochs):
    variants = {
        "plain": {},
        "drw": {"training.reweight_from": 4},
        "crt": {"training.classifier_stage": {"epochs": 2}},
        "head": {"dataset.validate_on": "head"},
    }
    training = {"max_epochs": 5, "patience": None, "schedule": {"kind": "cosine"}}
    file = study(
        {"a": {"grid": {"variant": list(variants)}, "training": training}}, variants=variants, dataset=DATASET
    )
    assert json.loads(command("plan", file, "--json")[1])["reused_epochs"] == 3 + 5 + 5
    run_here(file)
    assert epochs.total() == 5 + 2 + 2


def test_another_metric_chooses_among_the_epochs_that_are_there(study, run_here, tmp_path, epochs):
    experiments = {"a": {"training": {"select": "last"}}, "b": {"training": {"lr": 0.002, "patience": None}}}
    run_here(study(experiments, dataset=DATASET))
    run_here(file := study(experiments, dataset=DATASET, select_by="val_loss"))
    assert epochs.total() == 6
    for folder in trial_folders(file):
        assert folder.result().reused_epochs == 3
        assert_as_from_scratch(folder, tmp_path / "scratch")


def test_a_damaged_source_is_passed_over(study, run_here, tmp_path, epochs):
    run_here(file := study({"a": {"training": {"patience": None}}}, dataset=DATASET))
    (first,) = trial_folders(file)
    (first.model / "model.safetensors").write((first.model / "model.safetensors").read()[:-4] + b"oops")
    run_here(file := study({"a": {"training": {"patience": None, "max_epochs": 4}}}, dataset=DATASET))
    assert epochs.total() == 3 + 4
    assert_as_from_scratch(*trial_folders(file), tmp_path / "scratch")


def test_a_longer_search_continues_its_candidates(study, run_here, epochs):
    def search(count):
        space = {"training.lr": {"low": 1e-3, "high": 3e-2, "log": True}}
        own = {"search": {"trials": 3, "space": space}, "training": {"max_epochs": count, "patience": None}}
        return study({"a": own}, dataset=DATASET)

    run_here(search(2))
    run_here(search(3))
    assert sorted(epochs.values()) == [1, 1, 2, 2, 2]  # two of the three pass the rung at epoch 2
