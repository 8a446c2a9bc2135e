"""Mixed precision, with a CPU made to compute as a GPU would."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import CPU, trial
from tests.two_processes import weights_after_an_epoch
from trainables.backbones.network import EncoderNetwork
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.inference.forward import BeforeHead, Head
from trainables.precision import Inference
from trainables.trial import run_trial
from trainables.worker import Worker

HALF_TYPES = [torch.bfloat16, torch.float16]


def computing_in(dtype, monkeypatch):
    monkeypatch.setattr(
        Worker, "mixed_dtype", lambda _, network, precision="auto": dtype if precision == "auto" else None
    )


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_close_classes_do_not_tie(dtype):
    classifier = nn.Linear(1, 2)
    classifier.weight.data = torch.tensor([[10.0], [10.001]])
    classifier.bias.data.zero_()
    network = EncoderNetwork(nn.Identity(), classifier)
    scores = Head.of(network).scores(Inference(BeforeHead(network), dtype)(torch.ones(1, 1)))
    assert scores.tolist() == [pytest.approx([10, 10.001], abs=1e-5)]


def test_a_batch_that_overflows_fp16_is_computed_in_fp32():
    encoder = nn.Linear(1, 1, bias=False)
    encoder.weight.data.fill_(1000)
    assert Inference(encoder, torch.float16)(torch.tensor([[1000.0]])).item() == 1e6


def test_the_solvers_do_not_inherit_tf32():
    Inference(nn.Linear(1, 1), torch.bfloat16)(torch.ones(1, 1))
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("dtype", "name"), list(zip(HALF_TYPES, ["bf16", "fp16"], strict=True)))
def test_a_probe_on_such_features_is_near_fp32_and_says_what_it_used(
    tmp_path, images, monkeypatch, dtype, name
):
    exact = trial(tmp_path / "fp32", images, method="probe")
    run_trial(exact, CPU)
    computing_in(dtype, monkeypatch)
    mixed = trial(tmp_path / name, images, method="probe")
    run_trial(mixed, CPU)
    assert (exact.result().hardware.precision, mixed.result().hardware.precision) == ("fp32", name)
    assert not np.array_equal(mixed.scores()["test"], exact.scores()["test"])
    assert list(mixed.scores()["test"].argmax(1)) == list(exact.scores()["test"].argmax(1))


def test_fp16_scales_its_loss_and_keeps_the_scale_in_the_checkpoint(tmp_path, images, monkeypatch):
    computing_in(torch.float16, monkeypatch)
    folder = trial(tmp_path, images, optimizer="rmsprop")
    first = TrainingLoop(TrialData(folder), CPU)
    first.stepper.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # so high that it must come down
    epochs = first.epochs()
    assert np.isfinite(next(epochs).train_loss)
    epochs.close()
    resumed = TrainingLoop(TrialData(folder), CPU)
    assert resumed.stepper.scaler.get_scale() == first.stepper.scaler.get_scale() < 2.0**20


def test_sgd_recovers_from_a_first_step_that_overflows(tmp_path, images, monkeypatch):
    computing_in(torch.float16, monkeypatch)
    loop = TrainingLoop(TrialData(trial(tmp_path, images, optimizer="sgd", clip_norm=5.0)), CPU)
    loop.stepper.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-16)
    # What `empty_like` leaves is otherwise a matter of luck.
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    loop.train_epoch(1, loop.micro_batches(1))
    assert loop.stepper.scaler.get_scale() == 2.0**8
    assert all(parameter.isfinite().all() for parameter in loop.network.parameters())


@pytest.mark.slow
def test_workers_whose_hardware_differs_keep_the_same_weights(tmp_path, images):
    folder = trial(tmp_path, images, optimizer="sgd", piece_size=4)
    first, second = weights_after_an_epoch(folder, tmp_path, "gloo", [torch.bfloat16, torch.float16])
    torch.testing.assert_close(first, second, atol=0, rtol=0)
