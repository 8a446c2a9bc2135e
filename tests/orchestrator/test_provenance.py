"""Answers depend on the files that a user can see and copy, and not on their cache or the current folder."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.analysis.triage.counts import draw_sample
from search_spaces.related.named import grouping_of
from tests.orchestrator.owner import TINY_FIT, write_scenes

NEW_IMAGES = 120


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A project with a model that promises 99%, and a table of new images in bursts of five."""
    project = tmp_path_factory.mktemp("fitted")
    write_scenes(project / "photos", [130, 130])
    files = sorted(write_scenes(project / "new", [NEW_IMAGES // 2] * 2, first=1000, flat=True).iterdir())
    rows = [(file.name, file.name[:2], f"burst-{number // 5}") for number, file in enumerate(files)]
    pd.DataFrame(rows, columns=["image", "label", "sequence_id"]).to_csv(project / "new/all.csv", index=False)
    options = TINY_FIT | {"overrides": TINY_FIT["overrides"] | {"trust.accept": 99}}
    orchestrator.fit(project / "photos", project / "model", workspace=project / "elsewhere", **options)
    return project


@pytest.fixture
def project(fitted, tmp_path, monkeypatch, command):
    """A copy of it, with predictions that were made under another home folder."""
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "project"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first-home"))
    assert command("predict", "model", "new/all.csv", "--triage", "-o", "p.csv")[0] == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second-home"))
    return tmp_path / "project"


def test_a_copy_of_the_predictions_keeps_its_promise_and_its_events(project, tmp_path):
    rows = pd.read_csv("p.csv", keep_default_na=False)
    assert set(rows["promise"]) == {99}
    assert set(rows["decision"]) == {"accept"}  # though all their scores lie within a hair of one another
    rows = pd.concat(
        [rows.assign(image=f"{copy}/" + rows["image"], event=rows["event"] + str(copy)) for copy in range(9)]
    )
    rows.assign(decision="review", held_back="true").to_csv(tmp_path / "copy.csv", index=False)
    checked = draw_sample(rows.assign(sample=rows["image"]), 400).reset_index(drop=True)
    checked["label"] = checked["predicted"].mask(checked.index % 40 == 0, "other")
    checked[["image", "label"]].to_csv("c.csv", index=False)
    tally = orchestrator.tally(tmp_path / "copy.csv", "out", corrections="c.csv")
    assert 95 < tally.precision < 99
    assert tally.by_model == 0
    assert all(row["events"] for row in tally.counts)


@pytest.mark.parametrize(
    "made_from", ["p.csv", "page/to-review.csv", "final/labels.csv", "chosen/selected.csv"]
)
def test_added_images_keep_their_bursts_without_a_cache_or_a_workspace(project, command, made_from):
    orchestrator.review("p.csv", "page", sample=NEW_IMAGES)
    orchestrator.tally("p.csv", "final")
    orchestrator.select("model", "new/all.csv", n=30, output="chosen")
    rows = pd.read_csv(made_from, keep_default_na=False)
    names = rows["image"].map(lambda image: Path(image).name)
    rows.assign(image=f"{project}/new/" + names, label=names.str[:2]).to_csv("c.csv", index=False)
    shutil.rmtree("elsewhere")
    assert (
        command("split", "photos", "-o", "s.csv", "--folds", 5, "--set", "collection.corrections=c.csv")[0]
        == 0
    )
    added = pd.read_csv("s.csv").set_index("image").loc[f"{project}/new/" + names]
    bursts = pd.read_csv("new/all.csv").set_index("image")["sequence_id"][names].to_numpy()
    assert added["fold"].groupby(bursts).nunique().max() == 1 < added["fold"].nunique()


def test_a_model_finds_its_workspace_from_any_folder(project, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    orchestrator.select(project / "model", project / "new/all.csv", n=5, output="page")
    assert list(Path("page/pictures").glob("*example*"))
    fitted = orchestrator.fit(project / "photos", project / "model")
    assert Path(fitted.study) == project / "elsewhere/study.yaml"
    assert not Path("runs").exists()


def test_evaluate_counts_a_burst_as_one_group(project, command):
    def lower_end(table):
        table.to_csv("new/some.csv", index=False)
        checked = json.loads(command("evaluate", "model", "new/some.csv", "--triage", "--json")[1])
        return checked["triage"]["overall"]["precision_low"]

    table = pd.read_csv("new/all.csv")
    six = table[table["sequence_id"].isin([f"burst-{number}" for number in (0, 1, 2, 20, 21, 22)])]
    assert lower_end(six) == lower_end(six.rename(columns={"sequence_id": "group"})) < 60
    assert lower_end(six[["image", "label"]]) > 80


@pytest.mark.parametrize("header", ["parasite_id", "allocation", "composite", "website", "relocation_batch"])
def test_a_word_that_only_contains_a_site_is_none(header):
    assert grouping_of(header).holds_for == f"new values of {header}"


@pytest.mark.parametrize(
    "header", ["site", "locationID", "Camera Name", "trapsite", "station folders", "STATIONID"]
)
def test_sites_are_still_sites(header):
    assert grouping_of(header).holds_for == "new sites"
