"""Work over images and finished trials, which is done chunk by chunk, on any worker.

The work is sent to each process once, however many chunks that process does. torch is imported only by the
work that needs it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol, TypeVar

import pandas as pd

from orchestrator.execution.capacity import Allocation
from storage.cache.images import Cropped, ImageForm, Original, cache_images
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder

if TYPE_CHECKING:
    from trainables.inference.features import Encoder, FeatureExtractor, Features

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")
_Chunk = TypeVar("_Chunk", contravariant=True)
_Result = TypeVar("_Result", covariant=True)


class Work(Protocol[_Chunk, _Result]):
    """What is done to each chunk."""

    # Whether it runs a network.
    needs_device: ClassVar[bool]

    def __call__(self, chunk: _Chunk, allocation: Allocation, /) -> _Result: ...


@dataclass(frozen=True, eq=False)
class CacheImages:
    """Adds a shard of resized images and crops to the cache."""

    needs_device: ClassVar[bool] = False
    cache: StoragePath
    root: StoragePath

    def __call__(self, wanted: dict[Original, list[ImageForm]], allocation: Allocation) -> None:
        cache_images(self.cache, self.root, wanted, allocation.cores)


@dataclass(frozen=True, eq=False)
class ComputeFeatures:
    """Computes features for the store. The driver adds them, so a node need not see the workspace."""

    needs_device: ClassVar[bool] = True
    extractor: "FeatureExtractor"
    root: StoragePath

    def __call__(self, images: pd.DataFrame, allocation: Allocation) -> "Features":
        return self.extractor.compute(images, self.root, allocation.worker())


@dataclass(frozen=True, eq=False)
class EncodeFiles:
    """Computes the features of files that have not been checked. It gives each one's digest or problem too."""

    needs_device: ClassVar[bool] = True
    encoder: "Encoder"
    root: StoragePath

    def __call__(self, images: list[str], allocation: Allocation) -> tuple["Features", list[str], list[str]]:
        from trainables.data.crops import UncheckedCrops

        crops = UncheckedCrops(self.root, Cropped.of(self.encoder.backbone), images)
        return self.encoder.encode(crops, allocation.worker()), crops.digests, crops.problems


@dataclass(frozen=True, eq=False)
class FitRemedies:
    """Fits remedies to a finished trial."""

    needs_device: ClassVar[bool] = True

    def __call__(self, wanted: tuple[TrialFolder, list[str]], allocation: Allocation) -> None:
        from trainables.posthoc.remedies import fit_remedies

        fit_remedies(*wanted, allocation.worker())


@dataclass(frozen=True, eq=False)
class ScoreTestSet:
    """Scores a finished trial on a further test set, under some of its remedies."""

    needs_device: ClassVar[bool] = True
    test_id: str
    images: pd.DataFrame
    root: StoragePath

    def __call__(self, wanted: tuple[TrialFolder, list[str]], allocation: Allocation) -> None:
        from trainables.posthoc.further_tests import score_test_set

        score_test_set(*wanted, self.test_id, self.images, self.root, allocation.worker())
