"""A user's network as an encoder. An exported model carries a copy of this file."""

import inspect
import json
import runpy
from collections.abc import Callable
from typing import Any

from safetensors.torch import load_file
from torch import nn

# A function that asks for the number of classes is given this one, by which its classifier is then known.
MARKER_CLASSES = 1009


def encoder_from(function: Callable[..., nn.Module], args: dict[str, Any]) -> nn.Module:
    """Call a user's function. If it builds a whole network, take its classifier away."""
    asked = {"classes", "num_classes"} & inspect.signature(function).parameters.keys()
    network = function(**dict.fromkeys(asked, MARKER_CLASSES), **args)
    if not isinstance(network, nn.Module):
        raise TypeError(f"the function must return a torch.nn.Module, and not {type(network).__name__}")
    classifiers = [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == MARKER_CLASSES
    ]
    if asked and len(classifiers) != 1:
        raise ValueError("a network that is given the number of classes must end in one torch.nn.Linear")
    if asked:
        network.set_submodule(classifiers[0], nn.Identity())
    return network


def load_encoder(folder: str) -> nn.Module:
    """Load an exported model's `backbone` folder."""
    with open(f"{folder}/config.json", encoding="utf-8") as file:
        config = json.load(file)
    encoder = encoder_from(runpy.run_path(f"{folder}/network.py")[config["function"]], config["args"])
    encoder.load_state_dict(load_file(f"{folder}/model.safetensors"))
    return encoder
