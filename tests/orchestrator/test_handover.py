"""Export, predict and evaluate."""

import io
import json
import re
import shutil

import pandas as pd
import PIL.Image
import pytest
import timm
import torch

from search_spaces.errors import BadInput
from storage.tracking.store import import_mlflow
from tests.orchestrator.finished import trained
from tests.support import write_images
from trainables.backbones.imagenet import match_labels, own_classes

SKEWED = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 9, "tail_images": 2}


@pytest.mark.parametrize(
    ("method", "remedy", "crop"), [("finetune", "ncm", 0.875), ("svm", "logit_adjust", "full")]
)
def test_an_export_reproduces_its_cell_after_the_workspace_is_gone(
    study, command, tmp_path, method, remedy, crop, monkeypatch
):
    photos = write_images(
        tmp_path / "photos", [20] * 4, size=(150, 110), ending="jpg"
    )  # larger than source_size
    experiment = {"dataset": SKEWED, "method": method, "model": {"eval_crop": crop}}
    file = study({"e": experiment}, collection="photos", split={"test": 7, "val": 3})
    plan = trained(file)
    status, _, err = command("export", file, "e", "-o", tmp_path / "model", "--remedy", remedy)
    assert status == 0, err
    trial = plan.workspace.trial(plan.cells[0].spec.id)
    tests = list(trial.images().query("split == 'test'")["image"])
    expected = [f"c{index}" for index in trial.scores(remedy)["test"].argmax(axis=1)]
    shutil.rmtree(tmp_path / "runs")

    (photos / "broken.jpg").write_text("no image")
    status, out, err = command("predict", tmp_path / "model", photos)
    rows = pd.read_csv(io.StringIO(out)).set_index("image")
    assert (
        status == 0
        and "Unreadable: broken.jpg" in err
        and list(rows.columns[:3]) == ["predicted", "probability", "predicted_2"]
    )
    assert len(rows) == 80 and list(rows["predicted"][tests]) == expected

    _, out, err = command("evaluate", tmp_path / "model", photos, "--json")
    assert (
        json.loads(out)["seen"] == 22 + 12
        and "on 34 of these images" in err
        and "Without them, 46 images" in err
    )

    served = (
        import_mlflow()
        .pyfunc.load_model(str(tmp_path / "model"))
        .predict([str(photos / image) for image in tests])
    )
    assert list(served["predicted"]) == expected
    assert list(served["probability"]) == pytest.approx(list(rows["probability"][tests]), abs=1e-4)

    lines = re.search(r"```python\n(.*?)```", (tmp_path / "model/README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path / "model")
    exec(lines.replace("photo.jpg", str(photos / tests[0])), card := {})
    scores = card["model"](
        torch.stack([card["transform"](PIL.Image.open(photos / image)) for image in tests])
    )
    assert (
        lines.count("\n") == 5
        and [card["model"].pretrained_cfg["label_names"][one] for one in scores.argmax(dim=1)] == expected
    )


@pytest.mark.ray
def test_a_registered_model_predicts_from_the_registry(study, command, images, mlflow_server, tmp_path):
    file = study({"e": {"dataset": SKEWED, "method": "svm"}}, tracking_uri=mlflow_server.url)
    trial = trained(file).cells[0].spec.id
    for version in (1, 2):
        assert (
            f"models:/birds/{version}"
            in command("export", file, trial, "-o", tmp_path / "model", "--register", "birds")[1]
        )
    predictions = pd.read_csv(tmp_path / f"runs/study/trials/{trial}/predictions.csv")
    shutil.rmtree(tmp_path / "runs")
    mlflow = import_mlflow()
    mlflow.set_tracking_uri(mlflow_server.url)
    try:
        model = mlflow.pyfunc.load_model("models:/birds/2")
    finally:
        mlflow.set_tracking_uri(None)
    served = model.predict(
        pd.DataFrame({"image": [(images / image).read_bytes() for image in predictions["image"]]})
    )
    assert list(served["predicted"]) == list(predictions["predicted"])


def test_evaluate_maps_classes_by_name(study, command, images, tmp_path):
    file = study({"e": {"method": "svm"}})
    folder = tmp_path / f"runs/study/trials/{trained(file).cells[0].spec.id}"
    some = pd.read_csv(folder / "predictions.csv").query("label in ['c2', 'c5']")
    some[["image", "label"]][::-1].to_csv(tmp_path / "some.csv", index=False)
    arguments = [
        "evaluate",
        folder / "model",
        tmp_path / "some.csv",
        "--set",
        f"collection.images_root={images}",
        "--json",
    ]
    found = json.loads(command(*arguments)[1])
    assert (found["images"], found["top1_error"]) == (
        6,
        pytest.approx(100 * (some["label"] != some["predicted"]).mean()),
    )
    assert (
        found["seen"] == 0
        and json.loads(command("evaluate", folder, images, "--json")[1])["seen"] == 127 - 18
    )
    assert "neither a model folder nor a timm model" in command("evaluate", "modle", images)[2]
    assert found["top5_error"] <= found["top1_error"] and command(*arguments, "--resize", 16)[0] == 2
    some.assign(label="heron")[["image", "label"]].to_csv(tmp_path / "some.csv", index=False)
    status, _, err = command(*arguments)
    assert status == 2 and "does not know these labels: 'heron'" in err

    for refused, message in (
        (["ee", "-o", tmp_path / "m"], "Did you mean e?"),
        (["e", "-o", images], "left as it is"),
        (["e", "-o", tmp_path / "m", "--remedy", "lws"], "does not apply"),
    ):
        status, _, err = command("export", file, *refused)
        assert status == 2 and message in err
    (tmp_path / "list.csv").write_text(f"image\n{images}/c0/000.png\n{images}/c1/000.png\n")
    assert command("predict", folder, tmp_path / "list.csv")[1].count("\n") == 3


def test_imagenet_classes_match_by_synset_or_word():
    classes = own_classes(timm.models.get_pretrained_cfg("resnet18").to_dict())
    found = match_labels(["n01443537", "Great_White_Shark", "n15075141-toilet_tissue"], classes)
    assert found == {"n01443537": 1, "Great_White_Shark": 2, "n15075141-toilet_tissue": 999}
    for label, message in (("maillot", "n03710637 or n03710721"), ("7", "does not know")):
        with pytest.raises(BadInput, match=message):
            match_labels([label], classes)
