"""Trials on a pretended GPU, which refuses tensors on the wrong device and counts the waits for the host."""

import itertools
from functools import partial

import pytest
import torch

from orchestrator.execution.capacity import Allocation
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.ray.node_checks import NodeReport, inspect_node
from search_spaces.config.settings import Dataset, Model
from search_spaces.config.training import ClassifierStage, Mix
from tests.pretended_gpu import GPU, pretending
from tests.support import CPU, trial
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.finetune.step import Stepper
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial
from trainables.worker import GpuUnusable, Worker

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
    gpu.syncs.clear()
    losses = [loop.stepper.update(micro_batches, lr=0.01) for _ in range(2)]
    assert [loss.device for loss in losses] == [GPU, GPU]
    assert gpu.syncs == []


def test_frozen_batch_norm_costs_no_more_kernel_launches_than_a_plain_loop(tmp_path, images, gpu):
    folder = trial(tmp_path, images, dataset=SKEWED, batch_norm="frozen", batch_size=8, piece_size=4)
    loop = TrainingLoop(TrialData(folder), Worker(threads=1))
    micro_batches = list(itertools.islice(loop.micro_batches(1), 2))
    loop.stepper.update(iter(micro_batches), lr=0.01)  # so that the layers have statistics to freeze
    stepper = Stepper(loop.spec, loop.network, loop.stepper.recipe, loop.worker)
    stepper.update(iter(micro_batches), lr=0.01)

    gpu.launches.clear()
    stepper.update(iter(micro_batches), lr=0.01)
    ours = len(gpu.launches)
    gpu.launches.clear()
    for each in micro_batches:
        stepper.objective(*(tensor.to(GPU) for tensor in (each.pixels, each.jitter, each.targets))).backward()
    stepper.optimizer.step()
    assert ours <= len(gpu.launches) + 8  # for weighting each micro-batch, and adding up their losses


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


class FailingKernels(torch.overrides.TorchFunctionMode):
    """Notes the devices on which a tensor is made, and fails on one of them."""

    def __init__(self, failing):
        super().__init__()
        self.failing = failing
        self.touched = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ones:
            self.touched.append(kwargs["device"])
            if kwargs["device"] == self.failing:
                raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        return function(*args, **kwargs or {})


def test_a_node_is_checked_on_each_of_its_gpus(gpu):
    with FailingKernels("cuda:2"):
        assert inspect_node({}, gpus=2) == NodeReport(working_gpus=2)
        report = inspect_node({}, gpus=4)
    assert (report.working_gpus, "GPU 2: CUDA error: uncorrectable" in report.gpu_problem) == (3, True)


def test_a_worker_tries_only_its_own_gpu_and_never_takes_the_cpu_for_it(gpu):
    with FailingKernels("cuda") as kernels, pytest.raises(GpuUnusable, match="ECC") as raised:
        Allocation(cores=1, on_gpu=True).worker()
    assert kernels.touched == ["cuda"]
    assert JobFailure.of(raised.value).retryable


@pytest.mark.parametrize("switch", [torch.backends, torch.backends.cuda.matmul, torch.backends.cudnn.conv])
def test_a_users_fp32_precision_is_no_error_and_stays(tmp_path, images, gpu, request, switch):
    wanted = "ieee" if switch is torch.backends.cudnn.conv else "tf32"
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = wanted
    folder = trial(tmp_path, images, max_epochs=1)
    run_trial(folder, Worker(threads=1))
    assert (folder.result().outcome, switch.fp32_precision) == ("complete", wanted)
