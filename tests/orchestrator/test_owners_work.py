"""What a person has decided, copied or waited for is not lost, and does not come back, without their word."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.analysis.triage.counts import draw_sample
from search_spaces.errors import OutOfTime
from tests.orchestrator.owner import TINY_FIT, scene, write_scenes

pytestmark = pytest.mark.usefixtures("without_page", "in_own_folder")
QUICK = TINY_FIT | {"overrides": TINY_FIT["overrides"] | {"split.folds": 2}}


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corrections(file, *rows):
    Path(file).parent.mkdir(exist_ok=True)
    pd.DataFrame(rows, columns=["image", "label", "settles"][: len(rows[0]) if rows else 2]).to_csv(
        file, index=False
    )
    return file


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*.jpg")}


@pytest.fixture
def copied():
    files = [
        file
        for card in (0, 1)
        for file in write_scenes(Path(f"card{card}"), [2], card * 9, flat=True).iterdir()
    ]
    pd.DataFrame({"image": list(map(str, files)), "predicted": "fox", "decision": "accept"}).to_csv(
        "p.csv", index=False
    )
    orchestrator.tally("p.csv", "out", copy=True)
    return contents("out")


@pytest.mark.parametrize("mishap", ["wiped", "reused", "edited", "no longer predicted"])
def test_tally_gives_up_no_copy_that_may_be_the_only_one(copied, mishap):
    if mishap == "wiped":
        Path("card0/c0-0.jpg").unlink()
    elif mishap == "reused":
        scene(3, 3).save("card0/c0-0.jpg")
    elif mishap == "edited":
        scene(3, 3).save("out/by-class/fox/card0/c0-0.jpg")
    else:
        pd.read_csv("p.csv").query("image != 'card0/c0-0.jpg'").to_csv("p.csv", index=False)
        Path("card0/c0-0.jpg").unlink()
    before = contents("out")
    for how in ({"copy": True}, {"folders": True}):
        with pytest.raises(orchestrator.BadInput, match=r"c0-0\.jpg"):
            orchestrator.tally("p.csv", "out", **how)
        assert contents("out") == before


def test_tally_moves_the_copies_of_relabelled_and_of_filtered_images(copied):
    pd.read_csv("p.csv").query("image != 'card1/c0-9.jpg'").to_csv("p.csv", index=False)
    orchestrator.tally(
        "p.csv", "out", copy=True, corrections=corrections("c.csv", ("card0/c0-0.jpg", "hare"))
    )
    assert sorted(str(file.relative_to("out/by-class")) for file in contents("out")) == [
        "fox/card0/c0-1.jpg",
        "fox/card1/c0-10.jpg",
        "hare/card0/c0-0.jpg",
    ]


@pytest.mark.parametrize("place", ["project/c.csv", "downloads/c.csv"])
@pytest.mark.parametrize("change", ["copied", "moved", "from the parent"])
def test_fit_keeps_its_corrections_wherever_the_project_goes(tmp_path, monkeypatch, change, place):
    photos = write_scenes(tmp_path / "project/photos", [6, 6])
    added = write_scenes(tmp_path / "project/new", [0, 0, 4], flat=True).iterdir()
    file = corrections(tmp_path / place, (photos / "c0/c0-0.jpg", ""), *((image, "c2") for image in added))
    monkeypatch.chdir("project")
    first = orchestrator.fit("photos", "model", corrections=file, **QUICK)
    if change == "from the parent":
        monkeypatch.chdir(tmp_path)
        second = orchestrator.fit("project/photos", "project/model")
    else:
        (tmp_path / "archive").mkdir()
        (shutil.copytree if change == "copied" else shutil.move)(
            tmp_path / "project", tmp_path / "archive/other"
        )
        monkeypatch.chdir(tmp_path / "archive/other")
        second = orchestrator.fit("photos", "model")
    assert (second.images, second.classes, second.class_accuracy) == (15, 3, first.class_accuracy)


def test_decisions_that_are_undone_in_the_same_file_are_undone_and_the_next_round_adds_up():
    write_scenes(Path("photos"), [8, 8])
    dropped = [(f"c0/c0-{number}.jpg", "") for number in range(4)]

    def images_after(*rows):
        return orchestrator.fit("photos", "model", corrections=corrections("c.csv", *rows), **QUICK).images

    assert [images_after(*dropped[:3]), images_after(dropped[0]), images_after(dropped[3])] == [13, 15, 14]


def test_dropping_a_misfiled_copy_leaves_the_right_one(command):
    photos = write_scenes(Path("photos"), [4, 4])
    shutil.copy(photos / "c0/c0-0.jpg", photos / "c1/misfiled.jpg")
    shutil.copy(photos / "c0/c0-1.jpg", photos / "c0/twice.jpg")
    file = corrections("c.csv", ("c1/misfiled.jpg", ""), ("c0/twice.jpg", ""))
    _, out, err = command("check", photos, "--set", f"collection.corrections={file}", "--json")
    assert {row["image"] for row in json.loads(out)["excluded"]} == {
        "c1/misfiled.jpg",
        "c0/twice.jpg",
        "c0/c0-1.jpg",
    }
    assert "3 dropped" in err


@pytest.mark.slow
def test_a_fit_after_one_more_image_repeats_what_made_the_model_better(monkeypatch):
    photos = write_scenes(Path("photos"), [10, 10])
    monkeypatch.setattr("orchestrator.fitting.improving.order_of_steps", lambda _: ["finetune"])
    monkeypatch.setattr(
        "orchestrator.analysis.results.model_selection.ModelSelection._find_least_gain", lambda *_: -200
    )
    options = QUICK | {"overrides": QUICK["overrides"] | {"training.max_epochs": 1}}
    assert orchestrator.fit(photos, "model", minutes=10, **options).method == "finetune"
    weights = Path("model/model.safetensors").read_bytes()
    scene(1, 99).save(photos / "c1/new.jpg")
    with pytest.raises(OutOfTime, match="earlier model is left as it is"):
        orchestrator.fit(photos, "model", minutes=0)
    assert Path("model/model.safetensors").read_bytes() == weights
    again = orchestrator.fit(photos, "model")
    assert (again.method, again.images) == ("finetune", 21)
    assert orchestrator.fit(photos, "model", forget=True, **QUICK).method == "probe"


def many_predictions(classes):
    rows = pd.DataFrame({"image": [f"{number}.jpg" for number in range(600)], "decision": "accept"})
    rows = rows.assign(predicted=[f"c{number % classes}" for number in range(600)])
    rows.to_csv("p.csv", index=False)
    return rows.assign(sample=rows["image"], label=rows["predicted"])


@pytest.mark.parametrize("classes", [10, 150])
def test_only_decisions_from_the_review_page_are_a_sample(classes):
    rows = many_predictions(classes)

    def sampled(checked):
        checked[["image", "label"]].to_csv("c.csv", index=False)
        return orchestrator.tally("p.csv", "out", corrections="c.csv").sampled

    page = draw_sample(rows, 100)
    assert [sampled(rows.sample(150, random_state=seed)) for seed in range(5)] == [0] * 5
    assert [sampled(page[:count]) for count in (1, 5, 100)] == [1, 5, 100]
    assert sampled(page[np.arange(100) % 10 != 0]) == 90
    assert sampled(pd.concat([page, rows.sample(50, random_state=0)])) >= 100


def test_a_row_of_totals_is_no_image_and_a_misspelt_decision_is_refused():
    Path("p.csv").write_text("image,predicted,decision\n1.jpg,fox,accept\n2.jpg,fox,Accept\nTotal,2,\n")
    assert [(row["label"], row["images"]) for row in orchestrator.tally("p.csv", "out").counts] == [
        ("fox", 2)
    ]
    Path("p.csv").write_text("image,predicted,decision\n1.jpg,fox,accept\n2.jpg,fox,accept.\n")
    with pytest.raises(orchestrator.BadInput, match=r"2\.jpg is 'accept\.'"):
        orchestrator.tally("p.csv", "out")
