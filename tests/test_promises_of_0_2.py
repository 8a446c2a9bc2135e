"""What release 0.2 wrote must open in every later version. Never regenerate `fixtures/release-0.2`."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.workflows.export import export_model
from trainables.inference.model import TrainedModel

RELEASE = Path(__file__).parent / "fixtures/release-0.2"
STUDY_FILES = {"fit": "fit/study.yaml", "study": "study.yaml"}
# Each export, by its experiment, with the workspace that it came from.
EXPORTS = {
    "probe": "fit",
    "adapter": "study",
    "transformers": "study",
    "open_clip": "study",
    "resnet32": None,
}


# The changelog's keys, which keep its trials current. Its results open without them.
UPGRADE = {
    "experiments.adapter.training.loss": "logit_adjusted",
    "experiments.transformers.training.defaults": "paper",
}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "old")


def as_written(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)), dtype={"trial": str})


def assert_predicts_as_then(model, old, name, same_thresholds=True):
    then = pd.read_csv(old / f"predicted/{name}.csv")
    now = as_written(orchestrator.predict(model, old / "photos", triage=True))
    names = [column for column in then if column == "image" or column.startswith("predicted")]
    pd.testing.assert_frame_equal(now[names], then[names])
    # That release showed the probabilities that its thresholds go by. Given frequencies still show them.
    trained = TrainedModel(str(model))
    frequencies = pd.DataFrame(
        {"label": trained.classes, "frequency": trained.thresholds.calibration.frequencies}
    )
    frequencies.to_csv(old / "frequencies.csv", index=False)
    shown = orchestrator.predict(model, old / "photos", frequencies=old / "frequencies.csv").filter(
        like="probability"
    )
    assert np.sort(shown) == pytest.approx(np.sort(then.filter(like="probability")), abs=1e-3)
    if not same_thresholds:
        return
    # Each threshold is the score of a validation image, so a processor's rounding decides on which side that one falls.
    (split_file,) = old.glob("study/collections/*/split.csv")
    is_clear = ~then["image"].isin(pd.read_csv(split_file).query("split == 'val'")["image"])
    now["decision"] = now["decision"].mask(now.get("held_back", pd.Series(False, now.index)), "accept")
    decided = ["decision", "candidates"]
    pd.testing.assert_frame_equal(now.loc[is_clear, decided], then.loc[is_clear, decided])


@pytest.mark.parametrize("workspace", STUDY_FILES)
def test_a_workspace_is_finished_and_has_the_same_results(old, workspace):
    study = orchestrator.load_study(old / STUDY_FILES[workspace])
    # `fit` wrote down the whole path of its backbone, which has moved since.
    moved = {"model.name": str(old / "backbones/dinov2")} if workspace == "fit" else UPGRADE
    planned = orchestrator.plan(orchestrator.load_study(old / STUDY_FILES[workspace], overrides=moved))
    assert set(planned["status"]) == {"done"}
    then = pd.read_csv(old / workspace / "report/results.csv", dtype={"trial": str})
    pd.testing.assert_frame_equal(as_written(orchestrator.results(study))[then.columns], then)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_predicts_and_triages_as_it_did(old, name):
    assert_predicts_as_then(old / "models" / name, old, name)


@pytest.mark.parametrize("name", [name for name, workspace in EXPORTS.items() if workspace])
def test_a_workspace_exports_the_same_model_without_its_backbones_originals(old, name):
    shutil.rmtree(old / "backbones")
    export_model(orchestrator.load_study(old / STUDY_FILES[EXPORTS[name]]), name, str(old / "again"))
    assert_predicts_as_then(old / "again", old, name, same_thresholds=False)


@pytest.mark.usefixtures("without_page")
def test_fit_goes_on_with_the_options_in_its_earlier_study(old):
    as_then = {"model.eval_crop": 0.875, "model.features": "last"}
    fitted = orchestrator.fit(
        old / "photos",
        old / "refitted",
        model=old / "backbones/dinov2",
        workspace=old / "fit",
        overrides=as_then,
    )
    then = pd.read_csv(RELEASE / "fit/report/results.csv", dtype={"trial": str})
    assert list(orchestrator.results(fitted.study)["trial"]) == list(then["trial"])
