"""Every command line and Python block of the docs is run as it stands, by a test that looks at its outcome."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import yaml

import orchestrator
from orchestrator.execution.ray.session import free_port
from storage.fs.paths import StoragePath
from tests.pages import PAGES, ROOT, blocks, command_lines, documented
from tests.servers import answers, kill_family, longtail, runs_in, wait_for
from tests.support import write_images

pytestmark = pytest.mark.slow
TINY = {"name": "test_resnet", "weights": "random", "image_size": 32}
CLASSES = [f"c{label}" for label in range(5)]
IN_ORDER = ["README.md", *(f"docs/{name}.md" for name in ("collections", "commands", "triage", "curation"))]
# The test that runs each other `longtail` line, or each Python block of a page.
RUN_ELSEWHERE = {
    "docs/cluster.md": ["test_the_lines_for_a_cluster"],
    "docs/findings.md": ["test_the_plankton_study"],
    "docs/python.md": [
        "test_the_page_on_python_runs_as_a_notebook",
        "test_a_server_takes_images_and_opens_no_path",
    ],
    "docs/recipes.md": ["test_the_recipe_of_thirty_lines_ends_in_a_table", "test_the_loss_of_ones_own"],
    "docs/study-file.md": ["test_each_study_file_runs"],
    "docs/tune.md": [
        "test_the_documented_logger",
        "test_the_documented_tuner_fills_the_workspace_and_asha_prunes",
    ],
    "docs/tutorial-model.md": ["test_the_loop_goes_as_its_tutorial_says"],
    "docs/tutorial-study.md": [
        "test_the_study_goes_as_its_tutorial_says_here_and_from_a_bucket",
        "test_the_ui",
    ],
}
PYTHON_BLOCKS = {
    "python.md": 7,
    "recipes.md": 2,
    "study-file.md": 1,
    "tune.md": 2,
    "tutorial-model.md": 2,
    "tutorial-study.md": 1,
}
LINES_ELSEWHERE = {"cluster.md": 3, "findings.md": 2, "python.md": 1, "recipes.md": 3, "tutorial-study.md": 1}


def test_no_example_is_without_a_test():
    others = [page for page in PAGES if str(page.relative_to(ROOT)) not in IN_ORDER]
    lines = [
        page.name
        for page in others
        for line in command_lines(page)
        if line.startswith(("longtail", "mlflow"))
    ]
    assert Counter(lines) == LINES_ELSEWHERE
    assert Counter(page.name for page in PAGES for _ in blocks(page, "python")) == PYTHON_BLOCKS
    assert {Path(page).name for page in RUN_ELSEWHERE} == PYTHON_BLOCKS.keys() | LINES_ELSEWHERE.keys()
    source = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [name for names in RUN_ELSEWHERE.values() for name in names if f"def {name}(" not in source] == []


@pytest.fixture
def home(tmp_path, monkeypatch):
    write_images(tmp_path / "photos", [44] * 5)
    write_images(tmp_path / "held-out", [2] * 5, size=(40, 48))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def follow(command):
    def run(line, *more):
        status, out, err = command(*shlex.split(line)[1:], *more)
        assert status == 0, f"{line}\n{err}"
        return out

    return run


def make_tiny(file):
    """No download, and seconds in place of minutes. A probe's backbone is the tiny one of `hub_cache`."""
    study = yaml.safe_load(Path(file).read_text()) | {
        "model": TINY,
        "training": {"max_epochs": 1},
        "seeds": [0],
    }
    for experiment in study["experiments"].values():
        experiment.pop("training", None)
        if "model" in experiment:
            experiment["model"] = {"name": "facebook/dinov2-small", "weights": "pretrained"}
    Path(file).write_text(json.dumps(study))
    return study


def share_right(predictions):
    return (predictions["predicted"] == predictions["image"].str.extract(r"(c\d)/")[0]).mean()


def check_init(arguments, out):
    assert {"everything", "head_tail"} <= make_tiny("study.yaml")["experiments"].keys()


def check_run(arguments, out):
    assert set(orchestrator.plan("study.yaml")["status"]) == {"done"}
    assert "<table" in Path(re.search("Report: (.*)", out)[1]).read_text()


def check_table(arguments, out):
    experiment = arguments[arguments.index("--where") + 1].removeprefix("experiment=")
    accuracies = orchestrator.results("study.yaml").set_index("experiment")["accuracy"][experiment]
    assert len(accuracies) > 1
    assert all(f"{accuracy:.1f}" in Path("table.tex").read_text() for accuracy in accuracies)


def check_model(arguments, out):
    assert orchestrator.load_model("model").classes == CLASSES
    assert share_right(orchestrator.predict("model", "photos")) > 0.5


def check_predict(arguments, out):
    file = arguments[arguments.index("-o") + 1] if "-o" in arguments else Path("printed.csv")
    if "-o" not in arguments:
        file.write_text(out)
    predictions, expected = pd.read_csv(file), orchestrator.predict("model", arguments[2])
    assert len(predictions) == len(list(Path(arguments[2]).rglob("*.png")))
    assert list(predictions["predicted"]) == list(expected["predicted"])
    assert ("decision" in predictions) == ("--triage" in arguments)


