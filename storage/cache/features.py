"""The feature store: each image's features under one backbone and its preprocessing, computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from search_spaces.hashing import fingerprint
from search_spaces.trials import BackboneSpec
from storage.cache.shards import ShardLookup, images_not_in, write_shard
from storage.fs.paths import StoragePath

SHARD_FEATURES = 2048
# An empty file in the store for each precision that any of its features were computed in.
PRECISION_MARK = "computed-in-"


@dataclass(frozen=True)
class FeatureStore:
    """The features of one network, by image digest."""

    folder: StoragePath

    @classmethod
    def of_backbone(cls, cache: StoragePath, backbone: BackboneSpec) -> "FeatureStore":
        """Open the features of a backbone's weights under its preprocessing. All that use those share them."""
        return cls(cache / f"features-{fingerprint(backbone.frozen().identity())}")

    def in_precision(self, precision: str) -> "FeatureStore":
        """Return this store, or one beside it if this one has features that were computed otherwise."""
        if self.precision() in (None, precision):
            return self
        return FeatureStore(self.folder.parent / f"{self.folder.name}-{precision}")

    def lacking(self, images: pd.DataFrame) -> pd.DataFrame:
        """Keep the images that have no features yet."""
        return images_not_in(self.folder, images)

    def add(self, digests: Sequence[str], features: np.ndarray, precision: str = "fp32") -> None:
        """Store a row of features for each digest."""
        (self.folder / f"{PRECISION_MARK}{precision}").write(b"")
        write_shard(self.folder, {key: row.tobytes() for key, row in zip(digests, features, strict=True)})

    def precision(self) -> str | None:
        """Name the precision that the features were computed in: several, if they came from unlike machines."""
        marks = [name for name in self.folder.names() if name.startswith(PRECISION_MARK)]
        return " and ".join(mark.removeprefix(PRECISION_MARK) for mark in marks) or None

    def open(self, digests: Sequence[str]) -> Callable[[int], np.ndarray | None]:
        """Look these images up once, and return a function that reads the one at any position, if it is sound."""
        lookup = ShardLookup.find(self.folder, digests)
        lookup.fetch()

        def read_one(position: int) -> np.ndarray | None:
            blob = lookup.read(position)
            return np.frombuffer(blob, np.float32) if blob else None

        return read_one
