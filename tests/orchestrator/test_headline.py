"""Where rare classes have fewer held-out images, class accuracy leads and chooses."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

import orchestrator
from storage.workspace.layout import Workspace
from tests.support import write_images
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop

EXPERIMENTS = {"tuned": {"remedy": "best"}, "svm": {"method": "svm"}}


@pytest.fixture
def uneven(study, tmp_path):
    write_images(tmp_path / "photos", [60, 50, 8, 8, 6, 6])
    return study(EXPERIMENTS, collection="photos", split={"test": 10, "val": 10})


def balanced_validation_accuracy(folder, remedy="none"):
    predicted = folder.scores(remedy)["val"].argmax(axis=1)
    return 100 * balanced_accuracy_score(TrialData(folder).targets["val"], predicted)


@pytest.mark.slow
@pytest.mark.usefixtures("without_mlflow")
def test_a_new_study_leads_with_class_accuracy_and_chooses_by_it(uneven, command, tmp_path):
    _, out, _ = command("run", uneven, "--in-process")
    results = orchestrator.results(uneven).set_index("experiment")
    svm = results.loc["svm"]
    assert svm["accuracy"] > svm["class_accuracy"] + 5
    assert "class accuracy  accuracy" in out
    for row in results.itertuples():
        folder = Workspace.open(str(tmp_path / "runs/study")).trial(row.trial)
        assert row.val_accuracy == pytest.approx(balanced_validation_accuracy(folder, row.remedy_applied))
        assert max(step.val_accuracy for step in folder.history()) == pytest.approx(
            balanced_validation_accuracy(folder)
        )

    figure = f"{svm['class_accuracy']:.1f}%"
    assert (
        f"test class-averaged accuracy {figure}"
        in command("export", uneven, "svm", "-o", tmp_path / "model")[1]
    )
    assert f"Class-averaged accuracy: {figure}" in (tmp_path / "model/README.md").read_text().replace(
        "\\", ""
    )
    best = orchestrator.results(uneven).sort_values("val_accuracy", ascending=False, kind="stable").iloc[0]
    page = (tmp_path / "runs/study/report/index.html").read_text()
    assert f"Class-averaged accuracy: {best['class_accuracy']:.1f}%" in page


def test_an_earlier_workspace_goes_on_choosing_by_plain_accuracy(uneven, run_here, tmp_path):
    marker = tmp_path / "earlier/workspace.json"
    marker.parent.mkdir()
    marker.write_text(json.dumps({"format": 1}))
    earlier = orchestrator.load_study(uneven, marker.parent)
    (row,) = run_here(earlier, only="svm").results.itertuples()
    folder = Workspace.open(earlier.workspace).trial(row.trial)
    correct = folder.scores()["val"].argmax(axis=1) == TrialData(folder).targets["val"]
    assert row.val_accuracy == pytest.approx(100 * np.mean(correct))
    assert row.trial not in list(orchestrator.plan(uneven)["trial"])
    assert row.trial in list(
        orchestrator.plan(orchestrator.load_study(uneven, None, ["select_by=accuracy"]))["trial"]
    )

    run_here(uneven, only="svm")
    for study in (earlier, orchestrator.load_study(uneven)):
        (Path(study.workspace) / "workspace.json").unlink()
        assert list(orchestrator.plan(study)["status"]) == ["todo", "done"]


def test_a_diverged_trial_is_exported_with_a_warning(study, command, run_here, tmp_path, monkeypatch):
    train_epoch = TrainingLoop.train_epoch
    monkeypatch.setattr(
        TrainingLoop,
        "train_epoch",
        lambda loop, epoch, batches: np.nan if epoch == 3 else train_epoch(loop, epoch, batches),
    )
    file = study({"a": {}})
    run_here(file)
    status, _, err = command("export", file, "a", "-o", tmp_path / "model")
    assert status == 0
    assert "[diverged]. Its loss was not finite in epoch 3" in err
    assert "Its loss was not finite in epoch 3" in (tmp_path / "model/README.md").read_text()
