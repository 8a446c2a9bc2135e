"""The work around the trials, in pieces that can go to any worker. torch is imported only by those that need it."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import pandas as pd

from orchestrator.execution.capacity import Allocation
from search_spaces.trials import BackboneSpec
from storage.cache.images import ImageForm, Original, cache_images
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder


class Task(Protocol):
    """A piece of work that writes what it makes to the workspace."""

    # Whether it runs a network.
    needs_device: ClassVar[bool]

    @property
    def size(self) -> int:
        """How much it counts for in the progress display."""

    def run(self, allocation: Allocation) -> None: ...


@dataclass(frozen=True, eq=False)
class CacheImagesTask:
    """Adds one shard of resized images and crops to the cache."""

    needs_device: ClassVar[bool] = False
    cache: StoragePath
    root: StoragePath
    wanted: dict[Original, list[ImageForm]]

    @property
    def size(self) -> int:
        return len(self.wanted)

    def run(self, allocation: Allocation) -> None:
        cache_images(self.cache, self.root, self.wanted, allocation.cores)


@dataclass(frozen=True, eq=False)
class ExtractFeaturesTask:
    """Adds one shard of features to the store."""

    needs_device: ClassVar[bool] = True
    cache: StoragePath
    root: StoragePath
    backbone: BackboneSpec
    images: pd.DataFrame

    @property
    def size(self) -> int:
        return len(self.images)

    def run(self, allocation: Allocation) -> None:
        from trainables.inference.features import FeatureExtractor

        FeatureExtractor.of_backbone(self.backbone, self.cache).extract(
            self.images, self.root, allocation.worker()
        )


@dataclass(frozen=True, eq=False)
class FitRemediesTask:
    """Fits remedies to a finished trial."""

    needs_device: ClassVar[bool] = True
    folder: TrialFolder
    remedies: list[str]

    @property
    def size(self) -> int:
        return 1

    def run(self, allocation: Allocation) -> None:
        from trainables.posthoc.remedies import fit_remedies

        fit_remedies(self.folder, self.remedies, allocation.worker())
