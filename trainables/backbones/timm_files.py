"""timm's files: its pretrained weights on the hub, and model folders in the layout that it loads."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath
from trainables.backbones.backbone import LoadedNetwork
from trainables.backbones.model_config import TIMM_FORMAT, preprocessing_config
from trainables.backbones.sources import Unreachable
from trainables.backbones.weights import AUXILIARY_PREFIX, StateDict, read_safetensors, write_safetensors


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


def architecture_of(spec: BackboneSpec) -> str:
    """Return the name by which timm builds a backbone."""
    return str(json.loads(spec.config)["architecture"]) if spec.config else spec.name


def pretrained_classes(config: dict[str, object]) -> list[str]:
    """List the classes of a timm model's own classifier, in the order of its scores."""
    if names := config.get("label_names"):
        return list(names)  # type: ignore[call-overload]
    subset = infer_imagenet_subset(config)
    if subset is None:
        raise BadInput(
            f"{config.get('architecture')}.{config.get('tag')} has no classifier with known classes."
        )
    return list(ImageNetInfo(subset).label_names())


def pretrained_source(name: str) -> dict[str, str]:
    """Tell timm where a tag's weights are. The hub is asked only if they are not in its cache."""
    from huggingface_hub import hf_hub_download

    config = timm_config(name)
    if not config.has_weights:
        raise BadInput(
            f"timm has no pretrained weights for {name}. Set model.weights to random or to a file."
        )
    if not config.hf_hub_id:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    files = ["model.safetensors", config.hf_hub_filename or "pytorch_model.bin"]
    download = partial(hf_hub_download, repository, revision=revision or None)
    for file in files:
        with suppress(Exception):
            return {"file": download(file, local_files_only=True)}
    errors = []
    for file in files:
        try:
            return {"file": download(file)}
        except Exception as error:
            errors.append(error)
    raise Unreachable(
        f"The weights of {name} are not cached and cannot be fetched from huggingface.co/{repository} "
        f"({type(errors[0]).__name__}). Connect to the internet, or set model.weights to a file or to random."
    )


def create_pretrained(name: str, **args: Any) -> nn.Module:
    """Build a timm model with its own weights and its own classifier."""
    source = pretrained_source(name)
    # The hub's copies are plain state dicts, even for tags whose first release was not.
    overlay = {**source, "custom_load": False} if source else None
    network: nn.Module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **args)
    return network


def save_network(
    folder: StoragePath,
    spec: BackboneSpec,
    state: StateDict,
    classes: Sequence[str],
    about: Mapping[str, Any] | None,
) -> None:
    """Write a folder that timm loads. Inception's auxiliary classifier serves only training, and is left out."""
    original = timm_config(architecture_of(spec))
    layers = {"first_conv": original.first_conv, "classifier": original.classifier}
    config = {
        "architecture": original.architecture,
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": {key: value for key, value in spec.args.items() if key != "aux_logits"},
        "pretrained_cfg": preprocessing_config(spec) | layers,
    }
    if about is not None:
        config["longtail"] = {"format": TIMM_FORMAT, "started_from": spec.name, **about}
    (folder / "config.json").write_json(config)
    tensors = {key: value for key, value in state.items() if not key.startswith(AUXILIARY_PREFIX)}
    write_safetensors(folder / "model.safetensors", tensors)


def load_network(folder: StoragePath, config: Mapping[str, Any]) -> LoadedNetwork:
    """Read what `save_network` wrote."""
    preprocessing = config["pretrained_cfg"]
    spec = BackboneSpec(
        name=config["longtail"]["started_from"],
        args=config["model_args"],
        weights="random",
        image_size=preprocessing["input_size"][-1],
        source_size=None,
        eval_crop="full" if preprocessing["crop_mode"] == "squash" else preprocessing["crop_pct"],
        interpolation=preprocessing["interpolation"],
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
        config=json.dumps({"architecture": config["architecture"]}),
    )
    network = timm.create_model(config["architecture"], num_classes=config["num_classes"], **spec.args)
    with folder.trying("load the weights in"):
        network.load_state_dict(read_safetensors(folder / "model.safetensors"))
    return LoadedNetwork(network.eval(), spec, config["label_names"])
