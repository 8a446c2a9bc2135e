"""A network's classifier: its last layer, and the features that enter it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from storage.workspace.scores import FactoredScores, Scores, is_worth_factoring
from trainables.backbones.weights import StateDict

FEW_CHANNELS = 4


class LinearClassifier(NamedTuple):
    """A row of weights and a bias for each class."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, network: nn.Module) -> "LinearClassifier":
        """Take a network's own classifier."""
        layer: Any = network.get_submodule(str(linear_classifier_name(network)))
        return cls(layer.weight.detach().flatten(1), layer.bias.detach())

    @classmethod
    def from_layers(cls, layers: StateDict) -> "LinearClassifier":
        """Undo `as_layers`."""
        return cls(layers["classifier.weight"], layers["classifier.bias"])

    def scores(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    def scores_to_keep(self, features: Tensor) -> Scores:
        """Give the scores on the CPU, as their factors where those are smaller."""
        if is_worth_factoring(len(features), *self.weight.shape):
            return FactoredScores(*(tensor.detach().cpu().numpy() for tensor in (features, *self)))
        return self.scores(features).cpu().numpy()

    def as_layers(self) -> StateDict:
        """Name its tensors as an `EncoderNetwork` does."""
        return {"classifier.weight": self.weight, "classifier.bias": self.bias}

    def copy_to(self, device: torch.device) -> "LinearClassifier":
        return LinearClassifier(self.weight.to(device, copy=True), self.bias.to(device, copy=True))


def linear_classifier_name(network: Any) -> str | None:
    """Name the classifier within the network, if it is a single linear map with a bias."""
    layer = network.get_classifier()
    is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
    if not (isinstance(layer, nn.Linear) or is_pointwise) or layer.bias is None:
        return None
    return next(str(name) for name, module in network.named_modules() if module is layer)


def state_with_classifier(network: nn.Module, classifier: LinearClassifier) -> StateDict:
    """Return the network's weights with another classifier."""
    name = linear_classifier_name(network)
    state = dict(network.state_dict())
    shape_of_a_row = state[f"{name}.weight"].shape[1:]
    state[f"{name}.weight"] = classifier.weight.reshape(-1, *shape_of_a_row)
    state[f"{name}.bias"] = classifier.bias
    return state


def has_batch_norm(network: nn.Module) -> bool:
    """Say whether any layer keeps statistics of the batches."""
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules())


def move_to(network: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to its device, in the memory layout that convolutions are fastest in."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        for layer in filter(_crashes_in_channels_last, network.modules()):
            _keep_channels_first(layer)
    return network


def _crashes_in_channels_last(layer: nn.Module) -> bool:
    """On AVX2 processors, torch 2.14 dies in the backward pass of such a layer. FastViT and RepVGG start with one."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels <= FEW_CHANNELS


def _keep_channels_first(layer: Any) -> None:
    layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
    if _channels_first not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_channels_first)


def _channels_first(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].contiguous(),) if torch.is_grad_enabled() else inputs


def main_scores(output: Any) -> Tensor:
    """Take the main classifier's scores: Inception returns its auxiliary classifier's as well."""
    return output[0] if isinstance(output, tuple) else output


def features_of(network: Any, inputs: Tensor) -> Tensor:
    """Run the network, and return what enters its classifier: the pooled activations."""
    entering: list[Tensor] = []
    hook = network.get_classifier().register_forward_pre_hook(
        lambda _, arguments: entering.append(arguments[0])
    )
    try:
        network(inputs)
    finally:
        hook.remove()
    return entering[-1].flatten(1)
