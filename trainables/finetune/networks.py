"""The network that a fine-tune trains, and the form in which it is saved."""

from typing import Any

import torch
from torch import nn

from search_spaces.trials import TrialSpec
from storage.fs.paths import StoragePath
from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.libraries import open_backbone
from trainables.backbones.weights import StateDict
from trainables.recipes.cosine import CosineClassifier
from trainables.recipes.recipe import Recipe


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
