"""Each kind of export predicts the same through `predict`, through its library alone, and through MLflow."""

import re
import shutil
import sys

import pytest

import orchestrator
from storage.tracking.store import import_mlflow
from storage.workspace.layout import Workspace

SKEWED = {"shape": "head_tail", "classes": 3, "head_classes": 1, "head_images": 8, "tail_images": 3}


@pytest.mark.parametrize(
    ("kind", "method", "remedy"),
    [
        ("dinov2", "probe", "none"),
        ("dinov2", "adapter", "crt"),
        ("vit", "finetune", "none"),
        ("clip", "svm", "none"),
        ("resnet", "finetune", "tau_norm"),
        ("open_clip", "probe", "ncm"),
        ("open_clip", "adapter", "none"),
        ("open_clip", "finetune", "none"),
        ("timm_vit", "probe", "none"),
        ("timm_vit", "adapter", "none"),
    ],
)
def test_an_export_stands_alone(
    study, command, run_here, backbones, images, tmp_path, monkeypatch, kind, method, remedy
):
    backbone = shutil.copytree(backbones / kind, tmp_path / "backbone")
    experiment = {"dataset": SKEWED, "method": method, "remedy": remedy, "training": {"max_epochs": 2}}
    file = study({"e": experiment}, model={"name": "backbone", "image_size": 48})
    (trial_id,) = run_here(file).results["trial"]
    shutil.rmtree(backbone)
    status, _, err = command("export", file, "e", "-o", tmp_path / "model")
    assert status == 0, err
    trial = Workspace.open(f"{tmp_path}/runs/study").trial(trial_id)
    files = [str(images / name) for name in trial.images().query("split == 'test'")["image"]]
    expected = [f"c{index}" for index in trial.scores(remedy)["test"].argmax(axis=1)]
    shutil.rmtree(tmp_path / "runs")

    predicted = orchestrator.predict(tmp_path / "model", *files)
    assert predicted["predicted"].tolist() == expected

    loaded = import_mlflow().pyfunc.load_model(str(tmp_path / "model"), model_config={"allow_paths": True})
    served = loaded.predict(files)
    assert served["predicted"].tolist() == expected
    assert served["probability"].tolist() == pytest.approx(predicted["probability"].tolist(), abs=1e-3)

    example = re.search(r"```python\n(.*?)```", (tmp_path / "model/README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path / "model")
    monkeypatch.syspath_prepend(tmp_path / "model")
    monkeypatch.delitem(sys.modules, "classifier", raising=False)
    exec(example.replace("photo.jpg", files[0]), card := {})
    assert card["scores"].softmax(0).max().item() == pytest.approx(predicted["probability"][0], abs=1e-3)
    imported = set(
        re.findall(r"^\s*(?:from|import) (\w+)", (tmp_path / "model/classifier.py").read_text(), re.M)
    )
    assert not imported & {"orchestrator", "search_spaces", "storage", "trainables"}


def test_a_frozen_trials_model_names_its_missing_backbone(study, command, run_here, images, tmp_path):
    (trial_id,) = run_here(study({"e": {"method": "probe"}})).results["trial"]
    trial = tmp_path / "runs/study/trials" / trial_id
    assert command("predict", trial, images / "c0")[0] == 0
    status, _, err = command("predict", shutil.copytree(trial / "model", tmp_path / "copy"), images / "c0")
    assert status == 2
    assert "`longtail export` writes one that stands alone" in err


def test_plan_refuses_what_run_would(study, command, backbones):
    weights = str(backbones / "resnet/model.safetensors")
    misfit = study({"e": {}}, model={"name": str(backbones / "vit"), "weights": weights})
    assert "does not fit" in command("plan", misfit)[2]
    assert "needs a vision transformer" in command("plan", study({"e": {"method": "adapter"}}))[2]
    assert "no MLflow store" in command("plan", study({"e": {}}, tracking_uri="mlruns"))[2]
