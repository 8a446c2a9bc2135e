import itertools
import statistics
import subprocess
import sys
import types
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from search_spaces.config.settings import Dataset, Model
from search_spaces.config.study import Split
from search_spaces.config.training import OwnClass
from search_spaces.errors import BadInput
from search_spaces.trials import StopConditions
from storage.fs.paths import StoragePath
from tests.support import CPU, TINY, trial
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.model_files import SavedModel
from trainables.data.augment import ColourTransform
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.trial import run_trial, trial_steps
from trainables.worker import Worker

SKEWED = Dataset(shape="head_tail", classes=4, head_classes=2, head_images=12, tail_images=2)


def finished(*arguments, **options):
    folder = trial(*arguments, **options)
    run_trial(folder, CPU)
    return folder


def test_the_loop_makes_the_updates_of_plain_pytorch(tmp_path, images):
    folder = trial(
        tmp_path,
        images,
        optimizer="sgd",
        lr=0.05,
        nesterov=True,
        weight_decay=0.01,
        batch_size=12,
        piece_size=4,
    )
    loop = TrainingLoop(TrialData(folder), CPU)
    spec = folder.spec()
    micro_batches = list(itertools.islice(loop.micro_batches(1), 5))
    loop.train_epoch(1, iter(micro_batches))

    model = open_backbone(spec.model).build(3, 0, folder.cache).train()
    colour = ColourTransform(spec.model.mean, spec.model.std)
    groups = [{"params": [values], "weight_decay": 0.01 * (values.ndim > 1)} for values in model.parameters()]
    optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9, nesterov=True)
    for batch, size in ((micro_batches[:3], 12), (micro_batches[3:], 9)):
        optimizer.zero_grad()
        for micro_batch in batch:
            for module in model.modules():  # only the first piece moves the running statistics
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 0.1 * (micro_batch is batch[0])
            scores = model(colour(micro_batch.pixels, micro_batch.jitter))
            (
                torch.nn.functional.cross_entropy(scores, micro_batch.targets, reduction="sum") / size
            ).backward()
        optimizer.step()
    expected = {key: value for key, value in model.state_dict().items() if value.ndim}
    torch.testing.assert_close(
        {key: loop.network.state_dict()[key] for key in expected}, expected, atol=1e-5, rtol=1e-4
    )


def test_it_learns_stops_and_keeps_the_selected_epoch(tmp_path, images):
    folder = finished(tmp_path, images, max_epochs=40, patience=3)
    result = folder.result()
    history = folder.history()
    predictions = pd.read_csv(f"{folder.path}/predictions.csv")
    losses = [epoch.val_loss for epoch in history]
    assert result.epochs == len(history) == losses.index(min(losses)) + 4 < 40
    ranked = pd.read_csv(f"{folder.path}/history.csv").sort_values(
        ["val_accuracy", "val_loss"], ascending=[False, True]
    )
    assert result.best_epoch == ranked["epoch"].iloc[0] < result.epochs
    assert result.accuracy > 70
    assert result.accuracy == pytest.approx(100 * (predictions["label"] == predictions["predicted"]).mean())
    val = torch.nn.functional.cross_entropy(
        torch.tensor(folder.scores()["val"]), torch.tensor([0, 0, 1, 1, 2, 2])
    )
    assert val.item() == pytest.approx(losses[result.best_epoch - 1], rel=1e-4)
    assert not folder.checkpoint.parent.exists()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
