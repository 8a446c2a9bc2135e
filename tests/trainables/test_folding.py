"""The rewrites of frozen batch norm, against the plain network's outputs and gradients."""

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainables.finetune.folding import folded_batch_norm

CPU = torch.device("cpu")


def frozen(network):
    """Give batch norm values of its own, and compute in fp64, so that only an exact rewrite agrees."""
    torch.manual_seed(0)
    for layer in network.train().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
            for values in (layer.weight, layer.running_var):
                nn.init.uniform_(values, 0.7, 1.3)
            for values in (layer.bias, layer.running_mean):
                nn.init.uniform_(values, -0.2, 0.2)
    return network.double()


def outputs_and_gradients(network, size):
    torch.manual_seed(1)
    pixels = torch.randn(2, 3, size, size, dtype=torch.float64, requires_grad=True)
    network.zero_grad()
    with torch.profiler.profile() as profile:
        outputs = network(pixels)
    outputs.square().sum().backward()
    kernels = {event.key: event.count for event in profile.key_averages()}
    return [outputs, pixels.grad, *(parameter.grad for parameter in network.parameters())], kernels


def compare(network, size):
    plain, plain_kernels = outputs_and_gradients(network, size)
    with folded_batch_norm(network, CPU):
        folded, kernels = outputs_and_gradients(network, size)
    for ours, theirs in zip(folded, plain, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 * float(theirs.detach().abs().max()))
    return plain_kernels, kernels


def test_inception_has_each_rewrite_and_the_same_outputs_and_gradients():
    # At this size its last maps have one pixel, so that most taps meet only padding.
    plain, folded = compare(frozen(timm.create_model("inception_v3", num_classes=3)), 80)
    assert folded["aten::batch_norm"] < plain["aten::batch_norm"] == 94
    assert folded["aten::conv2d"] + folded["aten::linear"] < plain["aten::conv2d"]
    assert folded["aten::avg_pool2d"] == plain["aten::avg_pool2d"]


def test_a_relu_runs_after_its_max_pool():
    network = frozen(timm.create_model("test_resnet", num_classes=3))
    with folded_batch_norm(network, CPU), torch.profiler.profile() as profile:
        network(torch.zeros(1, 3, 32, 32, dtype=torch.float64))
    kernels = [event.name for event in profile.events() if not event.cpu_parent]
    assert kernels[kernels.index("aten::max_pool2d") + 1] == "aten::relu_"


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_byobnet", "mobilenetv3_small_050"]
)
def test_other_families_agree_too(name):
    plain, folded = compare(frozen(timm.create_model(name, num_classes=3, drop_path_rate=0.2)), 64)
    assert folded.get("aten::batch_norm", 0) < plain["aten::batch_norm"]


def test_a_layer_that_trains_or_has_a_hook_is_left_alone_and_the_network_stays_plain():
    network = frozen(timm.create_model("test_resnet", num_classes=3))
    compare(network, 32)
    seen = []
    network.layer1[0].bn1.register_forward_hook(lambda *_: seen.append(True))
    network.bn1.train()
    compare(network, 32)
    assert (len(seen), network.bn1.num_batches_tracked) == (2, 2)
    assert not any("forward" in vars(module) for module in network.modules())


def test_a_users_own_forward_still_decides_at_each_pass_and_may_checkpoint():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = timm.create_model("test_resnet", num_classes=3)
            self.passes = 0

        def forward(self, pixels):
            self.passes += 1
            return checkpoint(self.inner, pixels, use_reentrant=False)

    network = frozen(Own())
    plain, folded = compare(network, 32)
    assert network.passes == 2
    assert folded.get("aten::batch_norm", 0) < plain["aten::batch_norm"]
