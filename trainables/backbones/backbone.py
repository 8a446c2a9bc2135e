"""What Longtail asks of a backbone, whichever library it comes from.

A *network* is a backbone with a classifier. It is a torch module from normalised pixels to scores, and its
`get_classifier()` returns its last layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath

StateDict = dict[str, torch.Tensor]


class Backbone(ABC):
    """Loads, checks and saves the networks of one `BackboneSpec`, which also says how images are preprocessed."""

    # The library's name, and what an export needs installed.
    library: ClassVar[str]
    # Code for an export that has only that library: an example for its card, and `load_network(folder)` for MLflow.
    usage_example: ClassVar[str]
    loader_source: ClassVar[str]

    def __init__(self, spec: BackboneSpec) -> None:
        self.spec = spec

    @abstractmethod
    def outline(self) -> nn.Module:
        """Build a network without values, and check on shapes alone that the settings fit it."""

    @abstractmethod
    def check_weights(self, cache: StoragePath) -> None:
        """Fetch the starting weights, and check that they fit."""

    @abstractmethod
    def build(self, classes: int, seed: int, cache: StoragePath, init: str = "default") -> nn.Module:
        """Build a network with the starting weights and a new classifier."""

    @abstractmethod
    def save(
        self, folder: StoragePath, state: StateDict, classes: Sequence[str], about: Mapping[str, Any]
    ) -> None:
        """Write a network as a model folder, in the layout that the library itself loads."""

    def training_warnings(self) -> list[str]:
        """Say how training this backbone will differ from what a user may expect."""
        return []


@dataclass(frozen=True)
class LoadedModel:
    """A trained network, with its preprocessing and its classes in the order of its scores."""

    network: nn.Module
    backbone: BackboneSpec
    classes: list[str]
