"""Backbones from timm: by name, or from a repository or a folder."""

import json
import sys
from functools import lru_cache
from typing import Any

import timm
import torch
from torch import nn

from search_spaces.config.families import INCEPTION, FamilyDefaults
from search_spaces.config.keys import without_sections
from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath
from trainables.backbones.backbone import (
    Backbone,
    LoadedNetwork,
    differing_keys,
    initialise_classifier,
    start_blocks_as_identity,
)
from trainables.backbones.sources import ModelSource
from trainables.backbones.timm_files import (
    AUXILIARY_PREFIX,
    architecture_of,
    create_pretrained,
    pretrained_classes,
    pretrained_source,
    save_network,
    timm_config,
)
from trainables.backbones.weights import StateDict, describe_weights

# Inception's auxiliary classifier cannot run on smaller images.
AUXILIARY_IMAGE_SIZE = 299
RESERVED_ARGS = {
    "num_classes",
    "pretrained",
    "checkpoint_path",
    "in_chans",
    "features_only",
    "pretrained_cfg",
}

ENCODER_LOADER_SOURCE = """\
def load_encoder(folder):
    import timm

    return timm.create_model(f"local-dir:{folder}", pretrained=True)
"""


def describe_name(model: Model, for_training: bool) -> BackboneSpec:
    """Fill in what the settings leave to timm's own list of models."""
    config = timm_config(model.name)
    image_size = model.image_size or config.input_size[-1]
    weights, weights_file = describe_weights(model.weights)
    return BackboneSpec(
        name=f"{config.architecture}.{config.tag}" if config.tag else config.architecture,
        args=_complete_args(model.args, model.weights, config, image_size, for_training),
        weights=weights,
        weights_file=weights_file,
        image_size=image_size,
        source_size=model.source_size or 2 * image_size,
        eval_crop=model.eval_crop,
        interpolation=config.interpolation,
        mean=tuple(config.mean),
        std=tuple(config.std),
    )


def describe(model: Model, source: ModelSource, config: dict[str, Any], for_training: bool) -> BackboneSpec:
    """Fill in what the settings leave to a timm model's `config.json`."""
    usual = timm_config(config["architecture"])
    preprocessing = usual.to_dict() | config.get("pretrained_cfg", config)
    own_size = preprocessing["input_size"][-1]
    saved_args = without_sections(config.get("model_args", {}), [*RESERVED_ARGS, "img_size"])
    return source.spec(
        model,
        architecture=usual.architecture,
        weights_name=TimmBackbone.weights_name,
        own_size=own_size,
        config=json.dumps({"architecture": usual.architecture}),
        args=_complete_args(
            saved_args | model.args, model.weights, usual, model.image_size or own_size, for_training
        ),
        interpolation=preprocessing["interpolation"],
        mean=preprocessing["mean"],
        std=preprocessing["std"],
    )


def _complete_args(
    given: dict[str, Any], weights: str, config: Any, image_size: int, for_training: bool
) -> dict[str, Any]:
    reserved = sorted(RESERVED_ARGS & given.keys())
    if reserved:
        raise BadInput(f"model.args cannot set {', '.join(reserved)}: Longtail does.")
    args = dict(given)
    if config.fixed_input_size and image_size != config.input_size[-1]:
        args.setdefault("img_size", image_size)
    if config.architecture == "inception_v3":
        # The auxiliary classifier serves only training, and the published weights have none.
        has_auxiliary = image_size >= AUXILIARY_IMAGE_SIZE and weights != "pretrained"
        wants_auxiliary = args.pop("aux_logits", has_auxiliary)
        if wants_auxiliary and for_training:
            args["aux_logits"] = True
    return args


def load_pretrained(name: str, nearby_names: list[str]) -> LoadedNetwork:
    """Load a timm model with its own classifier and its own preprocessing."""
    if not timm.is_model(name):
        suggestion = did_you_mean(name, nearby_names + timm.list_models())
        raise BadInput(f"{name} is neither a model folder nor a timm model.{suggestion}")
    config = timm_config(name)
    whole_frame = config.crop_mode == "squash" and config.crop_pct == 1
    model = Model(name=name, eval_crop="full" if whole_frame else config.crop_pct)
    spec = describe_name(model, for_training=False)
    return LoadedNetwork(create_pretrained(spec.name), spec, pretrained_classes(config.to_dict()))


