"""What release 0.3 wrote must open in every later version. Never regenerate `fixtures/release-0.3`."""

import json
import shutil

import pandas as pd
import pytest

import orchestrator
from tests.support import picture
from tests.test_promises_of_0_2 import RELEASE as EARLIER_RELEASE
from tests.test_promises_of_0_2 import STUDY_FILES, as_written

# Each export, by its experiment, with the workspace that it came from. All have model format 3.
EXPORTS = {"probe": "fit", "own_network": "study", "own_classifier": "study"}


@pytest.fixture
def old(tmp_path):
    """The release's files, beside the photographs and the backbone that it shares with the one before."""
    folder = shutil.copytree(EARLIER_RELEASE.with_name("release-0.3"), tmp_path / "old")
    for shared in ("photos", "backbones/dinov2"):
        shutil.copytree(EARLIER_RELEASE / shared, folder / shared)
    return folder


def assert_predicts_as_then(model, old, name):
    then = pd.read_csv(old / f"predicted/{name}.csv")
    now = as_written(orchestrator.predict(model, old / "photos", triage=True))
    columns = [column for column in then if column.startswith(("image", "predicted", "probability"))]
    pd.testing.assert_frame_equal(now[columns], then[columns], atol=1e-3)


@pytest.mark.parametrize("workspace", STUDY_FILES)
def test_a_workspace_is_finished_and_has_the_same_results(old, workspace):
    file = old / STUDY_FILES[workspace]
    moved = {"model.name": str(old / "backbones/dinov2")} if workspace == "fit" else {}
    assert set(orchestrator.plan(orchestrator.load_study(file, overrides=moved))["status"]) == {"done"}
    then = pd.read_csv(old / workspace / "report/results.csv", dtype={"trial": str})
    pd.testing.assert_frame_equal(as_written(orchestrator.results(file))[then.columns], then)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_predicts_as_it_did_without_its_makers_files(old, name):
    (old / "own.py").unlink()
    shutil.rmtree(old / "backbones")
    assert_predicts_as_then(old / "models" / name, old, name)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_workspace_exports_the_same_model(old, name):
    orchestrator.export(old / STUDY_FILES[EXPORTS[name]], name, output=old / "again")
    assert_predicts_as_then(old / "again", old, name)


def test_a_workspace_keeps_its_split_and_its_models_when_its_collection_changes(old, run_here, monkeypatch):
    file = old / STUDY_FILES["study"]
    then = orchestrator.results(file)
    first_class = min((old / "photos").iterdir())
    first_class.rename(old / "photos/zebra")
    picture(0, 999).save(old / "new.png")
    now = run_here(file).results
    pd.testing.assert_frame_equal(now[["accuracy", "nll", "epochs"]], then[["accuracy", "nll", "epochs"]])
    for trial, earlier in zip(now["trial"], then["trial"], strict=True):
        assert json.loads((old / f"study/trials/{trial}/result.json").read_text())["reused_from"] == earlier

    (old / "new.png").rename(old / "photos/zebra/new.png")
    monkeypatch.setattr(
        "orchestrator.execution.runner.Runner.run", lambda *_: None
    )  # it ends before any trial
    assert list(run_here(file).results["superseded"]) == [True, True]
