"""From a name or a spec to the library that can load it. A library is imported only when a backbone needs it."""

import json
from dataclasses import replace
from functools import lru_cache

from torch import nn

from search_spaces.config.keys import from_dict
from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath, resolve_path
from trainables.backbones import cifar_backbone, open_clip_backbone, own_backbone, transformers_backbone
from trainables.backbones.backbone import Backbone, LoadedNetwork
from trainables.backbones.sources import find_source


def describe_backbone(model: Model, for_training: bool, folder: str = ".") -> BackboneSpec:
    """Fill in what the settings leave to the library. Their paths start from `folder`."""
    return replace(
        _ask_library(model, for_training, folder),
        decode=model.decode,
        pixel_range=model.pixel_range,
        views=model.views,
    )


def _ask_library(model: Model, for_training: bool, folder: str) -> BackboneSpec:
    if model.weights not in ("pretrained", "random"):
        model = replace(model, weights=resolve_path(model.weights, folder))
    if model.name == cifar_backbone.NAME:
        return cifar_backbone.describe(model)
    if own_backbone.is_own_network(model.name):
        return own_backbone.describe(model, folder)
    source = find_source(model.name, folder)
    if source is None:
        from trainables.backbones import timm_backbone

        return timm_backbone.describe_name(model, for_training)
    config_name, config = source.configuration()
    if config_name == "open_clip_config.json":
        return open_clip_backbone.describe(model, source, config)
    if "architecture" in config:
        from trainables.backbones import timm_backbone

        return timm_backbone.describe(model, source, config, for_training)
    if "model_type" in config:
        return transformers_backbone.describe(model, source, config)
    if "longtail" in config:
        raise BadInput(
            f"model.name: {source} is an exported model. To start from its backbone, add /backbone."
        )
    raise BadInput(
        f"model.name: the config.json of {source} was not made for timm, transformers or open_clip."
    )


def open_backbone(spec: BackboneSpec) -> Backbone:
    """Return the backbone that a spec stands for."""
    if spec.library == "transformers":
        return transformers_backbone.TransformersBackbone(spec)
    if spec.library == cifar_backbone.CifarBackbone.library:
        return cifar_backbone.CifarBackbone(spec)
    if spec.library == own_backbone.OwnBackbone.library:
        return own_backbone.OwnBackbone(spec)
    if spec.library == "open_clip":
        return open_clip_backbone.OpenClipBackbone(spec)
    from trainables.backbones import timm_backbone

    return timm_backbone.TimmBackbone(spec)


def load_pretrained_model(name: str, nearby_names: list[str]) -> LoadedNetwork:
    """Load a published model with its own classifier. If there is none, suggest one of the nearby names."""
    from trainables.backbones import timm_backbone

    return timm_backbone.load_pretrained(name, nearby_names)


@lru_cache(maxsize=1)
def _build_frozen_encoder(spec_json: str, cache: StoragePath) -> nn.Module:
    return open_backbone(from_dict(BackboneSpec, json.loads(spec_json))).starting_encoder(cache)


def frozen_encoder(spec: BackboneSpec, cache: StoragePath) -> nn.Module:
    """Build a backbone as it starts, once per process. Callers share it, so they must not change it."""
    return _build_frozen_encoder(json.dumps(vars(spec.frozen())), cache)
