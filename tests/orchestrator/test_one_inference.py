"""`predict` and `evaluate` see an image as the model's own trial did, by one path and from one store."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

import orchestrator
from storage.workspace.layout import Workspace
from trainables.inference.features import Encoder


@pytest.fixture
def exported(study, run_here, command, tmp_path):
    def export(**experiment):
        file = study({"a": experiment}, split={"test": 3, "val": 4})
        (trial,) = run_here(file).results["trial"]
        assert command("export", file, "a", "-o", tmp_path / "model")[0] == 0
        return tmp_path / "model", Workspace.open(str(tmp_path / "runs/study")).trial(trial)

    return export


@pytest.mark.parametrize("method", ["svm", "finetune"])
def test_a_model_is_used_in_the_precision_that_it_was_measured_in(
    exported, images, tmp_path, monkeypatch, method
):
    monkeypatch.setattr("trainables.worker.cpu_has_bf16", lambda: True)
    monkeypatch.setattr("trainables.worker.LARGE_NETWORK", 0)
    model, trial = exported(method=method, training={"max_epochs": 1})
    about = json.loads((model / "config.json").read_text())["longtail"]
    tested = [images / image for image in trial.images().query("split == 'test'")["image"]]
    measured = (torch.tensor(trial.scores()["test"]) / about["temperature"]).softmax(dim=1).amax(dim=1)
    assert about["precision"] == "bf16"
    for workspace in (None, tmp_path / "runs/study"):
        predicted = orchestrator.predict(model, *tested, workspace=workspace)
        assert predicted["probability"].tolist() == pytest.approx(measured.tolist(), abs=2e-5)


def test_a_machine_without_that_precision_gives_one_answer_with_a_workspace_or_without(
    exported, images, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("trainables.worker.cpu_has_bf16", lambda: True)
        patch.setattr("trainables.worker.LARGE_NETWORK", 0)
        model, _ = exported(method="svm")
    monkeypatch.setattr("trainables.worker.cpu_has_bf16", lambda: False)
    stored = orchestrator.predict(model, images, triage=True, workspace=tmp_path / "runs/study")
    pd.testing.assert_frame_equal(stored, orchestrator.predict(model, images, triage=True), atol=2e-5)


@pytest.mark.slow
def test_remedies_predict_and_evaluate_share_one_set_of_features(
    exported, images, command, tmp_path, monkeypatch
):
    model, _ = exported(remedy="ncm")
    workspace = tmp_path / "runs/study"
    expected = command("evaluate", model, images, "--json")[1]
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("Features were computed again."))
    assert len(orchestrator.predict(model, images, workspace=workspace)) == 127
    assert command("evaluate", model, images, "--json", "--workspace", workspace)[1] == expected


@pytest.mark.parametrize("tables", [{"a.csv": "A", "b.csv": "B"}, {"both.csv": "AB"}])
def test_cameras_that_share_a_sequence_id_are_not_pooled(exported, images, tmp_path, tables):
    model, _ = exported(method="svm")
    frames = {"A": images / "c0/000.png", "B": images / "c1/000.png"}
    for name, cameras in tables.items():
        table = pd.DataFrame({"image": [frames[camera] for camera in cameras], "seq_id": "1"})
        (table.assign(location=list(cameras)) if len(cameras) > 1 else table).to_csv(
            tmp_path / name, index=False
        )
    by_burst = orchestrator.predict(model, *(tmp_path / name for name in tables), bursts=True)
    assert (
        by_burst["probability"].tolist()
        == orchestrator.predict(model, *frames.values())["probability"].tolist()
    )
    assert by_burst["burst"].is_unique


@pytest.mark.slow
def test_a_users_own_storage_module_is_left_alone(exported, images, tmp_path):
    model, _ = exported(method="svm")
    (tmp_path / "storage.py").write_text("whose = 'mine'")
    script = (
        "import storage, orchestrator, pickle, sys\n"
        "rows = orchestrator.predict(*sys.argv[1:])\n"
        "from storage.fs.paths import StoragePath\n"
        "pickle.loads(pickle.dumps(StoragePath('/')))\n"
        "import storage as again\n"
        "print(len(rows), again is storage, [name for name in vars(storage) if name[0] != '_'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, model, images], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "127 True ['whose']\n", done.stderr
