"""The tutorials and the demo, followed step by step with tiny networks in place of those that must be downloaded."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from docs import tutorials
from orchestrator.cli.demo import write_demo
from storage.fs.paths import StoragePath

pytestmark = pytest.mark.slow

MODEL_PAGE, STUDY_PAGE = (page.read_text() for page in tutorials.PAGES)
TINY = "{name: test_resnet, weights: random, image_size: 32}"
# Lines that a command prints whatever the network is, by how they begin.
STEADY_LINE = re.compile(
    r"^(?:\$ .*|Report: .*|Review: .*|Wrote .*|image,.*|\d+ usable .*|\d+ cells .*)", re.MULTILINE
)


def with_tiny_network(study_text):
    text = re.sub(r"(?m)^model: .*", f"model: {TINY}", study_text)
    return re.sub(r"max_epochs: \d+", "max_epochs: 1", text)


def run_line(line, command):
    program, *arguments = shlex.split(line)
    if program != "longtail":
        line = re.sub("^python", shlex.quote(sys.executable), line)
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    status, out, err = command(*arguments)
    assert status == 0, f"{line}\n{err}"
    return out


@pytest.fixture
def follow(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    return lambda page: tutorials.follow(page, tmp_path, lambda line: run_line(line, command))


def steady_lines(page):
    """What `select` chooses, and so how many images the second `fit` has, depends on the network."""
    return [re.sub(r"trained on \d+", "", line) for line in STEADY_LINE.findall(page)]


@pytest.mark.usefixtures("hub_cache")
def test_the_loop_goes_as_its_tutorial_says(follow):
    assert steady_lines(follow(MODEL_PAGE)) == steady_lines(MODEL_PAGE)
    labelled = pd.read_csv("labelled.csv")
    assert len(labelled) > 10
    assert pd.read_csv("model/classes.csv")["train_images"].sum() == 300 + len(labelled)


def answers_of(page, home, command, monkeypatch, is_moving):
    """Follow a page, perhaps moving the project and emptying the user's cache before each command."""
    home.mkdir()
    link = home / "current"  # for saving the page's files
    folders = [home / "0/project"]
    folders[0].mkdir(parents=True)
    link.symlink_to(folders[0])
    monkeypatch.chdir(link)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))

    def run(line):
        if is_moving:
            shutil.rmtree(home / "cache", ignore_errors=True)
            (home / str(len(folders))).mkdir()
            folders.append(folders[-1].rename(home / str(len(folders)) / f"moved {len(folders)}"))
            link.unlink()
            link.symlink_to(folders[-1])
            monkeypatch.chdir(link)
        printed = run_line(line + " --in-process" * line.startswith("longtail run"), command)
        for folder in folders:
            printed = printed.replace(f"{folder}/", "")
        return re.sub(r".*\b(?:s|min|minutes?|seconds?)\b.*", "", printed) if " plan " in line else printed

    printed = tutorials.follow(page, link, run)
    trials = {
        path.relative_to(link): path.read_bytes() for path in link.glob("runs/*/trials/*/scores.safetensors")
    }
    return printed, trials


@pytest.mark.parametrize("page", [MODEL_PAGE, with_tiny_network(STUDY_PAGE)], ids=["model", "study"])
@pytest.mark.usefixtures("hub_cache", "without_mlflow", "without_page")
def test_a_tutorial_gives_the_same_answers_in_a_project_that_keeps_moving(
    page, tmp_path, command, monkeypatch
):
    at_rest = answers_of(page, tmp_path / "rest", command, monkeypatch, is_moving=False)
    assert answers_of(page, tmp_path / "moves", command, monkeypatch, is_moving=True) == at_rest
    assert at_rest[1]


@pytest.mark.ray
@pytest.mark.usefixtures("on_ray", "without_mlflow")
def test_the_study_goes_as_its_tutorial_says_here_and_from_a_bucket(follow, command, monkeypatch):
    assert steady_lines(follow(with_tiny_network(STUDY_PAGE))) == steady_lines(STUDY_PAGE)

    bucket = StoragePath("s3://my-longtail")
    bucket.fs.mkdir("my-longtail")
    for file in Path("digits").glob("*/*"):
        if int(file.stem) < 200:  # enough for a part of the study, and the stand-in for S3 is slow
            (bucket / str(file)).write(file.read_bytes())
    monkeypatch.setattr("orchestrator.report.page.write_page", lambda results, tables: None)
    (job,) = re.findall(r"-- \\\n +longtail (.*)", STUDY_PAGE)
    smaller = {"seeds": [0], "split.test": 5, "split.val": 3}
    options = [f"--set={key}={value}" for key, value in smaller.items()]
    status, out, err = command(*shlex.split(job), "--only", "more_images", *options)
    assert status == 0, err
    assert "Report: s3://my-longtail/runs/study/report/index.html" in out
    study = orchestrator.load_study(
        "study.yaml", "s3://my-longtail/runs/study", {"collection": "s3://my-longtail/digits", **smaller}
    )
    assert {3, 10} <= set(orchestrator.results(study)["dataset.images"].dropna())


@pytest.mark.ray
@pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")
def test_the_demo_runs_its_study_and_then_uses_the_model(command, tmp_path):
    study_file = Path(write_demo(str(tmp_path / "demo")))
    study_file.write_text(with_tiny_network(study_file.read_text()))
    status, out, err = command("demo", "--workspace", tmp_path / "demo")
    assert status == 0, err
    assert out.index("Report:") < out.index("Exported")
    shown = re.findall(r"(\S+\.png) +\d +(\d) +\S+ +(\w+)", out)
    files = [tmp_path / "demo" / image for image, *_ in shown]
    predicted = orchestrator.predict(tmp_path / "demo/model", *files, triage=True)
    assert len(shown) == 10
    assert [list(row[1:]) for row in shown] == predicted[["predicted", "decision"]].to_numpy().tolist()
