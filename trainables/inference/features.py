"""Filling the feature store, straight from the originals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from search_spaces.trials import BackboneSpec
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.cache.images import CachedImages, Cropped
from storage.fs.paths import StoragePath
from trainables.backbones.classifier import move_to
from trainables.backbones.libraries import frozen_encoder
from trainables.data.augment import ColourTransform
from trainables.data.crops import load_crops
from trainables.data.trial_data import TrialData
from trainables.precision import PRECISION_NAMES, infer
from trainables.worker import Worker

NOT_FINITE = "The network's features are not finite. Check model.weights."


@dataclass(frozen=True, kw_only=True)
class FeatureExtractor:
    """Serves one encoder's features from their store. The encoder is loaded only if the store lacks some."""

    load_encoder: Callable[[], nn.Module]
    backbone: BackboneSpec
    store: FeatureStore
    cache: StoragePath
    precision: str = "auto"

    @classmethod
    def of_backbone(cls, backbone: BackboneSpec, cache: StoragePath) -> "FeatureExtractor":
        """Serve the features of a frozen backbone."""
        return cls(
            load_encoder=partial(frozen_encoder, backbone, cache),
            backbone=backbone,
            store=FeatureStore.of_backbone(cache, backbone),
            cache=cache,
        )

    def extract(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> np.ndarray:
        """Compute these images' features, and add them to the store."""
        features, precision = self.compute(images, root, worker)
        self.store.add(images["digest"].tolist(), features, precision)
        return features

    def compute(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> tuple[np.ndarray, str]:
        """Return these images' features, and the precision that they were computed in."""
        worker.set_threads()
        encoder = move_to(self.load_encoder(), worker.device).eval()
        normalise = ColourTransform(self.backbone.mean, self.backbone.std).to(worker.device)
        crops = CachedImages(self.cache, root, Cropped.of(self.backbone), images)
        dtype = worker.mixed_dtype(encoder, self.precision)
        batches = []
        for pixels in load_crops(crops, np.arange(len(crops)), self.backbone.image_size, worker):
            # A copy, since a class token is a view that would keep all the batch's tokens in memory.
            batches.append(infer(encoder, normalise(pixels), dtype).flatten(1).cpu().numpy().copy())
        return np.concatenate(batches), PRECISION_NAMES[dtype]

    def stream(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Iterator[np.ndarray]:
        """Yield each image's row in turn, from a store that has been filled. A damaged one is extracted again."""
        for position, row in enumerate(self.store.read(images["digest"].tolist())):
            yield self.extract(images.iloc[[position]], root, worker)[0] if row is None else row

    def load(self, images: pd.DataFrame, root: StoragePath, worker: Worker) -> Tensor:
        """Return a row for each image, extracting those that the store lacks or has damaged."""
        features = np.empty((len(images), 0), np.float32)
        for position, row in self._rows(images, root, worker):
            if not features.size:  # the first row tells the width
                features = np.empty((len(images), len(row)), np.float32)
            features[position] = row
        return torch.from_numpy(features)

    def load_parts(self, data: TrialData, worker: Worker) -> dict[str, Tensor]:
        """Return the features of each part of a trial, on the worker's device."""
        parts = [data.images(part) for part in data.targets]
        features = self.load(pd.concat(parts), data.images_root, worker).to(worker.device)
        # Copies, so that each part starts on an aligned address and the arithmetic rounds the same way.
        pieces = [piece.clone() for piece in features.split([len(images) for images in parts])]
        by_part = dict(zip(data.targets, pieces, strict=True))
        if not by_part["train"].isfinite().all():
            raise ValueError(NOT_FINITE)
        return by_part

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