def test_a_trial_cut_off_at_every_epoch_ends_as_one_left_alone(tmp_path, images, optimizer, monkeypatch):
    options = {"model": replace(TINY, args={"drop_rate": 0.3}), "dataset": SKEWED, "sampling": "uniform"}
    options |= {"optimizer": optimizer, "max_epochs": 5, "patience": 2, "piece_size": 4}
    alone = finished(tmp_path / "a", images, **options)
    cut = trial(tmp_path / "b", images, **options)
    real = TrainingLoop.train_epoch
    attempts = 0

    def dying(self, epoch, micro_batches):
        loss = real(self, epoch, micro_batches)
        if epoch > attempts:
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(TrainingLoop, "train_epoch", dying)
    while cut.result() is None:
        attempts += 1
        try:
            run_trial(cut, CPU)
        except KeyboardInterrupt:
            assert len(cut.history()) == attempts
    assert cut.history() == alone.history()
    assert np.array_equal(cut.scores()["test"], alone.scores()["test"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_loader_processes_of_a_gpu_give_the_same_result(tmp_path, images, monkeypatch):
    expected = finished(tmp_path / "a", images).scores()["test"]
    monkeypatch.setattr(Worker, "loader_processes", 2)
    assert np.array_equal(finished(tmp_path / "b", images).scores()["test"], expected)


def test_checkpoints_go_by_time_and_a_deadline_always_leaves_one(tmp_path, images, monkeypatch):
    saved_after = []
    clock = types.SimpleNamespace(seconds=0)
    clock.monotonic = clock.time = lambda: clock.seconds
    monkeypatch.setattr("trainables.finetune.resume.time", clock)
    monkeypatch.setattr("trainables.finetune.loop.time", clock)
    monkeypatch.setattr(
        "trainables.finetune.loop.save_checkpoint",
        lambda path, checkpoint: saved_after.append(len(checkpoint["progress"]["history"])),
    )
    monkeypatch.setattr("storage.workspace.checkpoints.BackgroundWriter.is_busy", False)
    folder = trial(tmp_path, images, max_epochs=20, patience=None)
    for _ in trial_steps(folder, CPU, StopConditions(deadline=190)):
        clock.seconds += 25
    assert saved_after == [1, 3, 6, 8]
    assert len(folder.history()) == 8


def test_a_deadline_leaves_no_result(tmp_path, images):
    folder = trial(tmp_path, images)
    run_trial(folder, CPU, StopConditions(deadline=0))
    assert folder.result() is None


def test_divergence_is_a_result(tmp_path, images):
    folder = finished(tmp_path, images, optimizer="sgd", lr=1e30)
    assert folder.result().outcome == "diverged"
    assert not folder.result().has_model
    assert len(folder.history()) == 1


def test_a_poor_candidate_is_pruned_and_recorded(tmp_path, images):
    folder = trial(tmp_path, images, max_epochs=9)
    run_trial(folder, CPU, StopConditions(search="s", completed_curves=((101.0,) * 8,) * 3))
    result = folder.result()
    assert (result.outcome, result.search, result.epochs) == ("pruned", "s", 2)


def test_validation_on_the_head_uses_head_images_and_head_scores(tmp_path, images):
    folder = finished(tmp_path, images, dataset=replace(SKEWED, validate_on="head"))
    scores = torch.tensor(folder.scores()["val"])
    loss = torch.nn.functional.cross_entropy(scores[:, :2], torch.tensor([0, 0, 1, 1]))
    assert scores.shape == (4, 4)
    assert folder.history()[folder.result().best_epoch - 1].val_loss == pytest.approx(loss.item(), rel=1e-4)


def test_last5_takes_the_median_and_needs_no_validation(tmp_path, images):
    folder = finished(tmp_path, images, select="last5", max_epochs=7, patience=1, split=Split(test=6, val=0))
    errors = [epoch.test_error for epoch in folder.history()]
    result = folder.result()
    assert errors[:2] == [None, None]
    assert result.top1_error == statistics.median(errors[2:])
    assert result.best_epoch == 7
    assert result.accuracy == pytest.approx(100 - errors[-1])


def test_a_batch_of_8192_runs_in_pieces_of_32(tmp_path, images):
    folder = trial(tmp_path, images, batch_size=8192, dataset=Dataset())
    loop = TrainingLoop(TrialData(folder), CPU)
    assert [len(micro_batch.targets) for micro_batch in itertools.islice(loop.micro_batches(1), 3)] == [
        32,
        32,
        33,
    ]


def build(model, cache, classes, seed=0, init="default"):
    return open_backbone(describe_backbone(model, for_training=True)).build(
        classes, seed, StoragePath(str(cache)), init
    )


def test_goyals_initialisation(tmp_path):
    model = build(
        Model(name="resnet18", weights="random", args={"zero_init_last": False}), tmp_path, 100, init="goyal"
    )
    assert model.layer1[0].bn2.weight.abs().sum() == 0
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.03)


def test_a_users_loss_is_given_the_counts(tmp_path, images):
    source = """import torch
class Counting(torch.nn.Module):
    def __init__(self, counts, times):
        super().__init__()
        self.value = times * counts[0] + counts[3]
    def forward(self, scores, targets):
        return 0 * scores.sum() + self.value
"""
    loss = OwnClass(use="x.py:Counting", args={"times": 10})
    assert (
        finished(tmp_path, images, dataset=SKEWED, loss=loss, sources={"loss": source})
        .history()[0]
        .train_loss
        == 122
    )


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [False, True])
def test_inception_trains_at_299_pixels_with_its_auxiliary_head(tmp_path, images, from_file):
    from torchvision.models import inception_v3

    weights = "random"
    if from_file:
        state = inception_v3(init_weights=False).state_dict()
        weights = str(tmp_path / "inception.pth")
        torch.save(state, weights)
    dataset = Dataset(shape="uniform", classes=2, images=1)
    split = Split(test=1, val=1)
    folder = trial(
        tmp_path,
        images,
        model=Model(weights=weights),
        dataset=dataset,
        split=split,
        max_epochs=1,
        optimizer="sgd",
        lr=1e-4,
    )
    loop = TrainingLoop(TrialData(folder), Worker(torch.device("cpu"), 2))
    before = {
        key: loop.network.state_dict()[key].clone()
        for key in ("Conv2d_1a_3x3.conv.weight", "AuxLogits.fc.weight")
    }
    list(loop.epochs())
    assert folder.result().outcome == "complete"
    assert not any(torch.equal(loop.network.state_dict()[key], before[key]) for key in before)
    assert not from_file or torch.equal(
        before["Conv2d_1a_3x3.conv.weight"], state["Conv2d_1a_3x3.conv.weight"]
    )
    network = SavedModel(folder.model).loaded.backbone
    assert (network.name, network.image_size, network.mean) == ("inception_v3.tv_in1k", 299, (0.5, 0.5, 0.5))


