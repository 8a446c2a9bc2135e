"""The network that a fine-tune trains, its batch norm, and the form in which it is saved."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from search_spaces.trials import TrialSpec
from storage.fs.paths import StoragePath
from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.libraries import open_backbone
from trainables.backbones.weights import StateDict
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatchDataset, load_micro_batches
from trainables.data.order import Draw, worker_orders
from trainables.recipes.cosine import CosineClassifier
from trainables.recipes.recipe import Recipe
from trainables.worker import Worker

# The statistics of a few thousand images are as good as those of all (Wu and Johnson 2021).
MOST_MICRO_BATCHES = 100


def build_network(spec: TrialSpec, recipe: Recipe, classes: int, cache: StoragePath) -> nn.Module:
    """Build the network in its library's own form, unless it needs what that form cannot hold."""
    backbone = open_backbone(spec.model)
    part = recipe.giver_of("classifier")
    if part is None and spec.model.views == "one":
        return backbone.build(classes, spec.seed, cache, spec.training.init)
    return backbone.build_layered(
        part.classifier if part else nn.Linear, classes, spec.seed, cache, spec.training.init
    )


def as_saved(network: Any, state: StateDict, spec: TrialSpec, classes: int) -> StateDict:
    """Make the trained weights end in a linear layer, which remedies and calibration can work on."""
    classifier = network.get_classifier()
    if "classifier" in spec.own_hooks:
        renamed = {
            f"own_{key}" if key.startswith("classifier.") else key: value for key, value in state.items()
        }
        return renamed | LinearClassifier(torch.eye(classes), torch.zeros(classes)).as_layers()
    return classifier.fold(state) if isinstance(classifier, CosineClassifier) else state


def layers_with_statistics(network: nn.Module) -> list[nn.Module]:
    """List the batch-norm layers that have seen images. A new layer has no statistics that could be frozen."""
    return [
        layer
        for layer in network.modules()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None and layer.running_mean.any()
    ]


def recompute_statistics(network: nn.Module, dataset: MicroBatchDataset, draw: Draw, worker: Worker) -> None:
    """Replace the running statistics by their plain average over the epoch's first crops, at the present weights."""
    spec = dataset.spec
    all_orders = worker_orders(draw._replace(partners=draw.rows[:0], views=1), spec.training)
    first, *others = itertools.islice(all_orders, MOST_MICRO_BATCHES)
    # Each micro-batch counts the same, so a short one at the end is left out.
    orders = [first, *(order for order in others if len(order.rows) >= len(first.rows))]
    colour = ColourTransform(spec.model.mean, spec.model.std).to(worker.device)
    inputs = (
        colour(micro_batch.pixels.to(worker.device), micro_batch.jitter.to(worker.device))
        for micro_batch in load_micro_batches(dataset, orders, worker)
    )
    update_bn(inputs, network)
