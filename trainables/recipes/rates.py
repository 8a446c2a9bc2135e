"""A learning rate for each layer: `training.classifier_lr` and `training.layer_decay`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from search_spaces.config.training import Training
from trainables.backbones.network import transformer_blocks

# A network without transformer blocks is cut into this many runs of tensors, as timm cuts one that names no layers.
USUAL_LAYERS = 12


def layers_below_top(network: nn.Module, parameters: list[nn.Parameter]) -> list[int]:
    """Count, for each parameter in the network's order, the layers between it and the classifier."""
    blocks = [block for block, _ in transformer_blocks(network)]
    if not blocks:
        return (USUAL_LAYERS - np.arange(len(parameters)) * USUAL_LAYERS // len(parameters)).tolist()
    block_of = {parameter: index for index, block in enumerate(blocks) for parameter in block.parameters()}
    below = []
    index = -1  # the embeddings come before the first block
    for parameter in parameters:
        index = block_of.get(parameter, index)
        is_above_blocks = index == len(blocks) - 1 and parameter not in block_of
        below.append(0 if is_above_blocks else len(blocks) - index)
    return below


@dataclass(frozen=True)
class LayerRates:
    """Gives the classifier its own rate, and each layer under it a share of the next one's (Bao et al. 2022)."""

    training: Training

    def parameter_groups(self, network: Any) -> list[dict[str, Any]]:
        training = self.training
        classifier = set(network.get_classifier().parameters())
        others = [parameter for parameter in network.parameters() if parameter not in classifier]
        below = dict(zip(others, layers_below_top(network, others), strict=True))
        by_rate = defaultdict(list)
        for parameter in network.parameters():
            rate = training.lr * training.layer_decay ** below.get(parameter, 0)
            by_rate[(training.classifier_lr or rate) if parameter in classifier else rate].append(parameter)
        return [{"params": parameters, "lr": rate} for rate, parameters in by_rate.items()]


class OneRate:
    """Trains all layers at `training.lr`."""

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        return [{"params": list(network.parameters())}]
