"""Export, predict and evaluate."""

import io
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import PIL.Image
import pytest
import timm
import torch

import orchestrator
from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from storage.tracking.store import Tracking, import_mlflow
from storage.workspace.layout import Workspace
from tests.support import TINY, write_images
from trainables.backbones.classifier import LinearClassifier, state_with_classifier
from trainables.backbones.imagenet import match_labels
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.timm_files import pretrained_classes, save_network

SKEWED = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 9, "tail_images": 2}


@pytest.mark.parametrize(
    ("method", "remedy", "crop"), [("finetune", "ncm", 0.875), ("svm", "logit_adjust", "full")]
)
def test_an_export_reproduces_its_cell_after_the_workspace_is_gone(
    study, command, run_here, tmp_path, method, remedy, crop, monkeypatch
):
    larger_than_source_size = (150, 110)
    photos = write_images(tmp_path / "photos", [20] * 4, size=larger_than_source_size, ending="jpg")
    experiment = {"dataset": SKEWED, "method": method, "model": {"eval_crop": crop}}
    file = study({"e": experiment}, collection="photos", split={"test": 7, "val": 3})
    (trial_id,) = run_here(file).results["trial"]
    status, _, err = command("export", file, "e", "-o", tmp_path / "model", "--remedy", remedy)
    assert status == 0, err
    trial = Workspace.open(f"{tmp_path}/runs/study").trial(trial_id)
    tests = list(trial.images().query("split == 'test'")["image"])
    expected = [f"c{index}" for index in trial.scores(remedy)["test"].argmax(axis=1)]
    shutil.rmtree(tmp_path / "runs")

    (photos / "broken.jpg").write_text("no image")
    status, out, err = command("predict", tmp_path / "model", photos)
    rows = pd.read_csv(io.StringIO(out)).set_index("image")
    assert status == 0
    assert "Unreadable: broken.jpg" in err
    assert list(rows.columns[:3]) == ["predicted", "probability", "predicted_2"]
    assert len(rows) == 80
    assert list(rows["predicted"][tests]) == expected

    _, out, err = command("evaluate", tmp_path / "model", photos, "--json")
    assert json.loads(out)["seen"] == 22 + 12
    assert "on 34 of these images" in err
    assert "on 46 images" in " ".join(err.split())

    served = (
        import_mlflow()
        .pyfunc.load_model(str(tmp_path / "model"), model_config={"allow_paths": True})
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
    assert lines.count("\n") == 5
    assert [card["model"].pretrained_cfg["label_names"][index] for index in scores.argmax(dim=1)] == expected


def test_an_exports_loader_imports_nothing_of_longtails(study, command, run_here, tmp_path):
    file = study({"e": {"dataset": SKEWED, "method": "svm"}})
    run_here(file)
    command("export", file, "e", "-o", tmp_path / "model")
    (loader,) = (tmp_path / "model/code").iterdir()
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", loader.read_text(), re.MULTILINE))
    assert {"PIL", "timm"} <= imported
    assert not imported & {"orchestrator", "search_spaces", "storage", "trainables"}


@pytest.mark.slow
@pytest.mark.usefixtures("without_page")
def test_registered_models_move_with_their_workspace(study, command, tmp_path):
    file = study({"e": {"dataset": SKEWED, "method": "svm"}})
    command("run", file, "--in-process")
    for _ in range(2):
        command("export", file, "e", "-o", tmp_path / "model", "--register", "birds")
    client, _ = Tracking.in_folder(tmp_path / "runs/study").connect("study")
    client.delete_model_version("birds", 1)
    client.set_registered_model_alias("birds", "champion", 2)
    shutil.move(tmp_path / "runs/study", tmp_path / "moved")
    assert command("report", file, "--workspace", tmp_path / "moved")[0] == 0
    client, _ = Tracking.in_folder(tmp_path / "moved").connect("study")
    version = client.get_model_version_by_alias("birds", "champion")
    assert int(version.version) == 2
    assert Path(version.source.removeprefix("file://"), "model.safetensors").exists()


@pytest.mark.ray
def test_a_registered_model_predicts_from_the_registry(
    study, command, run_here, images, mlflow_server, tmp_path
):
    file = study({"e": {"dataset": SKEWED, "method": "svm"}}, tracking_uri=mlflow_server.url)
    (trial,) = run_here(file).results["trial"]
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


def test_top_1_and_top_5_errors_count_the_rank_of_the_true_class(command, images, tmp_path):
    # Whatever it is shown, this model ranks the six classes from c0 down to c5.
    backbone = open_backbone(describe_backbone(TINY, for_training=False))
    network = backbone.build(6, seed=0, cache=StoragePath(str(tmp_path)))
    fixed = LinearClassifier(torch.zeros_like(LinearClassifier.of(network).weight), -torch.arange(6.0))
    save_network(
        StoragePath(f"{tmp_path}/model"),
        backbone.spec,
        state_with_classifier(network, fixed),
        [f"c{n}" for n in range(6)],
        {},
    )
    found = json.loads(command("evaluate", tmp_path / "model", images, "--json")[1])
    assert found["top1_error"] == pytest.approx(100 * (127 - 30) / 127)  # all but c0's 30 images
    assert found["top5_error"] == pytest.approx(100 * 14 / 127)  # c5's 14


def test_evaluate_maps_classes_by_name(study, command, run_here, images, tmp_path):
    file = study({"e": {"method": "svm"}})
    folder = tmp_path / f"runs/study/trials/{run_here(file).results['trial'][0]}"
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
    assert found["seen"] == 0
    assert json.loads(command("evaluate", folder, images, "--json")[1])["seen"] == 127 - 18
    assert "neither a model folder nor a timm model" in command("evaluate", "modle", images)[2]
    assert command(*arguments, "--resize", 16)[0] == 2
    some.assign(label="heron")[["image", "label"]].to_csv(tmp_path / "some.csv", index=False)
    status, _, err = command(*arguments)
    assert status == 2
    assert "does not know these labels: 'heron'" in err

    for refused, message in (
        (["ee", "-o", tmp_path / "m"], "Did you mean e?"),
        (["e", "-o", images], "left as it is"),
        (["e", "-o", tmp_path / "m", "--remedy", "lws"], "does not apply"),
    ):
        status, _, err = command("export", file, *refused)
        assert status == 2
        assert message in err
    (tmp_path / "list.csv").write_text(f"image\n{images}/c0/000.png\n{images}/c1/000.png\n")
    assert command("predict", folder, tmp_path / "list.csv")[1].count("\n") == 3


def test_imagenet_classes_match_by_synset_or_word():
    classes = pretrained_classes(timm.models.get_pretrained_cfg("resnet18").to_dict())
    found = match_labels(["n01443537", "Great_White_Shark", "n15075141-toilet_tissue"], classes)
    assert found == {"n01443537": 1, "Great_White_Shark": 2, "n15075141-toilet_tissue": 999}
    for label, message in (("maillot", "n03710637 or n03710721"), ("7", "does not know")):
        with pytest.raises(BadInput, match=message):
            match_labels([label], classes)


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_an_experiment_stands_for_its_best_cell_with_the_most_classes(study, run_here):
    sizes = {
        "method": "svm",
        "dataset": {"shape": "uniform", "images": 4},
        "grid": {"dataset.classes": [2, 4]},
    }
    file = study({"sizes": sizes})
    few, many = run_here(file).results["val_accuracy"]
    assert few >= many
    assert orchestrator.scores(file, "sizes").shape[1] == 4
