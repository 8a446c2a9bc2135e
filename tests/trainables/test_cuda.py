"""What only a GPU can show. These need neither Ray nor downloaded weights."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.trials import default_inception, make_trial
from search_spaces.config.settings import Dataset, Model
from tests.support import SPLIT, trial
from tests.two_processes import weights_after_an_epoch
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.inference.features import FeatureExtractor
from trainables.linear.svm_solver import penalty_path
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial
from trainables.worker import Worker

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
CPU = Worker(torch.device("cpu"), 2)
EXACT = {"precision": "fp32", "optimizer": "sgd", "lr": 0.01, "batch_size": 12, "piece_size": 4}


def gpu():
    return Worker(threads=3)


@pytest.fixture
def in_fp32(monkeypatch):
    """Leave out mixed precision, so that any difference from a CPU is the device's."""
    monkeypatch.setattr(Worker, "mixed_dtype", lambda *_: None)


def one_epoch(folder, worker, graphs=True):
    loop = TrainingLoop(TrialData(folder), replace(worker, cuda_graphs=graphs))
    loss = loop.train_epoch(1, loop.micro_batches(1))
    return loss, {key: value.cpu() for key, value in loop.network.state_dict().items()}, loop


@pytest.mark.parametrize("graphs", [True, False])
def test_fp32_makes_the_same_updates_as_a_cpu(tmp_path, images, graphs):
    folder = trial(tmp_path, images, **EXACT)  # 21 images: pieces of 4, and one of 5 that no graph covers
    loss, state, loop = one_epoch(folder, gpu(), graphs)
    expected_loss, expected, _ = one_epoch(folder, CPU)
    assert (loop.stepper.graph is not None) == graphs
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    torch.testing.assert_close(state, expected, atol=2e-4, rtol=1e-2)


