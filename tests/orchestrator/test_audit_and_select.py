"""`audit`, `select` and `review` as commands."""

import json
import shutil

import pandas as pd
import pytest
from PIL import Image, ImageOps

import orchestrator
from storage.fs.paths import StoragePath
from tests.orchestrator.owner import TINY_FIT, TINY_FLAGS, scene, write_scenes
from trainables.inference.features import FeatureExtractor

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_page")]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes(tmp_path / "photos", [20, 14, 8, 3])


def no_more_extraction(monkeypatch):
    monkeypatch.setattr(FeatureExtractor, "compute", lambda *_: pytest.fail("Features were extracted again."))


def test_audit_lists_wrong_labels_and_copies_and_fit_finds_the_same(photos, command, monkeypatch):
    (photos / "c0/c0-0.jpg").rename(photos / "c1/c0-0.jpg")
    scene(2, 0).save(photos / "c2/again.jpg", quality=85)
    shutil.copy(photos / "c0/c0-1.jpg", photos / "c3/same.jpg")
    status, out, err = command("audit", photos, "-o", photos / "audit", "--json", *TINY_FLAGS)
    assert status == 0, err
    assert (json.loads(out)["duplicates"], json.loads(out)["duplicates_with_two_labels"]) == (2, 1)
    assert json.loads(out)["estimated_wrong"] == 1
    labels = pd.read_csv(photos / "audit/labels.csv", dtype=str)
    assert labels.drop(columns="score").iloc[0].tolist() == ["c1/c0-0.jpg", "c1", "c0", "true"]
    assert pd.read_csv(photos / "audit/duplicates.csv", dtype=str).drop(
        columns="similarity"
    ).to_numpy().tolist() == [
        ["c0/c0-1.jpg", "c3/same.jpg", "false", "false"],
        ["c2/again.jpg", "c2/c2-0.jpg", "true", "false"],
    ]

    no_more_extraction(monkeypatch)
    fitted = orchestrator.fit(photos, "model", **TINY_FIT)
    assert (fitted.classes, fitted.flagged, fitted.duplicates) == (4, json.loads(out)["flagged"], 2)
    assert orchestrator.plan(fitted.study)["status"].tolist() == ["done"]
    (split,) = photos.parent.glob("runs/fit-photos/collections/*/split.csv")
    assert pd.read_csv(split, index_col="image")["fold"][["c2/again.jpg", "c2/c2-0.jpg"]].nunique() == 1


def test_the_page_does_not_suggest_the_flagged_label_of_a_copy(photos):
    scene(0, 0).save(photos / "c1/misfiled.jpg", quality=85)
    assert orchestrator.audit(photos, "audit", **TINY_FIT).duplicates_with_two_labels == 1
    assert "It is a copy of c1/misfiled.jpg" not in (photos.parent / "audit/index.html").read_text()


def test_audit_says_which_copies_cross_a_given_split(photos):
    write_scenes(photos.parent / "parts/train", [6, 6])
    write_scenes(photos.parent / "parts/test", [2, 2], first=10)
    scene(0, 0).resize((80, 60)).save("parts/test/c0/leak.jpg", quality=95)
    assert orchestrator.audit("parts", "audit", **TINY_FIT).duplicates_across_split == 1


def test_a_label_that_was_confirmed_is_not_flagged_again(photos):
    (photos / "c0/c0-0.jpg").rename(photos / "c1/c0-0.jpg")
    flagged = orchestrator.audit(photos, "audit", **TINY_FIT).flagged
    (photos.parent / "audit/corrections.csv").write_text("image,label\nc1/c0-0.jpg,c1\n")
    assert (
        orchestrator.audit(photos, "audit", corrections="audit/corrections.csv", **TINY_FIT).flagged
        == flagged - 1
    )
    assert (photos.parent / "audit/corrections.csv").exists()


