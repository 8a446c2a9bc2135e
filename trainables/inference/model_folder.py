"""A model folder: safetensors weights, class names and preprocessing, in the layout that timm loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import timm
from torch import nn

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from storage.fs.tables import read_parquet
from storage.workspace.layout import FORMAT, check_format
from trainables.backbones.timm_backbone import AUXILIARY_HEAD, timm_config
from trainables.backbones.weights import State

SEEN = "seen.parquet"


@dataclass(frozen=True)
class Classifier:
    """A model with what is needed to use it."""

    model: nn.Module
    network: BackboneSpec
    classes: list[str]


def save_model(
    folder: StoragePath, state: State, network: BackboneSpec, classes: Sequence[str], about: Mapping[str, Any]
) -> None:
    """Write a model folder. The auxiliary head serves only training, and is left out."""
    tensors = {
        key: value.cpu().contiguous() for key, value in state.items() if not key.startswith(AUXILIARY_HEAD)
    }
    (folder / "model.safetensors").write(safetensors.torch.save(tensors))
    own, full = timm_config(network.name), network.eval_crop == "full"
    config = {
        "architecture": own.architecture,
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": {key: value for key, value in network.args.items() if key != "aux_logits"},
        "pretrained_cfg": {
            "input_size": [3, network.image_size, network.image_size],
            "interpolation": network.interpolation,
            "crop_pct": 1.0 if full else network.eval_crop,
            "crop_mode": "squash" if full else "center",
            "mean": network.mean,
            "std": network.std,
            "first_conv": own.first_conv,
            "classifier": own.classifier,
        },
        "longtail": {"format": FORMAT, "started_from": network.name, **about},
    }
    (folder / "config.json").write_json(config)


def load_model(folder: StoragePath) -> Classifier:
    """Read a model folder, from any store."""
    config = (folder / "config.json").read_json()
    if (
        not isinstance(config, dict)
        or "longtail" not in config
        or not (folder / "model.safetensors").exists()
    ):
        raise BadInput(
            f"{folder} is not a model folder: give a trial's model/, or what `longtail export` wrote."
        )
    check_format(config["longtail"]["format"], folder)
    seeing, args = config["pretrained_cfg"], config["model_args"]
    network = BackboneSpec(
        name=config["architecture"],
        args=args,
        weights="random",
        image_size=seeing["input_size"][-1],
        source_size=None,
        eval_crop="full" if seeing["crop_mode"] == "squash" else seeing["crop_pct"],
        interpolation=seeing["interpolation"],
        mean=tuple(seeing["mean"]),
        std=tuple(seeing["std"]),
    )
    model = timm.create_model(network.name, num_classes=config["num_classes"], **args)
    with folder.trying("load the weights in"):
        model.load_state_dict(safetensors.torch.load((folder / "model.safetensors").read()))
    return Classifier(
        model.eval(), replace(network, name=config["longtail"]["started_from"]), config["label_names"]
    )


def seen_digests(folder: StoragePath) -> set[str]:
    """Name the images that trained or chose a model. An export lists them; a trial's model lies beside its images."""
    if (folder / SEEN).exists():
        return set(read_parquet(folder / SEEN)["digest"])
    if (images := folder.parent / "images.parquet").exists() and (folder.parent / "spec.json").exists():
        return set(read_parquet(images).query("split != 'test'")["digest"])
    return set()
