"""Verdicts and triage: on simulated scores, and through the commands."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.analysis.results.cell_results import count_that_halves
from orchestrator.analysis.triage.thresholds import Promise
from orchestrator.analysis.triage.trust import RELIABLE, UNDECIDED, UNRELIABLE, judge_classes
from search_spaces.config.study import Trust
from storage.runtime import HigherRank, Triage
from storage.tracking.store import import_mlflow
from tests.orchestrator.owner import TINY_FIT, write_scenes
from tests.orchestrator.simulated_piles import COUNTS, FREQUENCIES, simulate, thresholds_for


def fitted_triage(rng, **options):
    ranks = [HigherRank(name="genus", taxa=tuple(f"g{index // 2}" for index in range(len(COUNTS))))]
    return Triage(thresholds_for(*simulate(rng, COUNTS), COUNTS, ranks=ranks), **options)


def decided(triage, scores):
    images = triage.apply(scores)
    return np.array([image.order[0] for image in images]), np.array(
        [image.decision == "accept" for image in images]
    )


def a_line_of_good_parts(rng, counts):
    """Half of the defects look good. A model that has learnt the frequencies calls all of those good."""
    targets = np.repeat(np.arange(len(counts)), counts)
    scores = rng.normal(size=(len(targets), len(counts)))
    scores[np.arange(len(targets)), targets] += np.where(targets == 0, 4, rng.uniform(0, 6, len(targets)))
    scores[:, 0] += 2
    return scores, targets


@pytest.mark.parametrize("escape", [0.05, 0.02])
def test_on_a_line_that_is_99_percent_good_few_defects_escape(escape):
    rng = np.random.default_rng(0)
    counts = np.array([19_800, 100, 60, 40])
    escaped = []
    accepted = []
    for _ in range(5):
        triage = Triage(thresholds_for(*a_line_of_good_parts(rng, counts), counts, Promise(0.95, escape)))
        scores, targets = a_line_of_good_parts(rng, [1000] * 4)
        predicted, is_accepted = decided(triage, scores)
        escaped.append((is_accepted & (predicted != targets)).mean())
        accepted.append(is_accepted[targets == 0].mean())
    assert max(escaped) <= escape
    assert np.mean(accepted) > 0.2


def test_a_weak_model_keeps_its_promise_or_accepts_nothing():
    rng = np.random.default_rng(1)
    hits = []
    for _ in range(12):
        triage = Triage(thresholds_for(*simulate(rng, COUNTS // 3, strength=1.2), COUNTS // 3))
        scores, targets = simulate(rng, COUNTS, strength=1.2)
        predicted, is_accepted = decided(triage, scores)
        hits += (predicted == targets)[is_accepted].tolist()
    assert np.mean(hits or [True]) >= 0.93


def test_classes_that_were_not_measured_are_rivals_and_are_never_accepted():
    """At a new site, the model does not recognise the six classes that it saw at only one."""
    rng = np.random.default_rng(0)
    counts = np.full(20, 60)
    scores, targets = simulate(rng, counts)
    thresholds = thresholds_for(scores[targets < 14], targets[targets < 14], counts)
    scores, targets = simulate(rng, 5 * counts)
    scores[targets >= 14, targets[targets >= 14]] -= 4
    scores[targets >= 14, targets[targets >= 14] - 14] += 2
    predicted, is_accepted = decided(Triage(thresholds), scores)
    assert thresholds.accept_from[14:] == (None,) * 6
    assert (predicted == targets)[is_accepted].mean() >= 0.93


def share_accepted(thresholds, scores):
    return decided(Triage(thresholds), scores)[1].mean()


def test_a_stricter_promise_never_accepts_more():
    rng = np.random.default_rng(2)
    for strength in (1.5, 2, 3):
        scores, targets = simulate(rng, COUNTS // 2, strength)
        accepted = [
            decided(Triage(thresholds_for(scores, targets, COUNTS // 2, Promise(precision, 0.05))), scores)[1]
            for precision in (0.8, 0.9, 0.94, 0.95, 0.96, 0.99)
        ]
        assert accepted[0].sum() > accepted[-1].sum()
        assert all((stricter <= looser).all() for looser, stricter in itertools.pairwise(accepted))


def plain_scores(rng, counts):
    targets = np.repeat(np.arange(len(counts)), counts)
    return rng.normal(size=(len(targets), len(counts))) + 6 * np.eye(len(counts))[targets], targets


def test_a_wrong_label_in_a_class_of_three_vetoes_nothing():
    counts = np.array([200, 200, 200, 3])
    scores, targets = plain_scores(np.random.default_rng(0), counts)
    scores[-1] = [12, 0, 0, 0]
    assert share_accepted(thresholds_for(scores, targets, counts), scores) > 0.9


def test_a_class_that_is_sure_and_wrong_is_withdrawn_alone():
    counts = np.full(5, 200)
    scores, targets = plain_scores(np.random.default_rng(0), counts)
    scores[200:350] = scores[200:350, [1, 0, 2, 3, 4]]
    predicted, is_accepted = decided(Triage(thresholds_for(scores, targets, counts)), scores)
    assert (predicted == targets)[is_accepted].mean() >= 0.95
    assert is_accepted[targets > 1].mean() > 0.85


def test_a_class_of_119_among_those_of_120_is_not_rare():
    assert count_that_halves(np.array([119, 120, 120])) < 119
    assert count_that_halves(np.array([2, 5, 9, 40, 80, 120])) == 9


def test_no_runner_up_is_likelier_than_the_prediction():
    rng = np.random.default_rng(0)
    scores, _ = simulate(rng, COUNTS, strength=1)
    images = fitted_triage(rng).apply(scores)
    assert [image.order[0] for image in images] == scores.argmax(axis=1).tolist()
    assert all((np.diff(image.probabilities[image.order]) <= 0).all() for image in images)


def test_the_promises_hold_on_new_images():
    rng = np.random.default_rng(0)
    measured = []
    for _ in range(5):
        scores, targets = simulate(rng, 2 * COUNTS)
        images = pd.DataFrame(fitted_triage(rng).apply(scores)).assign(target=targets)
        accepted = images[images["decision"] == "accept"]
        ranked = images[images["rank"] == "genus"]
        assert set(ranked["decision"]) == {"review"}
        measured.append(
            {
                "precision": (accepted["order"].str[0] == accepted["target"]).mean(),
                "accepted": len(accepted) / len(images),
                "unknown": (images["decision"] == "unknown").mean(),
                "covered": np.mean([row.target in row.candidates for row in images.itertuples()]),
                "genus": (ranked["taxon"] == "g" + (ranked["target"] // 2).astype(str)).mean(),
            }
        )
    means = pd.DataFrame(measured).mean()
    assert means["precision"] >= 0.945
    assert means["accepted"] > 0.6
    assert means["unknown"] == pytest.approx(0.05, abs=0.01)
    assert means["covered"] == pytest.approx(0.9, abs=0.02)
    assert means["genus"] >= 0.93


def test_an_image_of_no_class_is_seldom_accepted():
    rng = np.random.default_rng(0)
    decisions = [image.decision for image in fitted_triage(rng).apply(rng.normal(size=(500, len(COUNTS))))]
    assert decisions.count("unknown") > 400
    assert decisions.count("accept") < 25


def test_other_frequencies_follow_bayes_and_a_list_rules_classes_out():
    scores = np.zeros((1, len(COUNTS)))
    scores[0, :2] = 4
    (usual,) = fitted_triage(np.random.default_rng(0), frequencies=FREQUENCIES).apply(scores)
    (shifted,) = fitted_triage(
        np.random.default_rng(0), frequencies=FREQUENCIES * ([1, 10] + [1] * 18)
    ).apply(scores)
    (listed,) = fitted_triage(np.random.default_rng(0), allowed=np.arange(20) > 0).apply(scores)
    odds = [image.probabilities[1] / image.probabilities[0] for image in (usual, shifted)]
    assert odds[1] == pytest.approx(10 * odds[0])
    assert (usual.decision, listed.decision) == ("review", "accept")
    assert listed.order[0] == listed.candidates[0] == 1


@pytest.mark.parametrize("group_size", [1, 4])
def test_at_most_one_verdict_in_twenty_is_wrong(group_size):
    rng = np.random.default_rng(0)
    given = wrong = 0
    for _ in range(12):
        groups = np.geomspace(150, 3, 40).astype(int)
        recalls = rng.uniform(0.55, 1, 40)
        targets = np.repeat(np.arange(40), groups * group_size)
        group_of_image = np.arange(len(targets)) // group_size
        # Half of the images share their group's luck. A mistake goes to the next class.
        luck = np.where(
            rng.random(len(targets)) < 0.5, rng.random(groups.sum())[group_of_image], rng.random(len(targets))
        )
        predicted = (targets + (luck > recalls[targets])) % 40
        table = judge_classes(targets, predicted, group_of_image, groups, Trust())
        hits = groups * recalls
        for name, truth in (("recall", recalls), ("precision", hits / (hits + np.roll(groups - hits, 1)))):
            verdicts = table[f"{name}_verdict"]
            given += (verdicts != UNDECIDED).sum()
            wrong += (verdicts == np.where(truth >= 0.8, UNRELIABLE, RELIABLE)).sum()
    assert given > 200
    assert wrong <= 0.05 * given


def test_a_perfect_models_recall_is_reliable_and_short_evidence_is_counted():
    targets = np.repeat(np.arange(100), [30] * 99 + [5])
    table = judge_classes(targets, targets, np.arange(len(targets)), np.geomspace(1000, 30, 100), Trust())
    assert table["recall_verdict"].tolist() == [RELIABLE] * 99 + [UNDECIDED]
    few = np.repeat([0, 1], 5)
    # 0.8 to the power of 17 is the first under 2.5%.
    assert judge_classes(few, few, np.arange(10), np.ones(2), Trust())["images_to_settle"].tolist() == [
        12,
        12,
    ]


@pytest.fixture
def model(tmp_path, monkeypatch, without_page):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "photos", [40, 30, 20, 10])
    write_scenes(tmp_path / "new", [6, 6, 6, 6, 2], first=100)
    (tmp_path / "ranks.csv").write_text("label,genus\nc0,a\nc1,a\nc2,b\nc3,b\n")
    overrides = TINY_FIT["overrides"] | {"collection.taxonomy": "ranks.csv"}
    orchestrator.fit("photos", "model", model="test_resnet", overrides=overrides)
    return tmp_path / "model"


def test_predict_evaluate_and_mlflow_agree(model, command):
    table = orchestrator.predict(model, "new", triage=True, top=1)
    assert list(table.columns[3:]) == ["decision", "candidates", "rank", "taxon", "promise"]
    known = table[~table["image"].str.startswith("c4")]
    assert (known["decision"] == "accept").mean() > 0.5
    checked = json.loads(command("evaluate", model, "new", "--triage", "--json")[1])["triage"]
    assert (checked["verdict"], checked["images"], checked["other_images"]) == ("kept", 24, 2)
    assert checked["as_given"]["accepted"] == pytest.approx(100 * (known["decision"] == "accept").mean())
    assert "is kept" in command("evaluate", model, "new", "--triage")[1]

    loaded = import_mlflow().pyfunc.load_model(str(model))
    served = loaded.predict([Path("new", image) for image in table["image"]], params={"triage": True})
    assert (
        served[["decision", "candidates"]].to_numpy().tolist()
        == table[["decision", "candidates"]].to_numpy().tolist()
    )
    assert "need no look" in (model / "README.md").read_text()
    assert {"recall_verdict", "precision_verdict", "accept_from", "accepted_share"} <= set(
        pd.read_csv("runs/fit-photos/report/classes.csv")
    )


def test_a_pile_that_is_unlike_the_collection_is_held_back(model, command):
    write_scenes(Path("odd"), [8, 8, 0, 0, 30], first=100)
    _, _, err = command("predict", model, "odd", "--triage", "-o", "odd.csv")
    table = pd.read_csv("odd.csv")
    checked = json.loads(command("evaluate", model, "odd", "--triage", "--json")[1])["triage"]
    assert "accept" not in set(table["decision"])
    assert f"The {table['held_back'].sum()} that it would have accepted" in " ".join(err.split())
    assert checked["held_back"]
    assert checked["overall"]["accepted"] == pytest.approx(100 * table["held_back"].mean())


def test_lists_of_classes_and_frequencies_as_users_save_them(model, command):
    Path("region.txt").write_bytes("\ufeffc1\r\n\r\n c2 \r\nunicorn\r\n".encode())
    Path("counts.csv").write_text("Species;Count\nc1;3\nc2;0.5\n")
    for option in ({"classes": "region.txt"}, {"frequencies": "counts.csv"}):
        assert set(orchestrator.predict(model, "new", **option)["predicted"]) == {"c1", "c2"}
    Path("counts.csv").write_text("label,frequency\nc1,many\n")
    assert "'many'" in command("predict", model, "new", "--frequencies", "counts.csv")[2]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["finetune", "svm"])
def test_a_study_with_validation_images_exports_thresholds(
    study, run_here, command, images, tmp_path, method
):
    experiment = {"method": method} | ({"training": {"max_epochs": 12}} if method == "finetune" else {})
    file = study({"a": experiment}, split={"test": 1, "val": 6}, trust={"accept": 70, "escape": 30})
    run_here(file)
    command("export", file, "a", "-o", tmp_path / "model")
    decided = orchestrator.predict(tmp_path / "model", images, triage=True)
    accepted = decided[decided["decision"] == "accept"]
    is_right = decided["image"].str[:2] == decided["predicted"]
    assert 0 < len(accepted) < len(decided)
    assert is_right[accepted.index].mean() > is_right.mean()


def test_an_older_export_says_how_to_get_thresholds_and_that_works(command, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "old")
    status, _, err = command("predict", old / "model", old / "photos", "--triage")
    assert status == 2
    assert "Export an older model again" in err
    assert command("export", old / "study.yaml", "tuned", "-o", old / "model")[0] == 0
    assert command("predict", old / "model", old / "photos", "--triage")[0] == 0