def test_a_weights_files_classifier_is_never_kept(tmp_path):
    file = tmp_path / "w.safetensors"
    donor = build(TINY, tmp_path, classes=3, seed=1)
    safetensors.torch.save_file(donor.state_dict(), file)
    model = build(replace(TINY, weights=str(file)), tmp_path, classes=3, seed=2)
    assert torch.equal(model.conv1[0].weight, donor.conv1[0].weight)
    assert not torch.equal(model.fc.weight, donor.fc.weight)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model(name="resnet81"), "not a timm model. Did you mean resnet"),
        (Model(name="resnet18.nope"), "not a timm model"),
        (Model(image_size=32), "cannot run with model.image_size 32"),
        (Model(name="resnet18", args={"nope": 1}), "nope"),
        (Model(name="test_resnet"), "cannot be fetched"),
        (replace(TINY, weights="other.pt"), "does not fit"),
        (replace(TINY, weights="pickled.pt"), "not a file of plain tensors"),
        (replace(TINY, weights="absent.pt"), "there is no file"),
    ],
)
def test_a_model_that_cannot_work_is_bad_input(tmp_path, model, message):
    torch.save({"w": torch.zeros(1)}, tmp_path / "other.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pt")
    model = replace(model, weights=str(tmp_path / model.weights)) if model.weights.endswith(".pt") else model
    with pytest.raises(BadInput, match=message):
        backbone = open_backbone(describe_backbone(model, for_training=True))
        backbone.meta_model()
        backbone.check_weights(StoragePath(str(tmp_path)))


@pytest.mark.slow
def test_a_trial_runs_in_plain_python(images, tmp_path):
    folder = trial(tmp_path, images)
    banned = ["ray", "pydantic", "mlflow", "optuna", "sklearn", "psutil"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({banned})); "
        "runpy.run_module('trainables.trial', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, folder.path.url], check=True, capture_output=True)
    assert folder.result().outcome == "complete"


def test_a_network_that_starts_with_a_strided_pointwise_convolution_trains(tmp_path, images):
    model = Model(name="fastvit_t8", weights="random", image_size=64)
    assert finished(tmp_path, images, model=model, max_epochs=1).result().epochs == 1