def check_check(arguments, out):
    assert "220 usable images, 5 classes" in out


def check_split(arguments, out):
    sizes = pd.read_csv("split.csv").groupby(["split", "label"]).size()
    assert (list(sizes["test"]), list(sizes["val"]), list(sizes["train"])) == ([15] * 5, [5] * 5, [24] * 5)


def check_status(arguments, out):
    assert f"{len(orchestrator.results('study.yaml'))} done" in out


def check_evaluate(arguments, out):
    assert f"{100 * share_right(orchestrator.predict('model', 'held-out')):.1f}" in out


def check_review(arguments, out):
    to_review = pd.read_csv("triaged.csv").query("decision != 'accept'")["image"]
    listed = "\n".join(pd.read_csv("to-review/to-review.csv")["image"])
    assert all(image in listed for image in to_review)
    assert "<html" in Path(re.search("Review: (.*)", out)[1]).read_text()


def check_tally(arguments, out):
    triaged = pd.read_csv("triaged.csv")
    accepted = triaged["predicted"].where(triaged["decision"] == "accept", "")
    assert list(pd.read_csv("final/labels.csv", keep_default_na=False)["label"]) == list(accepted)
    assert sorted(file.parts[2] for file in Path("final").rglob("*.png")) == sorted(filter(None, accepted))


def check_audit(arguments, out):
    assert set(pd.read_csv("audit/labels.csv")["label"]) <= set(CLASSES)
    assert "<html" in Path(re.search("Review: (.*)", out)[1]).read_text()


def check_select(arguments, out):
    assert pd.read_csv("to-label/selected.csv")["image"].nunique() == 5


@pytest.mark.usefixtures("without_mlflow", "hub_cache")
def test_each_line_of_the_reference_pages_does_what_it_says(home, follow):
    lines = [line for page in IN_ORDER for line in command_lines(page) if line.startswith("longtail ")]
    assert len(lines) == 19
    for line in lines:
        arguments = shlex.split(line)[1:]
        out = follow(line, *["--in-process"] * (arguments[0] == "run"))
        name = "model" if arguments[0] in ("fit", "export") else arguments[0]
        globals()[f"check_{name}"](arguments, out)


@pytest.mark.usefixtures("without_mlflow", "without_page", "hub_cache")
def test_the_plankton_study(tmp_path, follow, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "train", [14] * 10, size=(12, 12))  # which fills its smallest cells
    write, run = command_lines("docs/findings.md")
    follow(write)
    assert len(make_tiny("plankton.yaml")["experiments"]) == 11
    follow(run, "--in-process", "--set=split={test: 3, val: 2}", "--set=collection.find_related=false")
    results = orchestrator.results("plankton.yaml")
    assert sorted(results["method"]) == ["finetune", "probe", "svm"]
    assert set(results["train_images"]) == {60}


@pytest.mark.ray
@pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")
def test_the_lines_for_a_cluster(home, study, follow):
    study({"a": {"seeds": [0, 1]}})
    (home / "cluster.yaml").write_text((ROOT / "cluster.yaml").read_text())
    assert re.search(r"one_gpu +g5.2xlarge +spot +2", follow(documented("docs/cluster.md", "longtail plan")))
    follow(documented("docs/cluster.md", "longtail run"))
    assert "2 trials to run on 2 CPUs" in (home / "runs/study/logs/longtail.log").read_text()
    orchestrator.export("study.yaml", "a", output="model")
    StoragePath("s3://seasons").fs.mkdir("seasons")
    StoragePath(str(home / "held-out")).copy_into(StoragePath("s3://seasons/season-3"))
    follow(documented("docs/cluster.md", "longtail predict").replace("my-longtail", "seasons"))
    assert list(pd.read_csv("predictions.csv")["predicted"]) == list(
        orchestrator.predict("model", "held-out")["predicted"]
    )


@pytest.mark.ray
@pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")
def test_the_documented_logger(home, study):
    study({"a": {}})
    exec(blocks("docs/tune.md", "python")[0], {})
    (events,) = Path(documented("docs/tune.md", "tensorboard").split()[-1]).rglob("events.out.*")
    assert events.read_bytes().count(b"ray/tune/val_accuracy") >= 3  # once in each epoch


@pytest.mark.ray
def test_the_ui(home, study, run_here):
    accuracy = run_here(study({"a": {"method": "svm"}})).results["accuracy"][0]
    url = f"http://127.0.0.1:{free_port()}"
    arguments = shlex.split(documented("docs/tutorial-study.md", "longtail ui"))[1:]
    ui = longtail(*arguments, "--port", url.rpartition(":")[2], log=home / "ui.log")
    try:
        wait_for(lambda: answers(f"{url}/health") or ui.poll() is not None, every=0.3)
        _, runs = runs_in(url, "study")
    finally:
        kill_family(ui)
    assert url in (home / "ui.log").read_text()
    cells = [run for run in runs if run.data.tags["longtail.kind"] == "cell"]
    assert [run.data.metrics["accuracy"] for run in cells] == pytest.approx([accuracy], abs=0.01)
