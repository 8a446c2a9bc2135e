"""timm's files: its pretrained weights on the hub, and model folders in the layout that it loads."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import safetensors.torch
import timm
from torch import nn

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath
from storage.workspace.layout import FORMAT
from trainables.backbones.backbone import LoadedModel, StateDict

AUXILIARY_PREFIX = "AuxLogits."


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
    raise BadInput(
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


def save(
    folder: StoragePath,
    spec: BackboneSpec,
    state: StateDict,
    classes: Sequence[str],
    about: Mapping[str, Any],
) -> None:
    """Write a model folder. Inception's auxiliary classifier serves only training, and is left out."""
    tensors = {
        key: value.cpu().contiguous() for key, value in state.items() if not key.startswith(AUXILIARY_PREFIX)
    }
    (folder / "model.safetensors").write(safetensors.torch.save(tensors))
    original = timm_config(spec.name)
    whole_frame = spec.eval_crop == "full"
    config = {
        "architecture": original.architecture,
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": {key: value for key, value in spec.args.items() if key != "aux_logits"},
        "pretrained_cfg": {
            "input_size": [3, spec.image_size, spec.image_size],
            "interpolation": spec.interpolation,
            "crop_pct": 1.0 if whole_frame else spec.eval_crop,
            "crop_mode": "squash" if whole_frame else "center",
            "mean": spec.mean,
            "std": spec.std,
            "first_conv": original.first_conv,
            "classifier": original.classifier,
        },
        "longtail": {"format": FORMAT, "started_from": spec.name, **about},
    }
    (folder / "config.json").write_json(config)


def load(folder: StoragePath, config: Mapping[str, Any]) -> LoadedModel:
    """Read what `save` wrote."""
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
    )
    network = timm.create_model(config["architecture"], num_classes=config["num_classes"], **spec.args)
    with folder.trying("load the weights in"):
        network.load_state_dict(safetensors.torch.load((folder / "model.safetensors").read()))
    return LoadedModel(network.eval(), spec, config["label_names"])
