"""Trials on a pretended GPU, which refuses tensors on the wrong device and counts the waits for the host."""

import itertools

import pytest
import torch

from search_spaces.config.settings import Dataset, Model
from search_spaces.config.training import ClassifierStage, Mix
from tests.pretended_gpu import GPU, pretending
from tests.support import CPU, trial
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial
from trainables.worker import Worker

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*pin_memory")
SKEWED = Dataset(shape="head_tail", classes=4, head_classes=2, head_images=8, tail_images=3)


@pytest.fixture
def gpu(monkeypatch):
    with pretending(monkeypatch) as pretended:
        yield pretended


def test_the_pretence_refuses_what_a_gpu_refuses(gpu):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        (2 * values).numpy()
    assert (values.sum().item(), values.cpu().numpy().sum(), len(values[values > 0])) == (3, 3, 3)
    assert len(gpu.syncs) == 3


@pytest.mark.parametrize("method", ["finetune", "svm", "probe", "adapter"])
def test_a_trial_and_its_remedies_keep_each_tensor_on_its_device(tmp_path, images, backbones, gpu, method):
    model = Model(name=str(backbones / ("dinov2" if method == "adapter" else "resnet")))
    options = {"max_epochs": 1, "init": "probe", "batch_norm": "recomputed", "loss": "logit_adjusted"}
    options |= {"ema": 0.9} | (
        {"classifier_stage": ClassifierStage(kind="mislas", epochs=1)} if method == "finetune" else {}
    )
    folder = trial(tmp_path, images, method=method, model=model, dataset=SKEWED, **options)
    run_trial(folder, Worker(threads=1))
    fit_remedies(folder, ["logit_adjust", "tau_norm", "ncm", "crt", "lws"], Worker(threads=1))
    assert folder.result().hardware.device == "cuda"


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "clip_norm": 1.0, "batch_norm": "frozen"},
        {"optimizer": "adamw", "loss": "logit_adjusted", "piece_size": 4},
        {"optimizer": "rmsprop", "loss": "class_balanced", "label_smoothing": 0.1},
        {"loss": "ldam", "classifier": "cosine", "reweight_from": 1, "mix": Mix(kind="remix")},
        {"loss": "focal", "mix": Mix(kind="cmo"), "max_epochs": 9, "ema": 0.9, "layer_decay": 0.5},
        {"mix": Mix(kind="cutmix")},
    ],
)
def test_an_update_never_waits_for_the_gpu(tmp_path, images, gpu, options):
    loop = TrainingLoop(TrialData(trial(tmp_path, images, dataset=SKEWED, **options)), Worker(threads=1))
    micro_batches = iter(list(itertools.islice(loop.micro_batches(1), 4)))
    loop.stepper.objective.train()
    gpu.syncs.clear()
    losses = [loop.stepper.update(micro_batches, lr=0.01) for _ in range(2)]
    assert [loss.device for loss in losses] == [GPU, GPU]
    assert gpu.syncs == []


def test_a_gpu_leaves_later_work_its_threads(gpu, monkeypatch):
    monkeypatch.setattr("trainables.worker.usable_cores", lambda: 2)
    torch.set_num_threads(2)
    Worker().set_threads()
    assert (Worker().device, Worker().threads) == (GPU, 2)


def test_a_gpu_without_kernels_is_not_used(monkeypatch):
    """A V100 is counted by torch, and fails at its first kernel."""

    class NoKernels(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.add:
                raise torch.AcceleratorError("CUDA error: no kernel image is available for execution")
            return function(*args, **kwargs or {})

    with pretending(monkeypatch), NoKernels():
        assert Worker().device == CPU.device
