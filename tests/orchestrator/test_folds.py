"""Studies with folds, from the plan to the pooled row."""

import json

import numpy as np
import pandas as pd
import pytest

import orchestrator
from search_spaces.remedies import remedies_to_fit
from tests.orchestrator.finished import planned
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial
from trainables.worker import Worker

pytestmark = pytest.mark.slow

FOLDS = {"folds": 3, "val": 2}
PROBE = {"method": "probe"}


def test_a_cells_row_pools_its_folds_and_its_model_trains_on_all(study, run_here, command, tmp_path):
    file = study({"e": PROBE}, split=FOLDS)
    (row,) = run_here(file).results.to_dict("records")
    (cell,) = json.loads(command("status", file, "--json")[1])["cells"]
    trials = tmp_path / "runs/study/trials"
    predictions = pd.concat([pd.read_csv(trials / trial / "predictions.csv") for trial in cell["folds"]])
    is_right = predictions["label"] == predictions["predicted"]
    assert cell["status"] == "done"
    assert predictions["image"].is_unique
    assert len(predictions) == row["train_images"] == 127
    assert row["accuracy"] == pytest.approx(100 * is_right.mean())
    assert row["class_accuracy"] == pytest.approx(100 * is_right.groupby(predictions["label"]).mean().mean())


def test_a_cell_is_not_done_until_its_folds_are(study, run_here, command, tmp_path):
    file = study({"e": PROBE}, split=FOLDS)
    run_here(file)
    (folds,) = orchestrator.plan(file)["folds"]
    (tmp_path / "runs/study/trials" / folds[0] / "result.json").unlink()
    assert orchestrator.plan(file)["status"].tolist() == ["todo"]
    assert json.loads(command("status", file, "--json")[1])["todo"] == 1
    assert orchestrator.results(file).empty


@pytest.mark.parametrize("experiment", [PROBE, {"method": "svm", "remedy": "best"}, {"method": "finetune"}])
def test_scrambling_a_folds_labels_changes_nothing_that_was_chosen_for_it(study, run_here, experiment):
    file = study({"e": experiment}, split=FOLDS)
    run_here(file, max_hours=0)
    state = planned(file)
    fold = state.folds_of(state.cells()[0])[0].trial
    images = fold.images()
    scrambled = images.copy()
    is_test = images["split"] == "test"
    scrambled.loc[is_test, "label"] = np.random.default_rng(0).permutation(images["label"][is_test])
    outputs = []
    for name, table in (("plain", images), ("scrambled", scrambled)):
        folder = state.workspace.trial(name)
        folder.write_inputs(fold.spec, table)
        run_trial(folder)
        remedy = experiment.get("remedy", "none")
        fit_remedies(folder, remedies_to_fit(remedy, fold.spec), Worker())
        weights = (folder.model / "model.safetensors").read()
        outputs.append((folder.history(), weights, folder.applied_remedy(remedy)))
    assert outputs[0] == outputs[1]


def test_each_fold_searches_for_itself(study, run_here, tmp_path):
    search = {"trials": 2, "space": {"probe.penalty": {"low": 1, "high": 100, "log": True}}}
    outcome = run_here(study({"e": PROBE | {"search": search, "seeds": [0, 1]}}, split=FOLDS))
    candidates = pd.read_csv(tmp_path / "runs/study/report/searches.csv")
    assert outcome.results["seed"].tolist() == [0, 1]
    assert candidates.groupby(candidates["fold"].fillna(0))["chosen"].sum().tolist() == [1, 1, 1, 1]


def test_a_sized_shape_must_fill_its_counts_in_every_fold(study, run_here, tmp_path):
    uniform = PROBE | {"dataset": {"shape": "uniform", "classes": 2}, "grid": {"dataset.images": [5, 25]}}
    outcome = run_here(study({"e": uniform}, split=FOLDS))
    assert outcome.results["train_images"].tolist() == [10]
    assert "in fold" in outcome.short["e images=25"]
    assert len(list(tmp_path.glob("runs/study/trials/*"))) == 4


@pytest.mark.usefixtures("without_mlflow")
def test_the_report_and_the_export_cover_every_method_under_folds(study, command, backbones, tmp_path):
    skewed = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 6, "tail_images": 2}
    grid = {"method": ["probe", "adapter", "svm"]}
    experiment = {"dataset": skewed, "grid": grid, "remedy": "best", "training": {"max_epochs": 1}}
    file = study({"e": experiment}, split={"folds": 2, "val": 2}, model={"name": str(backbones / "dinov2")})
    status, _, err = command("run", file, "--in-process")
    assert status == 0, err
    assert "each held out once in 2 folds" in (tmp_path / "runs/study/report/index.html").read_text()
    assert command("export", file, "e", "-o", tmp_path / "model", "--remedy", "ncm")[0] == 0


def test_a_split_file_gives_each_images_fold(command, images, tmp_path):
    assert command("split", images, "-o", tmp_path / "folds.csv", "--folds", 4)[0] == 0
    assert set(pd.read_csv(tmp_path / "folds.csv")["fold"]) == {1, 2, 3, 4}


def test_run_first_finishes_before_anything_else_is_prepared(study, run_here, tmp_path):
    file = study({"long": {"training": {"max_epochs": 1}}, "mine": PROBE}, run_first=["mine"])
    run_here(file)
    log = (tmp_path / "runs/study/logs/longtail.log").read_text()
    assert log.index("] mine") < log.index("Resizing images")
