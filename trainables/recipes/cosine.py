"""The cosine classifier, as LDAM and LIFT use it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.weights import StateDict

LDAM_SCALE = 30


class CosineClassifier(nn.Module):
    """Scores features by their cosine to each class's weights, times a scale."""

    def __init__(self, weight: Tensor, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(functional.normalize(weight, dim=1))
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        # bf16 would round a cosine by 0.004, and so a score by a tenth.
        with torch.autocast(features.device.type, enabled=False):
            unit = functional.normalize(features.float(), dim=1)
            return functional.linear(unit, self.scale * functional.normalize(self.weight, dim=1))

    def fold(self, state: StateDict) -> StateDict:
        """Turn a network's state into that of a linear layer on unit features, which remedies can work on."""
        weight = self.scale * functional.normalize(state["classifier.weight"], dim=1)
        linear = LinearClassifier(weight, torch.zeros(len(weight)))
        return state | linear.as_layers() | {"centre": torch.zeros(weight.shape[1])}


class Cosine:
    """`training.classifier: cosine`."""

    def classifier(self, width: int, classes: int) -> nn.Module:
        return CosineClassifier(torch.empty(classes, width).uniform_(-1, 1), LDAM_SCALE)
