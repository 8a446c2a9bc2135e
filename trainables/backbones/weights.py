"""Starting weights: from the model hub's cache or from a user's file."""

import io
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import timm
import torch

from search_spaces.errors import BadInput
from search_spaces.hashing import digest
from storage.fs.paths import StoragePath

State = dict[str, torch.Tensor]


def pretrained_source(name: str) -> dict[str, str]:
    """Tell timm where a tag's weights are. The hub is asked only if they are not in its cache."""
    config = timm.models.get_pretrained_cfg(name)
    if not config.has_weights:
        raise BadInput(
            f"timm has no pretrained weights for {name}. Set model.weights to random or to a file."
        )
    if not config.hf_hub_id:
        return {}
    from huggingface_hub import hf_hub_download

    repository, _, revision = config.hf_hub_id.partition("@")
    files = ["model.safetensors", config.hf_hub_filename or "pytorch_model.bin"]
    errors = []
    for cached in (True, False):
        for file in files:
            try:
                return {
                    "file": hf_hub_download(
                        repository, file, revision=revision or None, local_files_only=cached
                    )
                }
            except Exception as error:
                errors.append(error)
    raise BadInput(
        f"The weights of {name} are not cached and cannot be fetched from huggingface.co/{repository} "
        f"({type(errors[len(files)]).__name__}). Connect to the internet, or set model.weights to a file or to random."
    )


def pretrained_model(name: str, **args: Any) -> torch.nn.Module:
    """Build a timm model with its own weights and its own classifier."""
    source = pretrained_source(name)
    # The hub's copies are plain state dicts, even for tags whose first release was not.
    overlay = {**source, "custom_load": False} if source else None
    model: torch.nn.Module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **args)
    return model


def parse_weights(data: bytes, origin: StoragePath) -> State:
    """Read a safetensors or PyTorch file, without unpickling anything but tensors and plain values."""
    try:
        if data[8:9] == b"{":
            return safetensors.torch.load(data)
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model"):
            state = state[wrapper] if isinstance(state.get(wrapper), Mapping) else state
        return {key.removeprefix("module."): value for key, value in state.items() if torch.is_tensor(value)}
    except Exception as error:
        raise BadInput(
            f"model.weights: {origin} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from None


def staged_weights(cache: StoragePath, weights_digest: str) -> StoragePath:
    """Say where the workspace keeps a weights file for workers that cannot see the original."""
    return cache / "weights" / weights_digest


def read_weights(places: list[StoragePath], expected: str) -> State:
    """Load the first of these files that has the digest that the trial's id stands for."""
    for place in places:
        if place.exists() and digest(data := place.read()) == expected:
            return parse_weights(data, place)
    raise BadInput(f"model.weights: {places[-1]} has changed or gone since the trial was planned. Run again.")
