"""What makes a run faster must say so, and change little. Speed itself is measured by `make bench`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from benchmarks.photos import photo
from orchestrator.execution.listeners.progress import EpochPace
from search_spaces.config.training import Schedule, Training
from storage.cache.images import Cropped
from storage.workspace.layout import Workspace
from tests.support import CPU
from trainables.finetune.compiling import is_worth_compiling
from trainables.timing import StepTimer


def test_only_a_large_jpeg_is_decoded_smaller_and_its_crop_differs_little(tmp_path):
    full = Cropped(64, 0.875, "bicubic")
    differences = []
    for size in ((280, 280), (1600, 1200)):
        photo(0, 0, size).save(tmp_path / "a.jpg")
        data = (tmp_path / "a.jpg").read_bytes()
        reduced = replace(full, is_reduced=True).pixels(data)
        differences.append(np.abs(reduced.astype(int) - full.pixels(data)).mean())
    assert differences[0] == 0
    assert 0 < differences[1] < 2


def test_a_trial_records_how_it_decoded(study, run_here, tmp_path):
    results = run_here(study({"a": {"method": "svm", "grid": {"model.decode": ["reduced", "full"]}}})).results
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    assert [workspace.trial(trial).result().decode for trial in results["trial"]] == ["reduced", "full"]


@pytest.mark.parametrize(
    ("name", "has_bf16", "precision", "dtype"),
    [
        ("resnet18", True, "auto", torch.bfloat16),
        ("resnet18", True, "fp32", None),
        ("resnet18", False, "auto", None),
        ("test_resnet", True, "auto", None),
        ("test_resnet", True, "bf16", torch.bfloat16),
    ],
)
def test_a_cpu_uses_bf16_where_it_pays(monkeypatch, name, has_bf16, precision, dtype):
    monkeypatch.setattr("trainables.worker.cpu_has_bf16", lambda: has_bf16)
    with torch.device("meta"):
        assert CPU.mixed_dtype(timm.create_model(name), precision) == dtype


def test_only_a_trial_that_is_sure_to_be_long_is_compiled(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert is_worth_compiling(Training(max_epochs=200, schedule=Schedule(kind="cosine")), 10_000, 1, CPU)
    assert is_worth_compiling(Training(max_epochs=9), 10_000, 8, CPU)
    assert not is_worth_compiling(Training(max_epochs=200, patience=None), 10_000, 7, CPU)


def test_the_pace_leaves_out_a_trials_start_and_the_epochs_before_a_resume():
    pace = EpochPace()
    sightings = [(0, 5), (40, 60), (40, 62), (42, 70), (42, 74)]
    assert [pace.seconds_per_epoch(epochs, now) for epochs, now in sightings] == [None, None, None, 5, 5]


def test_the_pace_starts_again_when_a_trial_goes_back_to_its_checkpoint():
    pace = EpochPace()
    sightings = [(9, 0), (1, 10), (3, 20)]
    assert [pace.seconds_per_epoch(epochs, now) for epochs, now in sightings] == [None, None, 5]


def test_the_pace_forgets_a_pause():
    pace = EpochPace()
    pace.seconds_per_epoch(1, now=5)
    after_an_hours_pause = [pace.seconds_per_epoch(epochs, now=3600 + 5 * epochs) for epochs in range(2, 20)]
    assert after_an_hours_pause[-1] == 5


@pytest.mark.parametrize(
    ("method", "trained", "scored"),
    [
        ("finetune", 3 * 21, 36 + 3 * 6 + 9),
        ("adapter", 3 * 21, 36 + 3 * 6 + 9),
        ("svm", 0, 36),
        ("probe", 0, 36),
    ],
)
def test_plan_counts_each_pass_over_an_image(study, command, backbones, monkeypatch, method, trained, scored):
    """There are 21, 6 and 9 images in the three parts, and three epochs. Each kind of pass is given a time."""
    time_step = StepTimer._time

    def made_up_seconds(timer, step, most_images):
        time_step(timer, step, most_images=2)
        return 1e9 if step.__name__ == "step" else 1e6

    monkeypatch.setattr(StepTimer, "_time", made_up_seconds)
    dataset = {"shape": "uniform", "classes": 3, "images": 7}
    file = study({"a": {"method": method}}, model={"name": str(backbones / "dinov2")}, dataset=dataset)
    # The search for related images would leave the features in the cache.
    unsearched = ["--set", "collection.find_related=false"]
    seconds = json.loads(command("plan", file, "--json", *unsearched)[1])["remaining"]["seconds_here"]
    assert round(seconds / 1e6) == 1000 * trained + scored


def test_an_adapter_with_views_extracts_only_the_one_view_that_it_starts_from(study, run_here, tmp_path):
    model = {"name": "test_vit", "weights": "random", "image_size": 32, "views": "turns"}
    run_here(study({"a": {"method": "adapter"}}, model=model, training={"max_epochs": 1}))
    assert len(list(tmp_path.glob("runs/study/cache/features-*"))) == 1
