"""What Longtail asks of a backbone, whichever library it comes from.

An *encoder* is a backbone as a torch module, from normalised pixels to features. A *network* is an encoder with a
classifier: a module from normalised pixels to scores, whose `get_classifier()` returns its last layer.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from search_spaces.config.families import CONVOLUTIONAL_NETWORKS, TRANSFORMERS, FamilyDefaults
from search_spaces.config.keys import without_sections
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import name_some
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import has_batch_norm, linear_classifier_name
from trainables.backbones.network import VIEWS, EncoderNetwork, features_by_depth, transformer_blocks
from trainables.backbones.sources import HubRepository
from trainables.backbones.weights import (
    StateDict,
    read_safetensors,
    read_weights_file,
    stage_published_weights,
    staged_published_weights,
    tensors_that_fit,
)

ENCODER_PREFIX = "encoder."
# Where a layered model that trained its backbone keeps it
OWN_BACKBONE = "backbone"
# Makes a classifier from the width of the features and the number of classes.
NewClassifier = Callable[[int, int], nn.Module]


class Backbone(ABC):
    """Loads, checks and saves the encoders of one `BackboneSpec`, which also says how images are preprocessed."""

    # The library's name, the package that an export needs installed, and the library's name for a weights file.
    library: ClassVar[str]
    package: ClassVar[str]
    weights_name: ClassVar[str] = "model.safetensors"
    # Source code that defines `load_encoder(folder)` with that library alone, for an export.
    encoder_loader_source: ClassVar[str]

    def __init__(self, spec: BackboneSpec) -> None:
        self.spec = spec

    @property
    def config(self) -> dict[str, Any]:
        """The library's own description of the network."""
        return dict(json.loads(self.spec.config or "{}"))

    @abstractmethod
    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        """Build an encoder with the weights of a file in the library's layout, or else with random ones."""

    def frozen_encoder(self, weights: StateDict | None) -> nn.Module:
        """Build an encoder whose own weights will not train. It may be a lighter form than `create_encoder` gives."""
        return self.create_encoder(weights)

    def encoder_outline(self) -> nn.Module:
        """Build an encoder of which only the shapes matter."""
        return self.create_encoder()

    @abstractmethod
    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        """Write an encoder in the layout that the library loads, with its weights file last."""

    def starting_weights(self, cache: StoragePath) -> StateDict | None:
        """Read the weights that a trial starts from. Random ones have no file."""
        spec = self.spec
        if spec.starting_trial:
            model = TrialFolder.model_of(spec.starting_trial, cache)
            layered = model / OWN_BACKBONE / self.weights_name
            return read_safetensors(layered if layered.exists() else model / "model.safetensors")
        if spec.weights_file:
            return self._fitting(read_weights_file(spec.weights_file, spec.weights, cache))
        if spec.weights == "random":
            return None
        return staged_published_weights(spec, cache) or self.published_weights()

    def _fitting(self, tensors: StateDict) -> StateDict:
        def fits(some: StateDict) -> bool:
            with suppress(BadInput):
                self.frozen_encoder(some)
                return True
            return False

        with torch.random.fork_rng(devices=[]):  # a trial's seed has been set
            wanted = self._tensor_names()
            if 2 * len(wanted & tensors.keys()) > len(wanted):
                return tensors
            return tensors_that_fit(tensors, len(wanted) // 2, fits, str(self.spec.weights_file))

    def _tensor_names(self) -> set[str]:
        """Name the encoder's tensors."""
        with torch.device("meta"):
            return set(self.encoder_outline().state_dict())

    def published_weights(self) -> StateDict | None:
        """Read the pretrained weights from the hub, or from its cache on this machine."""
        return read_safetensors(
            HubRepository(self.spec.name, self.spec.revision).weights_file(self.weights_name)
        )

    def stage_published_weights(self, cache: StoragePath) -> None:
        """See that the workspace has the pretrained weights, so that no other machine needs the hub."""
        is_lacking = self.spec.weights == "pretrained" and not staged_published_weights(self.spec, cache)
        if is_lacking and (weights := self.published_weights()):
            stage_published_weights(self.spec, cache, weights)

    def check_weights(self, cache: StoragePath) -> None:
        """Fetch the starting weights, and check that they fit."""
        self.frozen_encoder(self.starting_weights(cache))

    def starting_encoder(self, cache: StoragePath) -> nn.Module:
        """Build the encoder that frozen trials share. Random weights are the same at every seed."""
        torch.manual_seed(0)
        return self.frozen_encoder(self.starting_weights(cache)).eval()

    def meta_model(self) -> nn.Module:
        """Build a network without values, and check on shapes alone that the settings fit it."""
        with self.explaining_misfits(), torch.device("meta"):
            return self._with_new_classifier(self.encoder_outline(), classes=2)

    def layer_widths(self) -> tuple[int, ...]:
        """Give the width of each depth's features, or nothing if only the last can be told apart."""
        size = self.spec.image_size
        with self.explaining_misfits(), torch.no_grad():
            try:
                with torch.device("meta"):
                    parts = features_by_depth(self.encoder_outline().eval(), torch.zeros(1, 3, size, size))
            except NotImplementedError:  # a few layers cannot run on shapes alone
                parts = features_by_depth(self.encoder_outline().eval(), torch.zeros(1, 3, size, size))
        return tuple(part.shape[1] for part in parts) if len(parts) > 1 else ()

    def build(self, classes: int, seed: int, cache: StoragePath, init: str = "default") -> nn.Module:
        """Build a network with the starting weights and a new linear classifier, in its library's own form."""
        return self.build_layered(nn.Linear, classes, seed, cache, init)

    def build_layered(
        self, new_classifier: NewClassifier, classes: int, seed: int, cache: StoragePath, init: str
    ) -> nn.Module:
        """Build an encoder with the starting weights, under any new classifier."""
        torch.manual_seed(seed)
        encoder = self.create_encoder(self.starting_weights(cache))
        if init == "goyal" and self.spec.weights == "random":
            start_blocks_as_identity(encoder)
        network = self._with_new_classifier(encoder, classes, new_classifier)
        initialise_classifier(network, init)
        return network

    def feature_width(self, encoder: nn.Module) -> int:
        size = self.spec.image_size
        with torch.no_grad():
            _, width = encoder.eval()(torch.zeros(1, 3, size, size)).shape
        return int(width)

    def _with_new_classifier(
        self, encoder: nn.Module, classes: int, new_classifier: NewClassifier = nn.Linear
    ) -> nn.Module:
        classifier = new_classifier(self.feature_width(encoder), classes)
        return EncoderNetwork(encoder, classifier, views=VIEWS[self.spec.views])

    def training_defaults(self, meta_model: nn.Module) -> FamilyDefaults:
        """Give the `training` settings whose usual defaults do not suit this backbone's family."""
        if self.spec.weights == "random":
            return FamilyDefaults()
        family = TRANSFORMERS if transformer_blocks(meta_model) else CONVOLUTIONAL_NETWORKS
        unfit = ["batch_norm"] * (not has_batch_norm(meta_model)) + ["init"] * (
            not linear_classifier_name(meta_model)
        )
        return replace(family, training=without_sections(family.training, unfit))

    @contextmanager
    def explaining_misfits(self) -> Iterator[None]:
        """Turn a library's complaint about the settings into a message."""
        try:
            yield
        except BadInput:
            raise
        except (TypeError, ValueError, RuntimeError, AssertionError, KeyError) as error:
            spec = self.spec
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise BadInput(
                f"{spec.name} cannot run with model.image_size {spec.image_size} "
                f"and model.args {json.dumps(spec.args)}: {cause}"
            ) from None

    def refuse_misfits(self, keys: list[str]) -> None:
        """Refuse starting weights that differ from the network in any of these tensors."""
        if keys:
            origin = self.spec.weights_file or self.spec.weights
            raise BadInput(
                f"model.weights: {origin} does not fit {self.spec.name}. They differ in {name_some(keys, 3)}."
            )


def differing_keys(given: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> list[str]:
    """Name the tensors that have another shape, that are missing, or that are not wanted."""
    misshapen = [key for key in wanted if key in given and given[key].shape != wanted[key].shape]
    missing = [key for key in wanted if key not in given and not key.endswith("num_batches_tracked")]
    return misshapen + missing + [key for key in given if key not in wanted]


def start_blocks_as_identity(network: Any) -> None:
    """Zero the last scale in each of timm's residual blocks (Goyal et al. 2017)."""
    for module in network.modules():
        if hasattr(module, "zero_init_last"):
            module.zero_init_last()


def initialise_classifier(network: Any, init: str) -> None:
    """Start the classifier at zero, or from N(0, 0.01²) (Goyal et al. 2017), or leave it as it was built."""
    if init not in ("zero", "goyal"):
        return
    for name, parameter in network.get_classifier().named_parameters():
        if init == "goyal" and name.endswith("weight"):
            nn.init.normal_(parameter, std=0.01)
        else:
            nn.init.zeros_(parameter)


@dataclass(frozen=True)
class LoadedNetwork:
    """A trained network, with its preprocessing and its classes in the order of its scores."""

    network: nn.Module
    backbone: BackboneSpec
    classes: list[str]
