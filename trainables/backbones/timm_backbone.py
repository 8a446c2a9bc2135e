"""Backbones from timm."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import timm
import torch
from torch import nn

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import did_you_mean, name_some
from storage.fs.paths import StoragePath
from trainables.backbones import timm_files
from trainables.backbones.backbone import Backbone, LoadedModel, StateDict
from trainables.backbones.imagenet import pretrained_classes
from trainables.backbones.timm_files import (
    AUXILIARY_PREFIX,
    create_pretrained,
    pretrained_source,
    timm_config,
)
from trainables.backbones.weights import describe_weights, read_weights_file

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

USAGE_EXAMPLE = """\
import PIL.Image, PIL.ImageOps, timm
model = timm.create_model("local-dir:.", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores = model(transform(PIL.ImageOps.exif_transpose(PIL.Image.open("photo.jpg")).convert("RGB"))[None])[0]
print(model.pretrained_cfg["label_names"][scores.argmax()], scores.softmax(0).max().item())
"""
LOADER_SOURCE = """\
def load_network(folder):
    import timm

    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
"""


def describe(model: Model, for_training: bool) -> BackboneSpec:
    """Fill in what the settings leave to timm."""
    config = timm_config(model.name)
    image_size = model.image_size or config.input_size[-1]
    reserved = sorted(RESERVED_ARGS & model.args.keys())
    if reserved:
        raise BadInput(f"model.args cannot set {', '.join(reserved)}: Longtail does.")
    args = dict(model.args)
    if config.fixed_input_size and image_size != config.input_size[-1]:
        args.setdefault("img_size", image_size)
    if config.architecture == "inception_v3":
        # The auxiliary classifier is the paper's recipe, but it serves only training.
        wants_auxiliary = args.pop("aux_logits", image_size >= AUXILIARY_IMAGE_SIZE)
        if wants_auxiliary and for_training:
            args["aux_logits"] = True
    weights, weights_file = describe_weights(model.weights)
    return BackboneSpec(
        name=f"{config.architecture}.{config.tag}" if config.tag else config.architecture,
        args=args,
        weights=weights,
        weights_file=weights_file,
        image_size=image_size,
        source_size=model.source_size or 2 * image_size,
        eval_crop=model.eval_crop,
        interpolation=config.interpolation,
        mean=tuple(config.mean),
        std=tuple(config.std),
    )


def load_pretrained(name: str, nearby_names: list[str]) -> LoadedModel:
    """Load a timm model with its own classifier and its own preprocessing."""
    if not timm.is_model(name):
        suggestion = did_you_mean(name, nearby_names + timm.list_models())
        raise BadInput(f"{name} is neither a model folder nor a timm model.{suggestion}")
    config = timm_config(name)
    whole_frame = config.crop_mode == "squash" and config.crop_pct == 1
    spec = describe(
        Model(name=name, eval_crop="full" if whole_frame else config.crop_pct), for_training=False
    )
    classes = pretrained_classes(config.to_dict())
    return LoadedModel(create_pretrained(spec.name), spec, classes)


class TimmBackbone(Backbone):
    """A timm model is its own network: timm builds it with a classifier of any size."""

    library = "timm"
    usage_example = USAGE_EXAMPLE
    loader_source = LOADER_SOURCE

    def _create(self, classes: int) -> Any:
        return timm.create_model(self.spec.name, num_classes=classes, **self.spec.args)

    def outline(self) -> nn.Module:
        spec = self.spec
        try:
            with torch.device("meta"):
                network: nn.Module = self._create(classes=2)
                network.eval()(torch.zeros(2, 3, spec.image_size, spec.image_size))
        except NotImplementedError:  # a few layers cannot run on shapes alone
            network = self._create(classes=2)
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise BadInput(
                f"{spec.name} cannot run with model.image_size {spec.image_size} "
                f"and model.args {json.dumps(spec.args)}: {cause}"
            ) from None
        return network

    def check_weights(self, cache: StoragePath) -> None:
        if self.spec.weights == "pretrained":
            pretrained_source(self.spec.name)
        elif self.spec.weights != "random":
            self._starting_weights(self.outline(), cache)

    def build(self, classes: int, seed: int, cache: StoragePath, init: str = "default") -> nn.Module:
        torch.manual_seed(seed)
        network: nn.Module = self._create(classes)
        if init == "goyal":
            _initialise_as_goyal(network)
        if self.spec.weights != "random":
            network.load_state_dict(self._starting_weights(network, cache), strict=False)
        return network

    def save(
        self, folder: StoragePath, state: StateDict, classes: Sequence[str], about: Mapping[str, Any]
    ) -> None:
        timm_files.save(folder, self.spec, state, classes, about)

    def training_warnings(self) -> list[str]:
        if self.spec.name.startswith("inception_v3") and not self.spec.args.get("aux_logits"):
            return [
                "Inception-v3 trains without its auxiliary head, which is switched off or lacks its 299 pixels."
            ]
        return []

    def _starting_weights(self, network: nn.Module, cache: StoragePath) -> StateDict:
        """Pick the starting weights of all layers but the classifiers, which always start afresh."""
        spec = self.spec
        if spec.weights_file:
            given = read_weights_file(spec.weights_file, spec.weights, cache)
        else:
            given = _pretrained_weights(spec.name, json.dumps(spec.args))
        classifiers = _classifier_prefixes(network)
        wanted = {
            key: value for key, value in network.state_dict().items() if not key.startswith(classifiers)
        }
        misshapen = [key for key in wanted if key in given and given[key].shape != wanted[key].shape]
        missing = [key for key in wanted if key not in given and not _is_optional(key)]
        unexpected = [
            key for key in given if key not in wanted and not key.startswith((*classifiers, AUXILIARY_PREFIX))
        ]
        if misfits := misshapen + missing + unexpected:
            origin = spec.weights_file or spec.weights
            raise BadInput(
                f"model.weights: {origin} does not fit {spec.name}. They differ in {name_some(misfits, 3)}."
            )
        return {key: given[key] for key in wanted if key in given}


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


def _is_optional(key: str) -> bool:
    return key.startswith(AUXILIARY_PREFIX) or key.endswith("num_batches_tracked")


def _initialise_as_goyal(network: Any) -> None:
    """Start each residual block as the identity, and the classifier from N(0, 0.01²) (Goyal et al. 2017)."""
    for module in network.modules():
        if hasattr(module, "zero_init_last"):
            module.zero_init_last()
    for name, parameter in network.get_classifier().named_parameters():
        if name.endswith("weight"):
            nn.init.normal_(parameter, std=0.01)
        else:
            nn.init.zeros_(parameter)
