"""Memory and disk follow the images plus the classes, and the figures are those of the full scores."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import orchestrator
from storage.workspace.scores import FactoredScores, is_worth_factoring, sample_of_rows
from tests.orchestrator.owner import TINY_FIT, TINY_FLAGS, scene, write_scenes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_mlflow", "without_page")]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def factor_all_scores(monkeypatch):
    for module in ("trainables.backbones.classifier", "trainables.inference.forward"):
        monkeypatch.setattr(f"{module}.is_worth_factoring", lambda images, *_: images > 0)
    monkeypatch.setattr("storage.workspace.scores.SCORES_PER_BLOCK", 50)


def stored_arrays(workspace):
    return {name for file in Path(workspace).glob("trials/**/scores.safetensors") for name in load_file(file)}


def test_only_many_scores_are_factored_and_sampled():
    assert is_worth_factoring(87_000, 8142, 384)
    assert not is_worth_factoring(3000, 1000, 384)
    assert not is_worth_factoring(1_000_000, 100, 384)
    scores = FactoredScores(np.zeros((437_000, 1)), np.zeros((8142, 1)), np.zeros(8142))
    assert 1000 < len(set(sample_of_rows(scores))) < 3000
    assert sample_of_rows(np.zeros((5000, 100))).tolist() == list(range(5000))


def test_fit_gives_the_same_figures_from_factored_scores(images, monkeypatch):
    whole = asdict(orchestrator.fit(images, "whole", workspace="a", **TINY_FIT))
    factor_all_scores(monkeypatch)
    factored = asdict(orchestrator.fit(images, "factored", workspace="b", **TINY_FIT))
    assert "test.inputs" in stored_arrays("b") - stored_arrays("a")
    for key in ("class_accuracy", "class_accuracy_low", "rare_class_accuracy", "accepted_share"):
        assert factored[key] == pytest.approx(whole[key]), key
    for name in ("classes.csv", "results.csv"):
        tables = [pd.read_csv(f"{each}/report/{name}").filter(regex="^(?!.*seconds)") for each in "ab"]
        pd.testing.assert_frame_equal(*tables, atol=1e-3)
    decided = [orchestrator.predict(model, images, triage=True) for model in ("whole", "factored")]
    pd.testing.assert_frame_equal(*decided, atol=1e-3)


def test_studies_and_remedies_give_the_same_figures_from_factored_scores(study, run_here, monkeypatch):
    grid = {"method": ["finetune", "svm"], "remedy": ["none", "logit_adjust", "ncm"]}
    file = study({"a": {"grid": grid}}, dataset={"head_classes": 2})
    whole = run_here(orchestrator.load_study(file, "a")).results
    factor_all_scores(monkeypatch)
    factored = run_here(orchestrator.load_study(file, "b")).results
    assert "test" not in stored_arrays("b")
    pd.testing.assert_frame_equal(whole.filter(like="accuracy"), factored.filter(like="accuracy"))


def test_what_cannot_fit_is_refused_before_any_feature_is_computed(images, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.fitting.resources.free_memory", lambda: 10_000)
        status, _, err = command("fit", images, "-o", "model", "--workspace", "w", *TINY_FLAGS)
        assert (status, "MB of memory" in err) == (2, True)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr("orchestrator.fitting.resources.shutil.disk_usage", lambda path: usage)
    assert "MB of disk" in command("fit", images, "-o", "model", "--workspace", "w", *TINY_FLAGS)[2]
    assert not list(Path("w").glob("cache/features-*/*"))


def test_clean_lists_earlier_rounds_and_deletes_them_only_when_told(tmp_path, command):
    photos = write_scenes(tmp_path / "photos", [12, 10, 8])
    orchestrator.fit(photos, "model", workspace="w", **TINY_FIT)
    scene(2, 99).save(photos / "c2/new.jpg")
    fitted = orchestrator.fit(photos, "model", workspace="w", **TINY_FIT)
    for flags in ([], ["--earlier-trials", "--dry-run"]):
        assert "Kept: 6 trials of earlier runs" in command("clean", "--workspace", "w", *flags)[1]
    assert "Deleted 6 trials" in command("clean", "--workspace", "w", "--earlier-trials")[1]
    assert len(list(Path("w/trials").iterdir())) == 6
    assert json.loads(command("status", fitted.study, "--json")[1])["done"] == 1
