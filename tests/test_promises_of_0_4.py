"""What release 0.4 wrote must open in every later version. Never regenerate `fixtures/release-0.4`."""

import json
import shutil

import pandas as pd
import pytest

import orchestrator
from tests.support import picture
from tests.test_promises_of_0_2 import RELEASE as EARLIER_RELEASE
from tests.test_promises_of_0_2 import STUDY_FILES, as_written
from tests.test_promises_of_0_3 import assert_predicts_as_then

pytestmark = pytest.mark.usefixtures("without_mlflow", "without_page")


@pytest.fixture
def old(tmp_path):
    folder = shutil.copytree(EARLIER_RELEASE.with_name("release-0.4"), tmp_path / "old")
    for shared in ("photos", "backbones/dinov2"):
        shutil.copytree(EARLIER_RELEASE / shared, folder / shared)
    return folder


def stored(file):
    """Read a report's table, with its one reworded caveat in today's words."""
    table = pd.read_csv(file, dtype={"trial": str})
    return table.replace("when its 1 epochs ran out", "in epoch 1, its last", regex=True)


@pytest.mark.parametrize("workspace", STUDY_FILES)
def test_a_workspace_is_finished_and_has_the_same_results(old, workspace):
    file = old / STUDY_FILES[workspace]
    moved = {"model.name": str(old / "backbones/dinov2")} if workspace == "fit" else {}
    assert set(orchestrator.plan(orchestrator.load_study(file, overrides=moved))["status"]) == {"done"}
    then = stored(old / workspace / "report/results.csv")
    pd.testing.assert_frame_equal(as_written(orchestrator.results(file))[then.columns], then)


@pytest.mark.parametrize("name", ["probe", "search"])
def test_an_export_predicts_and_triages_as_it_did(old, name):
    assert_predicts_as_then(old / "models" / name, old, name)
    now = orchestrator.predict(old / "models" / name, old / "photos", triage=True)
    assert list(now["decision"]) == list(pd.read_csv(old / f"predicted/{name}.csv")["decision"])


def test_a_rerun_keeps_the_candidates_and_the_further_test_set(old, run_here):
    files = [old / "study/report" / name for name in ("searches.csv", "test_sets.csv")]
    then = [stored(file) for file in files]
    run_here(old / "study.yaml")
    for file, table in zip(files, then, strict=True):
        pd.testing.assert_frame_equal(pd.read_csv(file, dtype={"trial": str})[table.columns], table)


def test_a_longer_trial_goes_on_from_the_kept_state(old, run_here):
    earlier = orchestrator.results(old / "study.yaml")["trial"][0]
    longer = orchestrator.load_study(
        old / "study.yaml", overrides={"experiments.plain.training.max_epochs": 6}
    )
    trial = run_here(longer).results["trial"][0]
    result = json.loads((old / f"study/trials/{trial}/result.json").read_text())
    assert (result["reused_from"], result["reused_epochs"], result["epochs"]) == (earlier, 4, 6)


def test_the_split_is_kept_when_images_are_added(old, run_here):
    then = orchestrator.scores(old / "study.yaml", "plain").index
    for number in range(10):
        picture(0, 900 + number).save(old / f"photos/c0/new-{number}.png")
    run_here(old / "study.yaml")
    assert orchestrator.scores(old / "study.yaml", "plain").index.equals(then)