def test_a_graph_draws_the_same_dropout_as_eager_code(tmp_path, images):
    model = Model(name="test_resnet", weights="random", image_size=32, args={"drop_rate": 0.5})
    folder = trial(tmp_path, images, model=model, **EXACT)
    torch.testing.assert_close(
        one_epoch(folder, gpu())[1], one_epoch(folder, gpu(), False)[1], atol=2e-4, rtol=1e-2
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_mixed_precision_learns_and_resumes(tmp_path, images, optimizer, has_bf16, monkeypatch):
    if not has_bf16:
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    folder = trial(
        tmp_path,
        images,
        max_epochs=20,
        patience=None,
        optimizer=optimizer,
        lr=0.01 if optimizer == "adamw" else 0.05,
    )
    asked = itertools.count()
    run_trial(folder, replace(gpu(), is_asked_to_pause=lambda: next(asked) == 16))  # in the sixth epoch
    assert folder.result() is None
    assert len(folder.history()) == 5
    run_trial(folder, gpu())
    assert folder.result().hardware.device == "cuda"
    assert folder.result().hardware.precision in (("bf16", "fp16") if has_bf16 else ("fp16",))
    assert len(folder.history()) == 20
    assert folder.result().accuracy > 70


@pytest.mark.parametrize("graphs", [True, False])
def test_frozen_batch_norm_clipping_and_ema_make_a_cpus_updates(tmp_path, images, graphs):
    model = default_inception(tmp_path, image_size=80).model
    options = {"batch_norm": "frozen", "clip_norm": 0.05, "ema": 0.9}
    folder = trial(tmp_path, images, model=model, **EXACT | options)
    start = safetensors.torch.load_file(model.weights)
    _, state, loop = one_epoch(folder, gpu(), graphs)
    _, expected, on_cpu = one_epoch(folder, CPU)
    torch.testing.assert_close(state, expected, atol=2e-5, rtol=1e-3)
    averages = [average.cpu() for average in loop.stepper.average.averages]
    torch.testing.assert_close(averages, on_cpu.stepper.average.averages, atol=2e-5, rtol=1e-3)
    assert all(torch.equal(state[key], start[key]) for key in state if "running_" in key)
    moved = torch.cat([(state[key] - start[key]).flatten() for key in state if key.endswith("conv.weight")])
    # Two updates with momentum 0.9, each of a gradient that is clipped
    assert 0 < moved.norm() <= 1.01 * 2.9 * EXACT["lr"] * options["clip_norm"]


def test_the_default_recipe_learns_in_mixed_precision(tmp_path, images):
    settings = default_inception(tmp_path, image_size=80)
    training = replace(settings.training, max_epochs=12, patience=None)
    folder = make_trial(tmp_path / "runs", images, replace(settings, training=training), SPLIT)
    run_trial(folder, gpu())
    first, *_, last = folder.history()
    assert (training.batch_norm, training.clip_norm) == ("frozen", 2)
    assert folder.result().hardware.precision in ("bf16", "fp16")
    assert last.train_loss < first.train_loss


def test_inception_trains_with_its_auxiliary_head(tmp_path, images):
    folder = trial(tmp_path, images, model=Model(weights="random"), max_epochs=2, optimizer="sgd", lr=0.0045)
    run_trial(folder, gpu())
    assert folder.spec().model.args == {"aux_logits": True}
    assert folder.result().outcome == "complete"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_over_nccl_make_a_lone_workers_updates(tmp_path, images):
    folder = trial(tmp_path, images, **EXACT)
    expected = one_epoch(folder, gpu(), graphs=False)[1]
    for weights in weights_after_an_epoch(folder, tmp_path, "nccl"):
        torch.testing.assert_close(dict(weights), expected, atol=2e-4, rtol=1e-2)


def test_nccl_starts_on_one_gpu(tmp_path, images):
    folder = trial(tmp_path, images, **EXACT)
    expected = one_epoch(folder, gpu())[1]
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        loop = TrainingLoop(TrialData(folder), gpu())
        loop.train_epoch(1, loop.micro_batches(1))
        loop.stepper.broadcast_batch_norm_statistics()
    finally:
        torch.distributed.destroy_process_group()
    assert loop.stepper.ddp is not None
    torch.testing.assert_close(
        {key: value.cpu() for key, value in loop.network.state_dict().items()}, expected, atol=2e-4, rtol=1e-2
    )


def test_the_svm_path_matches_a_cpu():
    torch.manual_seed(0)
    targets = torch.arange(7000) % 20
    features = (torch.randn(20, 64)[targets] * 0.6 + torch.randn(7000, 64)).relu()
    paths = (
        penalty_path(features, targets, [0.001, 0.1, 10], torch.device(name)) for name in ("cuda", "cpu")
    )
    for (weight, _), (expected, _) in zip(*paths, strict=True):
        assert (weight.cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("method", ["svm", "finetune"])
@pytest.mark.usefixtures("in_fp32")
def test_remedies_fit(tmp_path, images, method):
    dataset = Dataset(shape="head_tail", classes=4, head_classes=2, head_images=20, tail_images=2)
    folder = trial(tmp_path, images, method=method, dataset=dataset)
    run_trial(folder, gpu())
    fit_remedies(folder, ["logit_adjust", "tau_norm", "ncm", "crt", "lws", "best"], gpu())
    on_cpu = trial(tmp_path / "cpu", images, method=method, dataset=dataset)
    shutil.copytree(
        folder.path.url, on_cpu.path.url, ignore=shutil.ignore_patterns("remedies"), dirs_exist_ok=True
    )
    fit_remedies(on_cpu, ["ncm"], CPU)
    assert np.allclose(folder.scores("ncm")["test"], on_cpu.scores("ncm")["test"], atol=1e-2)
    assert all(np.isfinite(folder.scores(name)["test"]).all() for name in ("tau_norm", "ncm", "crt", "lws"))


@pytest.mark.parametrize("method", ["probe", "adapter"])
@pytest.mark.usefixtures("in_fp32")
def test_frozen_methods_score_as_on_a_cpu(tmp_path, images, method):
    model = Model(name="test_vit", weights="random", image_size=32)
    scores = []
    for name, worker in (("gpu", gpu()), ("cpu", CPU)):
        folder = trial(tmp_path / name, images, method=method, model=model, select="last", **EXACT)
        run_trial(folder, worker)
        scores.append(torch.from_numpy(folder.scores()["test"]).softmax(dim=1))
    torch.testing.assert_close(*scores, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_features_in_mixed_precision_point_the_way_of_a_cpus(tmp_path, images, name):
    features = []
    for worker in (gpu(), CPU):
        model = Model(name=name, weights="random", image_size=32)
        data = TrialData(trial(tmp_path / worker.device.type, images, method="probe", model=model))
        extractor = FeatureExtractor.of_backbone(data.spec.model, data.folder.cache)
        features.append(extractor.load(data.images("train"), data.images_root, worker))
    assert torch.cosine_similarity(*features).min() > 0.99
