"""`report`, `export` and `results()` serve what was run, whatever has become of its inputs."""

import shutil

import pandas as pd
import pytest
import safetensors.torch
import timm

import orchestrator
from tests.support import picture

pytestmark = pytest.mark.slow

SKEWED = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 9, "tail_images": 2}
OWN_LOSS = """import torch
class Plain(torch.nn.CrossEntropyLoss):
    def __init__(self, counts):
        super().__init__()
"""


@pytest.fixture
def photos(tmp_path, images):
    return shutil.copytree(images, tmp_path / "photos")


@pytest.mark.usefixtures("without_mlflow")
def test_the_photographs_the_weights_file_and_the_loss_may_all_be_gone(study, command, photos, tmp_path):
    (tmp_path / "loss.py").write_text(OWN_LOSS)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "start.safetensors")
    own = {"model": {"weights": "start.safetensors"}, "training": {"loss": {"use": "loss.py:Plain"}}}
    file = study({"own": own, "svm": {"method": "svm", "remedy": "ncm"}}, collection="photos", dataset=SKEWED)
    before = orchestrator.run(file, in_process=True).results
    assert command("export", file, "own", "-o", tmp_path / "before")[0] == 0
    report = tmp_path / "runs/study/report"
    page_and_its_checksum = ("index.html", "checksums.json")
    files_before = {
        path: path.read_bytes() for path in report.rglob("*.*") if path.name not in page_and_its_checksum
    }
    assert report / "figures/figure-2b.png" in files_before
    shutil.rmtree(photos)
    (tmp_path / "loss.py").unlink()
    (tmp_path / "start.safetensors").unlink()

    pd.testing.assert_frame_equal(orchestrator.results(file), before)
    status, _, err = command("report", file)
    assert status == 0
    assert "The collection has changed since" in err
    assert "The collection has changed since" in (report / "index.html").read_text()
    assert {path: path.read_bytes() for path in files_before} == files_before
    assert command("export", file, "own", "-o", tmp_path / "after")[0] == 0
    for name in ("model.safetensors", "README.md"):
        assert (tmp_path / "after" / name).read_bytes() == (tmp_path / "before" / name).read_bytes()

    assert command("export", file, "own", "-o", tmp_path / "after", "--remedy", "logit_adjust")[0] == 0
    status, _, err = command("export", file, "own", "-o", tmp_path / "after", "--remedy", "crt")
    assert status == 2
    assert "needs the trial's images" in err


def test_the_note_says_what_has_changed(study, run_here, photos, capsys):
    file = study({"a": {"method": "svm"}}, collection="photos")
    before = run_here(file).results

    def note_on_results(**overrides):
        capsys.readouterr()
        pd.testing.assert_frame_equal(
            orchestrator.results(orchestrator.load_study(file, overrides=overrides)), before
        )
        return capsys.readouterr().err

    assert "has changed" not in note_on_results()
    assert "split has changed" in note_on_results(**{"split.test": 4})
    (photos / "c0/000.png").unlink()
    assert "(1 image removed)" in note_on_results()
    for name, number in (("c1/new.png", 90), ("c2/new.png", 91), ("c3/000.png", 92)):
        picture(1, number).save(photos / name)
    assert "(2 images added; 1 image removed; 1 image edited)" in note_on_results()


def test_two_studies_in_one_workspace_each_get_their_own_results(study, run_here):
    first = study({"a": {"method": "svm"}}, "first.yaml", workspace="shared")
    second = study({"b": {"method": "svm"}}, "second.yaml", workspace="shared", split={"test": 5, "val": 1})
    expected = run_here(first).results
    run_here(second)
    pd.testing.assert_frame_equal(orchestrator.results(first), expected)
