"""An encoder's features: computed from the originals, and kept in the feature store."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from search_spaces.trials import BackboneSpec
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import CachedImages, Cropped
from storage.fs.paths import StoragePath
from storage.progress import heartbeat
from trainables.backbones.classifier import move_to
from trainables.backbones.libraries import frozen_encoder
from trainables.backbones.network import VIEWS, EncoderNetwork
from trainables.data.crops import Crops
from trainables.data.trial_data import TrialData
from trainables.inference.forward import BeforeHead, image_features
from trainables.precision import PRECISION_NAMES
from trainables.worker import Worker

NOT_FINITE = "The network's features are not finite. Check model.weights."


class Features(NamedTuple):
    """A row for each image, and the precision that they were computed in."""

    rows: np.ndarray
    precision: str


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A module from pixels to features, which is loaded only when it is needed.

    Under `precision: auto` the worker chooses. A finished model names the precision that it was measured in.
    """

    load: Callable[[], nn.Module]
    backbone: BackboneSpec
    precision: str = "auto"

    def loaded(self) -> "Encoder":
        """Return one that holds its module, for nodes that cannot see where it came from."""
        module = self.load()
        return replace(self, load=lambda: module)

    def encode(self, crops: Crops, worker: Worker) -> Features:
        worker.set_threads()
        module = move_to(self.load(), worker.device)
        dtype = (
            worker.mixed_dtype(module) if self.precision == "auto" else worker.nearest_dtype(self.precision)
        )
        batches = image_features(module, self.backbone, crops, np.arange(len(crops)), worker, dtype)
        # Copies, since a class token is a view that would keep all its batch's tokens in memory.
        return Features(
            np.concatenate([batch.cpu().numpy().copy() for batch in batches]), PRECISION_NAMES[dtype]
        )


def _frozen_features(backbone: BackboneSpec, cache: StoragePath) -> nn.Module:
    encoder = frozen_encoder(backbone, cache)
    return BeforeHead(
        EncoderNetwork(
            encoder, nn.Identity(), layer_widths=backbone.layer_widths, views=VIEWS[backbone.views]
        )
    )


@dataclass(frozen=True)
class FeatureExtractor:
    """Serves an encoder's features from their store in a workspace's `cache`, and adds those that it lacks."""

    encoder: Encoder
    store: FeatureStore
    cache: StoragePath

    @classmethod
    def of_backbone(cls, backbone: BackboneSpec, cache: StoragePath) -> "FeatureExtractor":
        """Serve the features of a frozen backbone."""
        encoder = Encoder(load=partial(_frozen_features, backbone, cache), backbone=backbone)
        return cls(encoder, FeatureStore.of_backbone(cache, backbone), cache)

    def last_layer(self, features: np.ndarray) -> np.ndarray:
        """Keep the encoder's usual features, by which images are compared with one another."""
        widths = self.encoder.backbone.layer_widths
        return np.ascontiguousarray(features[..., -widths[-1] :]) if widths else features

    def compute(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Features:
        """Compute the features of images whose digests are known."""
        return self.encoder.encode(
            CachedImages(self.cache, root, Cropped.of(self.encoder.backbone), images), worker
        )

    def extract(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> np.ndarray:
        """Compute these images' features, and add them to the store."""
        features = self.compute(images, root, worker)
        self.store.add(images["digest"].tolist(), *features)
        return features.rows

    def open(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Callable[[int], np.ndarray]:
        """Extract what the store lacks, and return a function that reads the row of the image at any position."""
        lacking = self.store.lacking(images)
        for start in range(0, len(lacking), SHARD_FEATURES):
            self.extract(lacking.iloc[start : start + SHARD_FEATURES], root, worker)
        stored: Callable[[int], np.ndarray | None] = self.store.open(images["digest"].tolist())

        def read(position: int) -> np.ndarray:
            nonlocal stored
            if (row := stored(position)) is None:  # its shard was damaged, and has left the store
                stored = self.open(images, root, worker)
                return read(position)
            return row

        return read

    def load(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Tensor:
        """Return a row for each image."""
        return _stack(self.open(images, root, worker), range(len(images)))

    def load_parts(self, data: TrialData, worker: Worker) -> dict[str, Tensor]:
        """Return the features of each part of a trial, on the worker's device."""
        parts = {part: data.images(part)[["image", "digest"]] for part in data.targets}
        read = self.open(pd.concat(parts.values()), data.images_root, worker)
        by_part = {}
        start = 0
        for part, images in parts.items():
            by_part[part] = _stack(read, range(start, start + len(images))).to(worker.device)
            start += len(images)
        if not all_finite(by_part["train"]):
            raise ValueError(NOT_FINITE)
        return by_part


def _stack(read: Callable[[int], np.ndarray], positions: range) -> Tensor:
    """Read rows straight into one tensor. Features can fill most of the memory, so there is no room for a copy."""
    features = torch.empty(len(positions), len(read(0)) if positions.stop else 0, dtype=torch.float32)
    for row, position in zip(features.numpy(), positions, strict=True):
        row[:] = read(position)
        heartbeat()
    return features


def all_finite(features: Tensor) -> bool:
    """Look at the extremes alone, since `isfinite` makes several tensors of the features' size."""
    return bool(torch.stack(features.aminmax()).isfinite().all())
