"""What format version 1 wrote must open in every later version. Never regenerate `fixtures/format-1`."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.commands.export import export_model
from orchestrator.commands.predict import write_predictions
from orchestrator.commands.status import read_status
from storage.workspace.layout import Workspace
from tests.orchestrator.finished import trained


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "old")


def test_a_format_1_workspace_is_finished_and_has_the_same_results(old):
    study = orchestrator.load_study(old / "study.yaml")
    released = pd.read_csv(old / "workspace/report/results.csv", dtype={"trial": str})
    assert set(orchestrator.plan(study)["status"]) == {"done"} and read_status(
        Workspace.open(study.workspace)
    )["done"] == len(released)
    now = pd.read_csv(io.StringIO(orchestrator.results(study).to_csv(index=False)), dtype={"trial": str})
    pd.testing.assert_frame_equal(now[released.columns], released)


def test_a_format_1_model_predicts_as_it_did_and_as_a_new_export_does(old):
    export_model(
        orchestrator.load_study(old / "study.yaml"), "tuned", str(old / "again"), "logit_adjust", None
    )
    for model in ("model", "again"):
        write_predictions(str(old / model), [str(old / "photos")], str(old / "now.csv"), 3)
        pd.testing.assert_frame_equal(
            pd.read_csv(old / "now.csv"), pd.read_csv(old / "predicted.csv"), atol=1e-3
        )


def test_training_still_gives_the_scores_that_its_ids_stand_for(old):
    released = Workspace.open(str(shutil.move(old / "workspace", old / "released")))
    (old / "study.yaml").write_text((old / "study.yaml").read_text().partition("  searched:")[0])
    now = trained(old / "study.yaml").workspace
    assert len(now.trial_ids()) == 2
    for id in now.trial_ids():
        assert np.allclose(now.trial(id).scores()["test"], released.trial(id).scores()["test"], atol=5e-3)
