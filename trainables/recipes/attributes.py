"""Saving what a user's recipe remembers besides its parameters, so that a resumed trial continues exactly."""

import io
import pickle
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from trainables.recipes.recipe import Recipe

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}


def _holders(recipe: Recipe, network: nn.Module) -> list[object]:
    """List the user's objects: the parts themselves, and the layers in them that are not the network's."""
    of_network = set(network.modules())
    own_modules = recipe.trained[len(recipe.parts) - len(recipe.own) :]
    layers = [layer for module in own_modules for layer in module.modules() if layer not in of_network]
    return [*recipe.own, *(layer for layer in layers if not any(layer is part for part in recipe.own))]


def _living_objects(recipe: Recipe, network: nn.Module, optimizer: object) -> list[object]:
    """List what a resumed trial builds again. An attribute that refers to one of these must still do so."""
    return [
        *network.modules(),
        *network.parameters(),
        *recipe.modules(),
        *recipe.parameters(),
        *recipe.own,
        optimizer,
    ]


def save_attributes(recipe: Recipe, network: nn.Module, optimizer: object) -> dict[str, Any]:
    """Pickle the attributes, with their tensors apart, since those may come back on another device."""
    living = {id(each): index for index, each in enumerate(_living_objects(recipe, network, optimizer))}
    tensors: dict[int, Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[str, int] | None:
            if id(value) in living:
                return "living", living[id(value)]
            if isinstance(value, Tensor):
                tensors.setdefault(id(value), value)
                return "cpu" if value.device.type == "cpu" else "device", list(tensors).index(id(value))
            return None

    attributes = [
        {
            name: value
            for name, value in getattr(holder, "__dict__", {}).items()
            if not isinstance(value, FunctionType | MethodType | ModuleType)
            and not (isinstance(holder, nn.Module) and name in MODULE_INTERNALS)
        }
        for holder in _holders(recipe, network)
    ]
    pickled = io.BytesIO()
    Pickler(pickled).dump(attributes)
    return {
        "pickled": torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8),
        "tensors": [tensor.detach().to("cpu", copy=True) for tensor in tensors.values()],
        "modes": [module.training for module in (*network.modules(), *recipe.modules())],
    }


def restore_attributes(
    saved: dict[str, Any], recipe: Recipe, network: nn.Module, optimizer: object, device: torch.device
) -> None:
    """Undo `save_attributes`. This unpickles, but only in a trial that runs the user's code anyway."""
    living = _living_objects(recipe, network, optimizer)
    restored: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[str, int]) -> object:
            kind, index = reference
            if kind == "living":
                return living[index]
            return restored.setdefault(index, saved["tensors"][index].to("cpu" if kind == "cpu" else device))

    attributes = Unpickler(io.BytesIO(saved["pickled"].numpy().tobytes())).load()
    for holder, values in zip(_holders(recipe, network), attributes, strict=True):
        if values:
            vars(holder).update(values)
    for module, mode in zip((*network.modules(), *recipe.modules()), saved.get("modes", ()), strict=False):
        module.training = mode
