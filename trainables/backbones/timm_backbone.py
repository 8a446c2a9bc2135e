"""Networks: what `model` settings mean in timm, and a model ready to train."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import timm
import torch
from torch import nn

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput, did_you_mean, name_some
from search_spaces.hashing import digest
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from trainables.backbones.weights import (
    State,
    pretrained_model,
    pretrained_source,
    read_weights,
    staged_weights,
)

AUXILIARY_HEAD = "AuxLogits."
AUXILIARY_SIZE = 299
RESERVED_ARGS = {
    "num_classes",
    "pretrained",
    "checkpoint_path",
    "in_chans",
    "features_only",
    "pretrained_cfg",
}


def timm_config(name: str) -> Any:
    """Return timm's description of a model, by a name with or without its tag."""
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None:
        known = timm.list_models() + timm.list_pretrained()
        raise BadInput(f"model.name: {name!r} is not a timm model.{did_you_mean(name, known)}")
    return config


def describe_network(model: Model, method: str) -> BackboneSpec:
    """Fill in what the settings leave to timm. `model.weights`, if a file, is absolute by now."""
    config = timm_config(model.name)
    size = model.image_size or config.input_size[-1]
    if reserved := RESERVED_ARGS & model.args.keys():
        raise BadInput(f"model.args cannot set {', '.join(sorted(reserved))}: Longtail does.")
    args = dict(model.args)
    if config.fixed_input_size and size != config.input_size[-1]:
        args.setdefault("img_size", size)
    # Inception's auxiliary head is the paper's recipe, but it serves only training, and needs 299 pixels.
    if (
        config.architecture == "inception_v3"
        and args.pop("aux_logits", size >= AUXILIARY_SIZE)
        and method != "svm"
    ):
        args["aux_logits"] = True
    file = None if model.weights in ("pretrained", "random") else StoragePath(model.weights)
    if file and file.kind() != "file":
        raise BadInput(f"model.weights: there is no file {file}. Use pretrained, random, or a file's path.")
    return BackboneSpec(
        name=config.architecture + (f".{config.tag}" if config.tag else ""),
        args=args,
        weights=digest(file.read()) if file else model.weights,
        weights_file=file.url if file else None,
        image_size=size,
        source_size=model.source_size or 2 * size,
        eval_crop=model.eval_crop,
        interpolation=config.interpolation,
        mean=tuple(config.mean),
        std=tuple(config.std),
    )


def outline(network: BackboneSpec) -> nn.Module:
    """Build a model without values, and check on shapes alone that its arguments and image size fit."""
    try:
        with torch.device("meta"):
            model = timm.create_model(network.name, num_classes=2, **network.args)
            model.eval()(torch.zeros(2, 3, network.image_size, network.image_size))
    except NotImplementedError:  # a few layers cannot run on shapes alone
        model = timm.create_model(network.name, num_classes=2, **network.args)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise BadInput(
            f"{network.name} cannot run with model.image_size {network.image_size} and model.args "
            f"{json.dumps(network.args)}: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
        ) from None
    return model


def check_weights(model: nn.Module, network: BackboneSpec, cache: StoragePath) -> None:
    """Fetch the starting weights, and check that they fit the model's outline."""
    if network.weights == "pretrained":
        pretrained_source(network.name)
    elif network.weights != "random":
        _backbone_for(model, network, cache)


def last_layer_name(model: Any) -> str | None:
    """Name the last layer, if it is a single linear map."""
    last = model.get_classifier()
    linear = isinstance(last, nn.Linear) or (isinstance(last, nn.Conv2d) and last.kernel_size == (1, 1))
    return (
        next(name for name, module in model.named_modules() if module is last)
        if linear and last.bias is not None
        else None
    )


def last_layer(model: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the last layer's weights, a row per class, and its biases."""
    last = model.get_submodule(str(last_layer_name(model)))
    return last.weight.detach().flatten(1), last.bias.detach()  # type: ignore[operator]


def with_last_layer(model: nn.Module, weight: torch.Tensor, bias: torch.Tensor) -> State:
    """Return the model's weights with another last layer."""
    name, state = last_layer_name(model), dict(model.state_dict())
    weight = weight.reshape(len(weight), *state[f"{name}.weight"].shape[1:])
    return state | {f"{name}.weight": weight, f"{name}.bias": bias}


@lru_cache(maxsize=2)
def _starting_weights(name: str, args: str, weights: str, files: tuple[StoragePath, ...]) -> State:
    """Load weights once for all the trials that a process runs."""
    if weights == "pretrained":
        return dict(pretrained_model(name, **json.loads(args)).state_dict())
    return read_weights(list(files), weights)


def _backbone_for(model: Any, network: BackboneSpec, cache: StoragePath) -> State:
    """Pick the starting weights of all layers but the classifiers, which always start afresh."""
    files = (
        (staged_weights(cache, network.weights), StoragePath(network.weights_file))
        if network.weights_file
        else ()
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a head that the tag's weights lack must not depend on what ran before
        state = _starting_weights(network.name, json.dumps(network.args), network.weights, files)
    last = model.get_classifier()
    heads = set(last) if isinstance(last, tuple) else {last}
    fresh = (
        *(f"{name}." for name, module in model.named_modules() if module in heads),
        f"{AUXILIARY_HEAD}fc.",
    )
    own = {key: value for key, value in model.state_dict().items() if not key.startswith(fresh)}
    optional = [key for key in own if key.startswith(AUXILIARY_HEAD) or key.endswith("num_batches_tracked")]
    wrong = [
        key for key in own if (state[key].shape != own[key].shape if key in state else key not in optional)
    ]
    wrong += [key for key in state if key not in own and not key.startswith((*fresh, AUXILIARY_HEAD))]
    if wrong:
        origin = network.weights_file or network.weights
        raise BadInput(
            f"model.weights: {origin} does not fit {network.name}. They differ in {name_some(wrong, 3)}."
        )
    return {key: state[key] for key in own if key in state}


def build_model(
    network: BackboneSpec, classes: int, seed: int, cache: StoragePath, init: str = "default"
) -> nn.Module:
    """Build the network with its starting weights and a new last layer."""
    torch.manual_seed(seed)
    model = timm.create_model(network.name, num_classes=classes, **network.args)
    if init == "goyal":
        for module in model.modules():
            if hasattr(module, "zero_init_last"):
                module.zero_init_last()
        for name, parameter in model.get_classifier().named_parameters():
            nn.init.normal_(parameter, std=0.01) if name.endswith("weight") else nn.init.zeros_(parameter)
    if network.weights != "random":
        model.load_state_dict(_backbone_for(model, network, cache), strict=False)
    return model


def place_on(model: nn.Module, device: torch.device) -> nn.Module:
    """Move a model to its device, in the memory layout that convolutions are fastest in."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def main_output(output: Any) -> torch.Tensor:
    """Take the main head's scores: Inception returns its auxiliary head's as well."""
    return output[0] if isinstance(output, tuple) else output


@contextmanager
def watching_features(model: Any) -> Iterator[list[torch.Tensor]]:
    """Collect what enters the last layer: the pooled activations."""
    seen: list[torch.Tensor] = []
    hook = model.get_classifier().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].flatten(1))
    )
    try:
        yield seen
    finally:
        hook.remove()
