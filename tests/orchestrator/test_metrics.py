"""Metrics besides accuracy, selection by them, and further test sets."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import calibration, metrics

import orchestrator
from orchestrator.analysis.statistics.intervals import HeldOutGroups
from search_spaces.errors import BadInput
from storage.workspace.layout import Workspace
from tests.support import picture
from trainables.named_metrics import Predictions

SKEWED = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 12, "tail_images": 2}
CODE = """import torch


def margin(scores, targets, counts):
    assert counts.tolist() and len(counts) == scores.shape[1]
    return scores.gather(1, targets[:, None]).mean()
"""
MARGIN = {"margin": {"use": "m.py:margin"}}


@pytest.fixture(autouse=True)
def code(tmp_path):
    (tmp_path / "m.py").write_text(CODE)


def finishing_times(tmp_path):
    return {
        name: result.finished
        for name, result in Workspace.open(str(tmp_path / "runs/study")).results().items()
    }


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 12), st.integers(1, 300))
def test_the_built_in_metrics_are_scikit_learns(seed, classes, images):
    rng = np.random.default_rng(seed)
    targets = rng.integers(rng.integers(1, classes + 1), size=images)
    scores = (rng.normal(size=(images, classes)) + 2 * np.eye(classes)[targets]).astype(np.float32)
    probabilities = torch.tensor(scores).double().softmax(dim=1).numpy()
    is_right, confidence = scores.argmax(axis=1) == targets, probabilities.max(axis=1)
    right, sure = calibration.calibration_curve(is_right, confidence, n_bins=15, pos_label=True)
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    ours = Predictions.of(scores, targets)
    assert ours.value("macro_f1") == pytest.approx(
        100 * metrics.f1_score(targets, ours.predicted, average="macro")
    )
    assert ours.value("nll") == pytest.approx(
        metrics.log_loss(targets, probabilities, labels=range(classes)), abs=1e-5
    )
    assert ours.value("ece") == pytest.approx(
        100 * np.abs(right - sure) @ sizes[sizes > 0] / images, abs=1e-3
    )


def test_the_jackknife_gives_an_accuracy_the_error_that_its_formula_does():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"group": np.repeat(np.arange(40), 5).astype(str), "image": ""})
    correct = {seed: rng.random(200) < np.repeat(np.linspace(0.2, 1, 40), 5) for seed in range(3)}
    groups, rows = HeldOutGroups(table, np.ones(200, bool)), np.arange(200)
    exact = groups.accuracy(rows, correct, np.ones(200))
    measures = {seed: lambda some, right=right: 100 * right[some].mean() for seed, right in correct.items()}
    general = groups.statistic(rows, measures)
    assert (general.value, general.standard_error) == pytest.approx((exact.value, exact.standard_error))


def test_a_metric_is_added_to_a_finished_study_without_training(study, run_here, tmp_path, command):
    experiments = {"a": {"grid": {"method": ["finetune", "svm"]}}}
    run_here(study(experiments, dataset=SKEWED, seeds=[0, 1]))
    before = finishing_times(tmp_path)
    file = study(experiments, dataset=SKEWED, seeds=[0, 1], metrics=MARGIN)
    for results in (orchestrator.results(file), run_here(file).results):
        for row in results.itertuples():
            scores = orchestrator.scores(file, row.trial)
            labels = scores.index.get_level_values("label")
            assert row.margin == pytest.approx(
                np.mean(scores.to_numpy()[labels.to_numpy()[:, None] == scores.columns.to_numpy()]), abs=1e-5
            )
            assert row.macro_f1 == pytest.approx(
                100 * metrics.f1_score(labels, scores.idxmax(axis=1), average="macro")
            )
    assert finishing_times(tmp_path) == before

    table = orchestrator.table(file, rows="method", metrics="margin,nll", baseline="svm").set_index("method")
    change = table.loc["finetune"]
    assert change["margin_difference"] == pytest.approx(change["margin"] - table.loc["svm", "margin"])
    assert change["nll_difference_low"] < change["nll_difference"] < change["nll_difference_high"]
    assert "On a scale of its own: margin." in command("table", file)[1]


@pytest.mark.parametrize(
    ("select_by", "column", "best"),
    [
        ("val_loss", "val_loss", min),
        ("ece", "val_ece", min),
        ("margin", "val_margin", min),
        ("tail_accuracy", "val_tail_accuracy", max),
    ],
)
def test_any_metric_selects_epochs_penalties_and_candidates(
    study, run_here, tmp_path, select_by, column, best
):
    search = {"trials": 3, "space": {"training.lr": [0.03, 0.003, 0.0003]}, "prune": False}
    own = {"margin": MARGIN["margin"] | {"higher_is_better": False}}
    file = study(
        {"a": {"search": search}, "b": {"method": "svm"}}, dataset=SKEWED, select_by=select_by, metrics=own
    )
    results = run_here(file).results
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    for name, result in workspace.results().items():
        history = pd.read_csv(tmp_path / f"runs/study/trials/{name}/history.csv")
        is_kept = (
            history["epoch"] == result.best_epoch if result.epochs else history["penalty"] == result.penalty
        )
        assert history[column][is_kept].item() == best(history[column])
    candidates = pd.read_csv(tmp_path / "runs/study/report/searches.csv", dtype={"trial": str}).set_index(
        "trial"
    )
    assert candidates.loc[results["trial"][0], column] == best(candidates[column])


def test_a_remedy_is_chosen_by_the_metric_too(study, run_here, tmp_path):
    (tmp_path / "m.py").write_text(
        "def rare(scores, targets, counts):\n    return scores[:, counts.argmin()].mean()"
    )
    file = study(
        {"a": {"remedy": "logit_adjust"}},
        dataset=SKEWED,
        select_by="rare",
        metrics={"rare": {"use": "m.py:rare"}},
    )
    (trial,) = run_here(file).results["trial"]
    assert Workspace.open(str(tmp_path / "runs/study")).trial(trial).remedy("logit_adjust").fitted().tau == 2


def test_only_the_code_that_selects_is_in_a_trials_id(study, tmp_path):
    def trial(code):
        (tmp_path / "m.py").write_text(code)
        return orchestrator.plan(study({"a": {}}, select_by="margin", metrics=MARGIN))["trial"][0]

    scaled = CODE.replace(".mean()", ".mean() * scale()") + "SCALE = 1\ndef scale(): return SCALE\n"
    assert trial(CODE) == trial(f"import math\n{CODE}\n# another\ndef other(s, t, c): return math.pi\n")
    assert len({trial(CODE), trial(scaled), trial(scaled.replace("= 1", "= -1"))}) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"select_by": "f1"}, "should be one of accuracy"),
        ({"metrics": {"accuracy": MARGIN["margin"]}}, "no column of results.csv has"),
        ({"metrics": {"m": {"use": "m.py:margni"}}}, "Did you mean margin"),
        ({"metrics": {"m": {"use": "m.py:torch"}}}, "metrics.m: calling it"),
        ({"tests": {"main": "."}}, "other than main"),
        ({"tests": {"other": "nowhere"}}, "tests.other: "),
        ({"trust": {"escape": 0.05}}, "could mean 0.05% or 5%"),
    ],
)
def test_a_mistake_shows_in_the_plan(study, keys, message):
    with pytest.raises(BadInput, match=message):
        orchestrator.plan(study({"a": {}}, **keys))


@pytest.mark.parametrize(("written", "percent"), [("0.05%", 0.05), ("5 %", 5), (1, 1)])
def test_an_escape_that_is_plain_is_taken(study, written, percent):
    assert orchestrator.load_study(study({"a": {}}, trust={"escape": written})).trust.escape == percent


def test_a_test_set_is_added_to_a_finished_study_without_training(study, run_here, tmp_path, images, command):
    experiments = {"a": {"grid": {"method": ["finetune", "svm", "probe"], "remedy": ["none", "tau_norm"]}}}
    main = run_here(study(experiments, dataset=SKEWED, seeds=[0, 1])).results
    before = finishing_times(tmp_path)
    # The study's own test images, under other names, beside training images and an unknown class
    used = Workspace.open(str(tmp_path / "runs/study")).trial(main["trial"][0]).images()
    for number, row in enumerate(
        pd.concat([used[used["split"] == "test"], used[used["split"] == "train"][:2]]).itertuples()
    ):
        (tmp_path / "again" / row.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(images / row.image, tmp_path / f"again/{row.label}/{number}.png")
    (tmp_path / "again/yeti").mkdir()
    picture(5, 999).save(tmp_path / "again/yeti/1.png")

    file = study(experiments, dataset=SKEWED, seeds=[0, 1], tests={"again": "again"}, metrics=MARGIN)
    outcome = run_here(file)
    assert (outcome.exit_status, finishing_times(tmp_path)) == (0, before)
    shutil.rmtree(tmp_path / "again")
    assert command("report", tmp_path / "runs/study/study-as-run.yaml")[0] == 0
    further = pd.read_csv(tmp_path / "runs/study/report/test_sets.csv", dtype={"trial": str})
    assert further.iloc[0, :4].tolist() == ["again", 12, 1, 2]
    assert list(further.columns[4:]) == list(outcome.results.columns)
    for column in ("accuracy", "tail_accuracy", "macro_f1", "nll", "margin"):
        np.testing.assert_allclose(further[column], outcome.results[column], atol=1e-3)
    table = orchestrator.table(file, rows="method,remedy", columns="test", baseline="svm,none")
    by_test = [rows["accuracy_difference"].tolist() for _, rows in table.groupby("test")]
    np.testing.assert_allclose(*by_test)
    assert len(orchestrator.table(file, rows="method,remedy")) == 6