def test_audit_replaces_only_what_it_wrote(photos, command):
    orchestrator.fit(photos, "model", **TINY_FIT)
    orchestrator.audit(photos, "audit", **TINY_FIT)
    (photos.parent / "audit/duplicates.csv").write_text("edited")
    assert "--force" in command("audit", photos, "-o", "audit", *TINY_FLAGS)[2]
    assert "another command's output" in command("audit", photos, "-o", "model", "--force", *TINY_FLAGS)[2]
    assert "one of the inputs" in command("audit", photos, "-o", photos, "--force", *TINY_FLAGS)[2]
    assert (photos.parent / "audit/duplicates.csv").read_text() == "edited"
    assert command("audit", photos, "-o", "audit", "--force", *TINY_FLAGS)[0] == 0


def test_select_passes_over_what_is_labelled_copied_or_in_a_burst(photos, command, monkeypatch):
    pile = write_scenes(photos.parent / "pile", [3, 3, 3, 3], first=100, flat=True)
    shutil.copy(photos / "c3/c3-0.jpg", pile / "labelled.jpg")
    scene(3, 1).save(pile / "labelled-again.jpg", quality=90)
    shutil.copy(pile / "c3-100.jpg", pile / "c3-100-same.jpg")
    ImageOps.mirror(scene(3, 101)).save(pile / "c3-101-mirrored.jpg", quality=95)
    (pile / "broken.jpg").write_text("no image")
    for second in range(3):
        exif = Image.Exif()
        exif[306] = f"2024:05:01 10:00:0{second}"
        scene(2, 200 + second).save(pile / f"c2-burst-{second}.jpg", exif=exif, quality=95)
    orchestrator.fit(photos, "model", **TINY_FIT)
    status, out, err = command("select", "model", pile, "-n", 50, "-o", "next", "--json")
    assert status == 0, err
    selected = pd.read_csv("next/selected.csv")
    things = selected["image"].str.extract(r"/(c\d-(?:\d+|burst))")[0]
    assert things.notna().all()
    assert things.is_unique
    assert (
        json.loads(out)["selected"],
        json.loads(out)["already_labelled"],
        json.loads(out)["unreadable"],
    ) == (13, 1, 1)
    assert selected["predicted"][0] == "c3"

    no_more_extraction(monkeypatch)
    selected[:3].assign(label=["c3", "", "c3"]).to_csv("round.csv")
    orchestrator.fit(photos, "model", corrections="round.csv", **TINY_FIT)
    orchestrator.select("model", pile, n=50, output="next")
    assert not set(pd.read_csv("next/selected.csv")["image"]) & set(selected["image"][:3])


@pytest.mark.parametrize("method", ["finetune", "svm"])
def test_select_and_stored_features_serve_any_export(study, run_here, command, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    pile = write_scenes(tmp_path / "pile", [4] * 4, flat=True)
    file = study({"a": {"method": method}})
    run_here(file)
    command("export", file, "a", "-o", "model")
    direct = orchestrator.predict("model", pile)
    pd.testing.assert_frame_equal(
        orchestrator.predict("model", pile, workspace="runs/study"), direct, atol=1e-4
    )
    StoragePath(str(tmp_path / "runs")).remove()
    assert orchestrator.select("model", pile, n=3, output="next").selected == 3


def test_review_needs_decisions_and_finds_the_images_again(photos, command, tmp_path):
    pile = write_scenes(tmp_path / "far/away/in/here", [2, 2, 2, 2, 2, 2], first=100, flat=True)
    orchestrator.fit(photos, "model", **TINY_FIT)
    command("predict", "model", pile, "-o", "plain.csv")
    assert "--triage" in command("review", "plain.csv", "-o", "page")[2]
    command("predict", "model", pile, "--triage", "-o", "triaged.csv")
    doubtful = (pd.read_csv("triaged.csv")["decision"] != "accept").sum()
    assert orchestrator.review("triaged.csv", "page").to_review == doubtful > 0
    pictures = [file for file in tmp_path.glob("page/pictures/*") if "example" not in file.name]
    assert len(pictures) == len(pd.read_csv("page/to-review.csv")) >= doubtful
    shutil.copy("triaged.csv", "moved.csv")
    assert command("review", "moved.csv", "-o", "page")[0] == 0
    pile = pile.rename(tmp_path / "elsewhere")
    assert "--images" in command("review", "moved.csv", "-o", "page")[2]
    assert command("review", "moved.csv", "-o", "page", "--images", pile)[0] == 0
