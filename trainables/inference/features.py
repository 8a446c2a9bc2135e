"""Filling the feature store, straight from the originals."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from search_spaces.config.keys import from_dict
from search_spaces.trials import BackboneSpec
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import CachedImages, Cropped
from storage.fs.paths import StoragePath
from trainables.backbones.classifier import features_of, move_to
from trainables.backbones.libraries import open_backbone
from trainables.data.augment import ColourTransform
from trainables.data.crops import load_crops
from trainables.worker import Worker


@lru_cache(maxsize=1)
def _build_starting_network(spec_json: str, cache: StoragePath) -> nn.Module:
    spec = from_dict(BackboneSpec, json.loads(spec_json))
    return open_backbone(spec).build(classes=2, seed=0, cache=cache)


def starting_network(backbone: BackboneSpec, cache: StoragePath) -> nn.Module:
    """Build a backbone as it starts, once per process. Random weights are the same at every seed."""
    return _build_starting_network(json.dumps(vars(backbone)), cache)


@dataclass(frozen=True, kw_only=True)
class FeatureExtractor:
    """Serves one network's features from their store. The network is loaded only if the store lacks some."""

    load_network: Callable[[], nn.Module]
    backbone: BackboneSpec
    store: FeatureStore
    cache: StoragePath

    @classmethod
    def of_backbone(cls, backbone: BackboneSpec, cache: StoragePath) -> "FeatureExtractor":
        """Serve the features of a frozen backbone."""
        return cls(
            load_network=partial(starting_network, backbone, cache),
            backbone=backbone,
            store=FeatureStore.of_backbone(cache, backbone),
            cache=cache,
        )

    @torch.no_grad()
    def extract(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> np.ndarray:
        """Compute these images' features, and add them to the store."""
        worker.configure_torch()
        network = move_to(self.load_network(), worker.device).eval()
        normalise = ColourTransform(self.backbone.mean, self.backbone.std).to(worker.device)
        crops = CachedImages(self.cache, root, Cropped.of(self.backbone), images)
        batches = []
        for pixels in load_crops(crops, np.arange(len(crops)), self.backbone.image_size, worker):
            # A copy, since a class token is a view that would keep all the batch's tokens in memory.
            batches.append(features_of(network, normalise(pixels)).cpu().numpy().copy())
        features = np.concatenate(batches)
        self.store.add(images["digest"].tolist(), features)
        return features

    def load(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Tensor:
        """Return a row for each image, extracting those that the store lacks or has damaged."""
        features = np.empty((len(images), 0), np.float32)
        for position, row in self._rows(images, root, worker):
            if not features.size:  # the first row tells the width
                features = np.empty((len(images), len(row)), np.float32)
            features[position] = row
        return torch.from_numpy(features)

    def _rows(
        self, images: pd.DataFrame, root: StoragePath, worker: Worker
    ) -> Iterator[tuple[int, np.ndarray]]:
        missing = []
        for position, row in enumerate(self.store.read(images["digest"].tolist())):
            if row is None:
                missing.append(position)
            else:
                yield position, row
        for start in range(0, len(missing), SHARD_FEATURES):
            positions = missing[start : start + SHARD_FEATURES]
            yield from zip(positions, self.extract(images.iloc[positions], root, worker), strict=True)
