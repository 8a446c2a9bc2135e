"""Images in every form, through every way of using a model, and collections and studies that a program holds."""

import base64
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import orchestrator
from orchestrator.execution.ray.session import free_port
from storage.tracking.store import import_mlflow
from tests.orchestrator.owner import TINY_FIT, scene, write_scenes
from tests.pages import documented
from tests.servers import BIN, answers, kill_family, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("python")]
ROOT = Path(__file__).parents[2]
ANSWER = ["predicted", "decision", "candidates"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.report.page.write_page", lambda results, tables: None)
        orchestrator.fit(write_scenes(folder / "photos", [40, 30, 20, 10]), "model", onnx=True, **TINY_FIT)
    for label in range(4):
        scene(label, 100).save(folder / f"{label}.png")
    return folder / "model"


@pytest.fixture
def files(model):
    return sorted(model.parent.glob("*.png"))


@pytest.fixture
def expected(model, files):
    table = orchestrator.predict(model, *files, triage=True)
    assert table["predicted"].tolist() == ["c0", "c1", "c2", "c3"]
    return table


def every_form(files):
    arrays = [np.asarray(Image.open(file)) for file in files]
    return {
        "a list of paths": files,
        "a Series of text": pd.Series(list(map(str, files)), index=[7, 5, 3, 1]),
        "a table": pd.DataFrame({"size": 1, "image": list(map(str, files))}),
        "bytes": [file.read_bytes() for file in files],
        "PIL images": [Image.open(file) for file in files],
        "arrays": arrays,
        "one array": np.stack(arrays),
        "a tensor of fractions": torch.tensor(np.stack(arrays)) / 255,
        "lists of pixels": [array.tolist() for array in arrays],
        "a mixture": (files[0], files[1].read_bytes(), Image.open(files[2]), arrays[3]),
    }


def assert_same(found, expected, way):
    assert found[ANSWER].to_numpy().tolist() == expected[ANSWER].to_numpy().tolist(), way
    assert found["probability"].tolist() == pytest.approx(expected["probability"].tolist(), abs=1e-4), way


def test_every_form_gives_the_same_answer_in_every_way(model, files, expected):
    loaded = orchestrator.load_model(model)
    ways = {
        "predict": lambda images: orchestrator.predict(model, images, triage=True),
        "load_model": lambda images: loaded.predict(images, triage=True),
        "MLflow": import_mlflow().pyfunc.load_model(str(model), model_config={"allow_paths": True}).predict,
        "ONNX": runpy.run_path(str(model / "onnx_classifier.py"))["Classifier"](
            model, allow_paths=True
        ).predict,
    }
    for way, predict in ways.items():
        for form, images in every_form(files).items():
            assert_same(predict(images), expected, (way, form))
        for one in (files[0], files[0].read_bytes(), Image.open(files[0]), np.asarray(Image.open(files[0]))):
            assert_same(predict(one), expected[:1], (way, type(one)))


def test_a_loaded_model_gives_features_and_serves_threads(model, files, expected, caplog):
    loaded = orchestrator.load_model(model)
    features = loaded.features(files)
    assert (loaded.classes, len(features)) == (["c0", "c1", "c2", "c3"], 4)
    assert np.allclose(loaded.features(Image.open(files[2])), features[2], atol=1e-5)
    with ThreadPoolExecutor(4) as pool:
        assert_same(pd.concat(pool.map(lambda file: loaded.predict(file, True), files)), expected, "threads")
    assert loaded.predict([files[0], b"no image", files[1].read_bytes()])["image"].tolist() == [
        str(files[0]),
        "2",
    ]
    assert "Unreadable: 1: not an image" in caplog.text
    assert len(loaded.predict(model.parent / "photos/c3")) == 10
    with pytest.raises(orchestrator.BadInput, match="position 1"):
        loaded.features([files[0], b"no image"])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (7, "not int"),
        ([None], "not NoneType"),
        ([], "no image"),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "needs a column `image`"),
        (np.zeros((3, 32, 32), np.uint8), "channels last"),
        (np.zeros(5), "not clearly an image"),
        (np.full((8, 8, 3), -1.5), "Do not normalise"),
        ([[1, 2], [3]], "as many in each"),
        (["absent.jpg"], "No image could be read.*missing"),
        (b"no image", "No image could be read"),
    ],
)
def test_anything_else_is_bad_input(model, images, message):
    for predict in (orchestrator.load_model(model).predict, lambda each: orchestrator.predict(model, each)):
        with pytest.raises(orchestrator.BadInput, match=message):
            predict(images)


def test_under_any_server_text_names_no_file_unless_the_loading_process_allows_it(model, files, monkeypatch):
    ways = [lambda: import_mlflow().pyfunc.load_model(str(model))]
    ways += [
        lambda name=name: runpy.run_path(str(model / name))["Classifier"](model)
        for name in ("classifier.py", "onnx_classifier.py")
    ]
    for load in ways:
        with pytest.raises(ValueError, match="opens no path"):
            load().predict([str(files[0])])
    monkeypatch.setenv("LONGTAIL_ALLOW_PATHS", "1")
    assert [len(load().predict([str(files[0])])) for load in ways] == [1, 1, 1]


