"""Features: extracted once per image and network, and shared through the cache."""

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from torch import nn

from search_spaces.keys import revive
from search_spaces.trials import Network
from storage.files import Place
from storage.packs import Packed, write_pack
from storage.views import Cropped, Viewed, features_folder
from trainables.models import build_model, last_layer, place_on
from trainables.scoring import extract_features
from trainables.worker import Worker

PACK_FEATURES = 8192


@lru_cache(maxsize=1)
def _starting_model(network: str, cache: Place) -> nn.Module:
    return build_model(revive(Network, json.loads(network)), 2, 0, cache)


@dataclass(frozen=True)
class Extractor:
    """A model, and the folder in the cache that holds its features."""

    model: nn.Module
    network: Network
    cache: Place
    folder: Place

    @classmethod
    def starting(cls, network: Network, cache: Place) -> "Extractor":
        """Take the network as it starts, built once per process. Random weights are the same at every seed."""
        return cls(
            _starting_model(json.dumps(vars(network)), cache), network, cache, features_folder(cache, network)
        )

    def add(self, images: pd.DataFrame, root: Place, worker: Worker) -> np.ndarray:
        """Extract these images' features, and add them to the cache."""
        worker.prepare()
        crops = Viewed(self.cache, root, Cropped.of(self.network), images)
        features = extract_features(place_on(self.model, worker.device), self.network, crops, worker)
        write_pack(self.folder, dict(zip(images["digest"], map(np.ndarray.tobytes, features), strict=True)))
        return features

    def load(self, images: pd.DataFrame, root: Place, worker: Worker) -> np.ndarray:
        """Return a row for each image, extracting those that the cache lacks or has damaged."""
        packed = Packed.find(self.folder, images["digest"].tolist()).fetch()
        features, missing = np.empty((len(images), last_layer(self.model)[0].shape[1]), np.float32), []
        for row in range(len(images)):
            if blob := packed.read(row):
                features[row] = np.frombuffer(blob, np.float32)
            else:
                missing.append(row)
        for start in range(0, len(missing), PACK_FEATURES):
            rows = missing[start : start + PACK_FEATURES]
            features[rows] = self.add(images.iloc[rows], root, worker)
        return features
