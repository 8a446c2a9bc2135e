"""`tally`, on files of predictions that the tests write themselves."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.analysis.triage.counts import draw_sample, in_random_order
from tests.orchestrator.owner import scene
from tests.orchestrator.simulated_piles import shifted_pile


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_reviewed(pile, sample=100):
    """The rows that `review` shows."""
    pile = pile.assign(sample=pile["image"])
    is_sure = (pile["decision"] == "accept") | pile.get("held_back", False)
    return pd.concat([draw_sample(pile[is_sure], sample), in_random_order(pile[~is_sure])])


def tallied(pile, checked, **options):
    pile.drop(columns="truth").to_csv("p.csv", index=False)
    pd.DataFrame({"image": "/piles/may/" + checked["image"], "label": checked["truth"]}).to_csv(
        "c.csv", index=False
    )
    return orchestrator.tally("p.csv", "out", corrections="c.csv", **options)


def plain_pile(images, wrong_every=10**9, **columns):
    numbers = np.arange(1, images + 1)
    truth = np.where(numbers % wrong_every == 0, "hare", "fox")
    return pd.DataFrame(
        {"image": [f"{n}.jpg" for n in numbers], "predicted": "fox", "decision": "accept", "truth": truth}
    ).assign(**columns)


@pytest.mark.slow
def test_intervals_hold_the_true_counts_under_changed_frequencies_and_a_new_class():
    held = []
    for seed in range(20):
        pile = shifted_pile(np.random.default_rng(seed))
        counts = pd.DataFrame(tallied(pile, as_reviewed(pile)).counts).set_index("label")
        truth = pile["truth"].value_counts()
        held.append(truth.between(counts["estimate_low"][truth.index], counts["estimate_high"][truth.index]))
    assert pd.concat(held).mean() >= 0.93
    assert pd.concat(held)["new"].mean() >= 0.85


@pytest.mark.slow
def test_intervals_hold_though_the_sample_shows_hardly_a_mistake():
    held = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        predicted = rng.integers(10, size=2000)
        truth = (predicted + (rng.random(2000) < 0.01) * rng.integers(1, 10, size=2000)) % 10
        pile = plain_pile(2000, predicted=[f"c{n}" for n in predicted], truth=[f"c{n}" for n in truth])
        counts = pd.DataFrame(tallied(pile, as_reviewed(pile)).counts).set_index("label")
        true_counts = pile["truth"].value_counts()[counts.index]
        held.append(true_counts.between(counts["estimate_low"], counts["estimate_high"]))
        assert (counts["estimate_low"] < counts["estimate_high"]).all()
    assert pd.concat(held).mean() >= 0.95


def test_each_image_has_its_label_and_who_decided_it():
    pile = plain_pile(4).assign(
        decision=["accept", "review", "review", "unknown"], truth=["fox", "hare", "fox", ""]
    )
    tallied(pile, pile.iloc[[1, 3]])
    assert pd.read_csv("out/labels.csv").fillna("").to_numpy().tolist() == [
        ["1.jpg", "fox", "model"],
        ["2.jpg", "hare", "person"],
        ["3.jpg", "", "nobody"],
        ["4.jpg", "", "person"],
    ]


def test_the_estimate_is_the_model_s_count_as_the_sample_corrects_it():
    pile = plain_pile(1000, wrong_every=20)
    checked = as_reviewed(pile)
    tally = tallied(pile, checked)
    hares = (checked["truth"] == "hare").sum()
    assert (tally.precision, tally.sampled) == (pytest.approx(100 - hares), 100)
    assert {row["label"]: row["estimate"] for row in tally.counts} == {
        "fox": 1000 - 10 * hares,
        "hare": 10 * hares,
    }


def test_mistakes_that_a_person_picked_out_are_no_sample():
    pile = plain_pile(1000, wrong_every=100)
    tally = tallied(pile, pile[pile["truth"] == "hare"])
    assert (tally.precision, tally.by_model, tally.by_person) == (None, 990, 10)


def test_frames_of_one_burst_are_one_observation_and_one_event():
    apart = plain_pile(1000)
    together = apart.assign(burst=np.arange(1000) // 100)
    one, other = (tallied(pile, as_reviewed(pile)) for pile in (apart, together))
    assert other.precision_low < 75 < 95 < one.precision_low
    assert other.counts[0]["events"] == 10
    assert "events" not in one.counts[0]


@pytest.mark.parametrize(("wrong_every", "sample", "by_model"), [(500, 100, 900), (500, 10, 0), (5, 100, 0)])
def test_held_back_predictions_are_accepted_if_the_sample_bears_the_model_out(wrong_every, sample, by_model):
    pile = plain_pile(1000, wrong_every, decision="review", held_back=True)
    assert tallied(pile, as_reviewed(pile, sample)).by_model == by_model


def test_a_sample_that_breaks_the_promise_withholds_the_classes_at_fault():
    owls = plain_pile(200).assign(image=lambda pile: "o" + pile["image"], predicted="owl", truth="owl")
    pile = pd.concat([plain_pile(800, wrong_every=3), owls], ignore_index=True)
    tallied(pile, as_reviewed(pile))
    assert set(pd.read_csv("out/labels.csv").query("decided_by == 'model'")["label"]) == {"owl"}


def test_corrections_of_another_pile_are_refused():
    with pytest.raises(orchestrator.BadInput, match="names none of the predicted images"):
        tallied(plain_pile(3), plain_pile(3).assign(image="other.jpg"))


@pytest.fixture
def pile_on_disk():
    pile = plain_pile(3).assign(truth=["../fox", "Hare", "hare"])
    for number, image in enumerate(pile["image"]):
        tags = scene(0, 0).getexif()
        tags[306] = f"2024:05:01 10:{5 * (number // 2):02}:0{number}"
        scene(0, number).save(image, exif=tags)
    return pile


@pytest.mark.parametrize("copy", [False, True])
def test_folders_follow_the_labels_and_stay_inside(pile_on_disk, copy):
    tallied(pile_on_disk, pile_on_disk, folders=True, copy=copy)
    first = sorted(path.parent.name[:5] for path in Path("out/by-class").glob("*/*.jpg"))
    Path("out/by-class/mine.txt").write_text("mine")
    tallied(pile_on_disk, pile_on_disk[:0], folders=True, copy=copy)
    assert first == ["Hare-", "_._fo", "hare-"]
    assert sorted(path.name for path in Path("out/by-class").glob("[!.]*")) == ["fox", "mine.txt"]
    assert Path("out/by-class/fox/2.jpg").is_symlink() != copy
    assert Path("out/by-class/fox/2.jpg").read_bytes() == Path("2.jpg").read_bytes()


def test_camera_trap_formats_say_who_decided(pile_on_disk):
    pile = pile_on_disk.assign(decision=["accept", "review", "review"])
    tally = tallied(pile, pile[1:2], output_format="camtrap-dp")
    observations = pd.read_csv("out/observations.csv", na_filter=False)
    tallied(pile, pile[1:2], output_format="megadetector")
    detections = [
        image["detections"][0] for image in json.loads(Path("out/labels.json").read_text())["images"]
    ]
    assert observations[
        ["observationType", "scientificName", "classificationMethod"]
    ].to_numpy().tolist() == [
        ["animal", "fox", "machine"],
        ["animal", "Hare", "human"],
        ["unclassified", "", "machine"],
    ]
    assert observations["eventID"].factorize()[0].tolist() == [0, 0, 1]
    assert [detection["decided_by"] for detection in detections] == ["model", "person", "nobody"]
    assert {row["label"]: row["events"] for row in tally.counts} == {"fox": 1, "Hare": 1}


def test_review_shows_the_sample_that_tally_takes_and_nothing_twice(pile_on_disk):
    pile_on_disk.assign(decision=["accept", "accept", "review"]).to_csv("p.csv", index=False)
    assert orchestrator.review("p.csv", "page", sample=1).shown == 2
    pd.read_csv("page/to-review.csv").assign(label="")[["image", "label"]].to_csv("c.csv", index=False)
    assert orchestrator.tally("p.csv", "out", corrections="c.csv").sampled == 1
    assert orchestrator.review("p.csv", "page", sample=2, corrections="c.csv").shown == 1
