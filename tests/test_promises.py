"""What format version 1 wrote must open in every later version. Never regenerate `fixtures/format-1`."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.workflows.export import export_model
from orchestrator.workflows.status import read_status
from storage.fs.paths import StoragePath
from storage.fs.records import read_record, write_record
from storage.workspace.layout import Workspace
from storage.workspace.records import BestRemedy, FittedRemedy, RunRecord, SearchRecord, TrialResult
from storage.workspace.study_folder import StudyFolder

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "old")


def assert_same_results(study, old):
    released = pd.read_csv(old / "workspace/report/results.csv", dtype={"trial": str})
    now = pd.read_csv(io.StringIO(orchestrator.results(study).to_csv(index=False)), dtype={"trial": str})
    pd.testing.assert_frame_equal(now[released.columns], released)


def test_a_format_1_workspace_is_finished_and_has_the_same_results(old):
    study = orchestrator.load_study(old / "study.yaml")
    assert list(orchestrator.plan(study)["status"]) == ["done"] * 4
    assert read_status(StudyFolder.of(study)).done == 4
    assert_same_results(study, old)


@pytest.mark.usefixtures("without_mlflow")
def test_a_script_that_uses_the_first_releases_python_names_still_runs(old):
    study = orchestrator.load_study(
        old / "study.yaml", workspace=old / "workspace", overrides={"name": "old"}
    )
    cells = orchestrator.plan(study, annotations_only=True)
    outcome = orchestrator.run(
        study, address=None, max_hours=1, max_gpus=0, trials_per_gpu=1, device="cpu", cuda_graphs=False
    )
    assert (outcome.exit_status, outcome.failed, outcome.short) == (0, {}, {})
    assert len(outcome.results) == len(cells) == len(orchestrator.results(study))
    assert Path(outcome.report).is_file()
    with pytest.raises(orchestrator.BadInput):
        orchestrator.load_study(old / "absent.yaml")


def test_a_format_1_workspace_has_its_results_without_the_photographs(old):
    shutil.rmtree(old / "photos")
    study = orchestrator.load_study(old / "study.yaml")
    assert_same_results(study, old)
    assert export_model(study, "svm", str(old / "again")).run.remedy == "logit_adjust"


def holds(now, before):
    """Say whether a JSON value is as it was, but for keys that have been added."""
    if isinstance(before, dict):
        return all(holds(now[key], value) for key, value in before.items())
    if isinstance(before, list):
        return all(holds(*pair) for pair in zip(now, before, strict=True))
    return now == before


@pytest.mark.parametrize(
    ("pattern", "kind", "omit_none"),
    [
        ("cells.json", RunRecord, False),
        ("searches/*.json", SearchRecord, False),
        ("trials/*/result.json", TrialResult, True),
        ("trials/*/remedies/best/fitted.json", BestRemedy, False),
        ("trials/*/remedies/[!b]*/fitted.json", FittedRemedy, True),
    ],
)
def test_records_keep_all_that_format_1_wrote(tmp_path, pattern, kind, omit_none):
    files = list((FORMAT_1 / "workspace").glob(pattern))
    copy = StoragePath(f"{tmp_path}/copy.json")
    assert files
    for file in files:
        write_record(copy, read_record(StoragePath(str(file)), kind), omit_none)
        assert holds(copy.read_json(), json.loads(file.read_text()))


def test_a_format_1_model_predicts_as_it_did_and_as_a_new_export_does(old):
    export_model(orchestrator.load_study(old / "study.yaml"), "tuned", str(old / "again"), "logit_adjust")
    for model in ("model", "again"):
        orchestrator.predict(old / model, old / "photos").to_csv(old / "now.csv", index=False)
        pd.testing.assert_frame_equal(
            pd.read_csv(old / "now.csv"), pd.read_csv(old / "predicted.csv"), atol=1e-3
        )


def test_training_still_gives_the_scores_that_its_ids_stand_for(old, run_here):
    released = Workspace.open(str(shutil.move(old / "workspace", old / "released")))
    run_here(old / "study.yaml")
    now = Workspace.open(str(old / "workspace"))
    in_both = set(now.trial_ids()) & set(released.trial_ids())
    assert len(in_both) == 2  # the grid's trials; a new search spreads its first values in its own way
    for trial_id in in_both:
        assert np.allclose(
            now.trial(trial_id).scores()["test"], released.trial(trial_id).scores()["test"], atol=5e-3
        )