def test_a_misspelt_class_is_refused(model, files):
    loaded = import_mlflow().pyfunc.load_model(str(model))
    assert set(loaded.predict(files, params={"classes": ["c1"]})["predicted"]) == {"c1"}
    with pytest.raises(ValueError, match="no class 'c l'"):
        loaded.predict(files, params={"classes": ["c0", "c l"]})


def post(port, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        return 200, json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@pytest.mark.ray
def test_a_server_takes_images_and_opens_no_path(model, files, expected, tmp_path):
    port = free_port()
    line = documented("docs/python.md", "mlflow").replace("5001", str(port))
    command = [model if word == "model" else word for word in line.split()]
    settings = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    with open(tmp_path / "server.log", "w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=settings, cwd=model.parent)
    huge = io.BytesIO()
    Image.new("1", (9000, 9000)).save(huge, "PNG")
    encoded = [base64.b64encode(file.read_bytes()).decode() for file in files]
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/ping"), every=0.3)
        for image, message in (
            (str(files[0]), "opens no path"),
            (files[0].name, "opens no path"),
            (f"http://127.0.0.1:{port}/ping", "opens no path"),
            (base64.b64encode(huge.getvalue()).decode(), "64 megapixels"),
            (base64.b64encode(files[0].read_bytes()[:200]).decode(), "truncated"),
        ):
            status, answer = post(port, {"inputs": [encoded[0], image]})
            assert (status, "position 1" in answer["message"], message in answer["message"]) == (
                400,
                True,
                True,
            )
        for inputs in (
            encoded,
            {"image": encoded},
            [{"image": f"data:image/png;base64,{text}"} for text in encoded],
            every_form(files)["lists of pixels"],
        ):
            status, answer = post(port, {"inputs": inputs})
            assert status == 200, answer
            assert_same(pd.DataFrame(answer["predictions"]), expected, "served")
    finally:
        kill_family(server)


def test_an_earlier_export_gains_onnx_which_needs_no_torch(command, tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    (old / "model/notes.txt").write_text("mine")
    status, _, err = command("export", old / "model", "-o", old / "model", "--onnx")
    assert status == 0, err
    released = pd.read_csv(old / "predicted.csv")
    files = [str(old / "photos" / image) for image in released["image"]]
    script = (
        "import sys; from onnx_classifier import Classifier\n"
        "print(Classifier('.', allow_paths=True).predict(sys.argv[1:]).to_json()); assert 'torch' not in sys.modules"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, *files], cwd=old / "model", check=True, capture_output=True
    )
    table = pd.read_json(io.BytesIO(printed.stdout))
    assert table["probability"].tolist() == pytest.approx(released["probability"].tolist(), abs=1e-3)
    assert (old / "model/notes.txt").read_text() == "mine"
    assert len(list(old.glob("model/code/*.py"))) == 1


@pytest.mark.usefixtures("without_page")
def test_a_dataframe_of_paths_is_a_collection(model, tmp_path, monkeypatch):
    monkeypatch.chdir(model.parent)
    paths = [file.relative_to(model.parent) for file in sorted(model.parent.glob("photos/*/*"))]
    table = pd.DataFrame({"path": paths, "label": [float(path.parent.name[1]) for path in paths]}).set_index(
        "path"
    )
    table.iloc[0, 0] = np.nan
    fitted = orchestrator.fit(table, tmp_path / "model", **TINY_FIT)
    assert (fitted.images, orchestrator.load_model(tmp_path / "model").classes) == (99, ["0", "1", "2", "3"])
    assert "runs/fit-photos-dataframe/" in fitted.study
    assert orchestrator.plan(fitted.study)["status"].tolist() == ["done"]
    assert orchestrator.audit(table, tmp_path / "audit", **TINY_FIT).images == 99
    assert orchestrator.evaluate(tmp_path / "model", table).top1_error == 0
    with pytest.raises(orchestrator.BadInput, match="not list"):
        orchestrator.fit(paths, tmp_path / "other")


@pytest.mark.usefixtures("hub_cache", "without_mlflow", "without_page")
def test_the_page_on_python_runs_as_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/python.md").read_text().replace('"resnet18",', '"test_resnet", "weights": "random",')
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert (names["fitted"].images, len(names["many"]), len(names["features"])) == (200, 97, 97)
    assert names["scores"].shape == (100, 10)
    assert (names["outcome"].exit_status, len(names["cells"])) == (0, 2)
    assert list(names["again"].results["dataset.images"]) == [2, 20, 8]
    assert list(names["again"].results["trial"][:2]) == list(names["results"]["trial"])
    assert re.findall(r"(\d+) trials? to run", (tmp_path / "runs/digits/logs/longtail.log").read_text()) == [
        "2",
        "1",
    ]
    assert orchestrator.plan("runs/digits/study-as-run.yaml")["status"].tolist() == ["done"] * 3
    assert orchestrator.load_model("svm").classes == list("0123456789")