class TimmBackbone(Backbone):
    """timm builds a model with a classifier of any size, or with none, so its networks are timm's own."""

    library = "timm"
    package = "timm"
    encoder_loader_source = ENCODER_LOADER_SOURCE

    def _create(self, classes: int) -> Any:
        return timm.create_model(architecture_of(self.spec), num_classes=classes, **self.spec.args)

    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        # Built with a classifier first, so that random weights are those of a network at the same seed.
        network = self._create(classes=2)
        if weights is not None:
            self._load_all_but_classifiers(network, weights)
        network.reset_classifier(0)
        if getattr(network, "AuxLogits", None):  # an encoder gives features alone
            network.AuxLogits = None
            network.aux_logits = False
        encoder: nn.Module = network
        return encoder

    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        save_network(folder, self.spec, dict(encoder.state_dict()), classes=[], about=None)

    def published_weights(self) -> StateDict | None:
        if self.spec.config:
            return super().published_weights()
        published_args = without_sections(self.spec.args, ["aux_logits"])
        return _pretrained_weights(self.spec.name, json.dumps(published_args))

    def check_weights(self, cache: StoragePath) -> None:
        if self.spec.weights == "pretrained" and not self.spec.config:
            pretrained_source(self.spec.name)
        elif self.spec.weights != "random":
            super().check_weights(cache)

    def meta_model(self) -> nn.Module:
        size = self.spec.image_size
        with self.explaining_misfits():
            try:
                with torch.device("meta"):
                    network: nn.Module = self._create(classes=2)
                    network.eval()(torch.zeros(2, 3, size, size))
            except NotImplementedError:  # a few layers cannot run on shapes alone
                network = self._create(classes=2)
        return network

    def build(self, classes: int, seed: int, cache: StoragePath, init: str = "default") -> nn.Module:
        torch.manual_seed(seed)
        network: Any = self._create(classes)
        if init == "goyal":
            start_blocks_as_identity(network)
        initialise_classifier(network, init)
        weights = self.starting_weights(cache)
        if weights is not None:
            self._load_all_but_classifiers(network, weights)
        return network

    def training_defaults(self, meta_model: nn.Module) -> FamilyDefaults:
        if architecture_of(self.spec).startswith("inception_v3") and self.spec.weights != "random":
            return INCEPTION
        return super().training_defaults(meta_model)

    def _load_all_but_classifiers(self, network: nn.Module, weights: StateDict) -> None:
        """Load starting weights. Classifiers always start afresh, and Inception's auxiliary one may be absent."""
        classifiers = _classifier_prefixes(network)
        wanted = {
            key: value for key, value in network.state_dict().items() if not key.startswith(classifiers)
        }

        def misfits(given: StateDict) -> list[str]:
            return [
                key
                for key in differing_keys(given, wanted)
                if not key.startswith(classifiers)
                and not (key.startswith(AUXILIARY_PREFIX) and (key in given) != (key in wanted))
            ]

        if misfits(weights):
            weights = _adapt_as_timm_does(weights, network)
        self.refuse_misfits(misfits(weights))
        network.load_state_dict({key: weights[key] for key in wanted if key in weights}, strict=False)


def _adapt_as_timm_does(weights: StateDict, network: nn.Module) -> StateDict:
    """Apply the architecture's own conversions, which resize position tables among other things."""
    convert = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    try:
        return dict(convert(dict(weights), network)) if convert else weights
    except (KeyError, ValueError, RuntimeError, AttributeError, AssertionError, IndexError):
        return weights  # they are some other network's, and the caller names what differs


@lru_cache(maxsize=2)
def _pretrained_weights(name: str, args_json: str) -> StateDict:
    """Load a tag's weights once for all the trials that a process runs."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a layer that the tag's weights lack must not depend on what ran before
        return dict(create_pretrained(name, **json.loads(args_json)).state_dict())


def _classifier_prefixes(network: Any) -> tuple[str, ...]:
    classifier = network.get_classifier()
    layers = set(classifier) if isinstance(classifier, tuple) else {classifier}
    names = [name for name, module in network.named_modules() if module in layers]
    return (*(f"{name}." for name in names), f"{AUXILIARY_PREFIX}fc.")
