"""Features: extracted once per image and network, and shared through the cache."""

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from torch import nn

from search_spaces.config.keys import from_dict
from search_spaces.trials import BackboneSpec
from storage.cache.images import CachedImages, Cropped, features_folder
from storage.cache.shards import ShardLookup, write_shard
from storage.fs.paths import StoragePath
from trainables.backbones.timm_backbone import build_model, last_layer, place_on
from trainables.inference.scoring import extract_features
from trainables.worker import Worker

SHARD_FEATURES = 8192


@lru_cache(maxsize=1)
def _starting_model(network: str, cache: StoragePath) -> nn.Module:
    return build_model(from_dict(BackboneSpec, json.loads(network)), 2, 0, cache)


@dataclass(frozen=True)
class Extractor:
    """A model, and the folder in the cache that holds its features."""

    model: nn.Module
    network: BackboneSpec
    cache: StoragePath
    folder: StoragePath

    @classmethod
    def starting(cls, network: BackboneSpec, cache: StoragePath) -> "Extractor":
        """Take the network as it starts, built once per process. Random weights are the same at every seed."""
        return cls(
            _starting_model(json.dumps(vars(network)), cache), network, cache, features_folder(cache, network)
        )

    def add(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> np.ndarray:
        """Extract these images' features, and add them to the cache."""
        worker.prepare()
        crops = CachedImages(self.cache, root, Cropped.of(self.network), images)
        features = extract_features(place_on(self.model, worker.device), self.network, crops, worker)
        write_shard(self.folder, dict(zip(images["digest"], map(np.ndarray.tobytes, features), strict=True)))
        return features

    def load(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> np.ndarray:
        """Return a row for each image, extracting those that the cache lacks or has damaged."""
        packed = ShardLookup.find(self.folder, images["digest"].tolist()).fetch()
        features, missing = np.empty((len(images), last_layer(self.model)[0].shape[1]), np.float32), []
        for row in range(len(images)):
            if blob := packed.read(row):
                features[row] = np.frombuffer(blob, np.float32)
            else:
                missing.append(row)
        for start in range(0, len(missing), SHARD_FEATURES):
            rows = missing[start : start + SHARD_FEATURES]
            features[rows] = self.add(images.iloc[rows], root, worker)
        return features
