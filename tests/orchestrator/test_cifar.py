"""The parts of the CIFAR-100-LT recipe, and the template on a few generated images."""

import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestrator
from orchestrator.planning.plan import make_plan
from search_spaces.config.settings import Dataset
from search_spaces.config.training import Schedule, Training
from search_spaces.shapes.counts import class_counts
from storage.workspace.layout import Workspace
from tests.support import picture, write_images
from trainables.backbones.cifar_resnet import CifarResNet
from trainables.data.augment import padded_crop
from trainables.finetune.optimizer import learning_rate


def test_the_counts_and_the_network_are_the_published_ones():
    counts = class_counts(Dataset(shape="exponential", top_images=500, ratio=100), available=[500] * 100)
    assert (counts[0], counts[-1], sum(counts)) == (500, 5, 10_847)
    assert sum(parameter.numel() for parameter in CifarResNet().parameters()) == 463_504


def test_the_rate_climbs_from_zero_and_falls_twice():
    schedule = Schedule(kind="step", factor=0.01, milestones=(160, 180))
    training = Training(lr=0.1, warmup="from_zero", schedule=schedule)
    rates = [learning_rate(training, 10 * epochs, per_epoch=10) for epochs in (0, 1, 5, 159, 160, 180)]
    assert rates == pytest.approx([0, 0.02, 0.1, 0.1, 1e-3, 1e-5])


def test_a_padded_crop_is_a_window_of_the_padded_image():
    pixels = np.asarray(picture(0, 0, (32, 32)))
    padded = np.pad(pixels, ((4, 4), (4, 4), (0, 0)))
    windows = {padded[top : top + 32, left : left + 32].tobytes() for top in range(9) for left in range(9)}
    crops = {
        padded_crop(Image.fromarray(pixels), 32, 4, random.Random(seed)).tobytes() for seed in range(1000)
    }
    assert crops == windows


def test_a_class_that_loses_an_identical_file_keeps_its_published_rank(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "cifar/train", [16] * 3, size=(32, 32))
    write_images(tmp_path / "cifar/test", [3] * 3, size=(33, 32))
    shutil.copy("cifar/train/c1/000.png", "cifar/train/c1/001.png")
    assert command("init", "cifar", "--template", "cifar100-lt")[0] == 0
    smaller = {"dataset.top_images": 16, "dataset.ratio": 4}
    plan = make_plan(orchestrator.load_study("study.yaml", overrides=smaller))
    assert {(cell.subset.labels, cell.subset.counts) for cell in plan.grid_cells} == {
        (("c0", "c1", "c2"), (16, 8, 4))
    }


@pytest.mark.slow
@pytest.mark.usefixtures("without_mlflow")
def test_the_template_gives_both_figures_from_one_trial(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "cifar/train", [16] * 3, size=(32, 32))
    write_images(tmp_path / "cifar/test", [3] * 3, size=(33, 32))
    assert command("init", "cifar", "--template", "cifar100-lt")[0] == 0
    file = Path("study.yaml")
    file.write_text(file.read_text().replace("reweight_from: 161", "reweight_from: 2"))
    smaller = {"dataset.top_images": 16, "dataset.ratio": 4, "training.max_epochs": 2}
    study = orchestrator.load_study("study.yaml", overrides=smaller)
    results = orchestrator.run(study, in_process=True).results
    assert (results["trial"].nunique(), results["trial"][:2].nunique()) == (3, 1)
    assert results["train_images"].tolist() == [28] * 4
    assert results["remedy_applied"].tolist() == ["none", "logit_adjust_fixed", "none", "none"]
    trial = Workspace.open(study.workspace).trial(results["trial"][0])
    shift = trial.scores("logit_adjust_fixed")["test"] - trial.scores()["test"]
    assert shift[0] == pytest.approx(-np.log(np.array([16, 8, 4]) / 28), abs=1e-3)

    flags = [f"--set={key}={value}" for key, value in smaller.items()]
    assert command("export", "study.yaml", "logit_adjusted", "-o", "model", *flags)[0] == 0
    alone = runpy.run_path("model/classifier.py")["Classifier"]("model", allow_paths=True)
    expected = orchestrator.predict("model", "cifar/test/c0/000.png")["probability"][0]
    assert alone.predict(["cifar/test/c0/000.png"])["probability"][0] == pytest.approx(expected, abs=1e-4)
