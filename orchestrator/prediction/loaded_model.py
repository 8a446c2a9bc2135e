"""A model that stays in memory, for a program that asks it about images again and again."""

import os
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from orchestrator.prediction.features import ScoredFile, score_features
from orchestrator.prediction.predictor import Predictor, TriageOptions
from orchestrator.prediction.unlabelled import find_unlabelled_images, is_one_file, unlabelled_images_of
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.cache.images import Cropped
from storage.collection.samples import read_sample
from storage.fs.paths import AnyPath, StorageError, StoragePath, resolve_path
from storage.runtime import NotImages, OneImage, UnusableImage, list_of_images
from trainables.backbones.classifier import move_to
from trainables.data.crops import SCORING_BATCH
from trainables.inference.forward import BeforeHead, Featurizer
from trainables.inference.model import TrainedModel
from trainables.worker import Worker


def checked_images(images: Any) -> list[OneImage]:
    """List one image or many, and refuse anything else."""
    try:
        listed = list_of_images(images)
    except NotImages as problem:
        raise BadInput(str(problem)) from None
    if not listed:
        raise BadInput("There is no image to classify.")
    return listed


def paths_among(images: Sequence[OneImage]) -> list[str]:
    """Return those images that are given by their paths."""
    return [os.fspath(image) for image in images if isinstance(image, str | os.PathLike)]


class LoadedModel:
    """Its `classes` are in the order of its scores. Several threads may share it."""

    def __init__(self, model: TrainedModel, worker: Worker) -> None:
        self.classes: list[str] = list(model.classes)
        self._model = model
        self._device = worker.device
        self._form = Cropped.of(model.backbone)
        encoder = move_to(BeforeHead(model.network), worker.device)
        self._featurize = Featurizer(
            encoder, model.backbone, worker.device, worker.nearest_dtype(model.precision)
        )
        # The network's weights are swapped for their cast copies while it runs.
        self._one_at_a_time = threading.Lock()

    def predict(
        self,
        images: Any,
        triage: bool = False,
        *,
        top: int = 3,
        classes: AnyPath | None = None,
        frequencies: AnyPath | None = None,
    ) -> pd.DataFrame:
        """Return the rows of `longtail predict`. `image` is a path as it was given, or else the image's position."""
        listed = checked_images(images)
        paths = paths_among(listed)
        held = {}
        if len(paths) == len(listed) and not all(map(is_one_file, paths)):
            unlabelled = find_unlabelled_images(paths, Source())
        else:
            held = {str(position): image for position, image in enumerate(listed)}
            names = [next(iter(paths_among([image])), position) for position, image in held.items()]
            unlabelled = unlabelled_images_of(names, urls=list(held))
        rules = TriageOptions(triage, classes, frequencies).open(self._model)
        return Predictor(_HeldScorer(self._model, self, held), unlabelled, top, triage=rules).whole_table()

    def features(self, images: Any) -> np.ndarray:
        """Return a row for each image: what the network makes of it before the classifier. All must be readable."""
        rows, problems = self.encode(checked_images(images))
        for position, problem in enumerate(problems):
            if problem:
                raise BadInput(f"The image at position {position} cannot be used: {problem}.")
        return rows

    def encode(self, images: Sequence[OneImage]) -> tuple[np.ndarray, list[str]]:
        """Return the features of the readable images, and every image's problem, which is empty for those."""
        batches = []
        problems = []
        batch_size = SCORING_BATCH[self._device.type]
        for start in range(0, len(images), batch_size):
            crops = [self._crop_or_problem(image) for image in images[start : start + batch_size]]
            problems += [crop if isinstance(crop, str) else "" for crop in crops]
            if readable := [crop for crop in crops if not isinstance(crop, str)]:
                pixels = torch.from_numpy(np.stack(readable)).to(self._device)
                with self._one_at_a_time:
                    batches.append(self._featurize(pixels).cpu().numpy().copy())
        return np.concatenate(batches) if batches else np.zeros((0, 0), np.float32), problems

    def _crop_or_problem(self, image: OneImage) -> np.ndarray | str:
        try:
            if isinstance(image, str | os.PathLike):
                image, _ = read_sample(StoragePath(resolve_path(image)))
            return self._form.pixels(image)
        except FileNotFoundError:
            return "missing"
        except (UnusableImage, StorageError) as problem:
            return str(problem)


@dataclass(frozen=True)
class _HeldScorer:
    """Scores samples that are keys of `held`, or else paths."""

    model: TrainedModel
    loaded: LoadedModel
    held: dict[str, OneImage]

    def score(self, chunks: Sequence[list[str]]) -> Generator[list[ScoredFile]]:
        for chunk in chunks:
            rows, problems = self.loaded.encode([self.held.get(sample, sample) for sample in chunk])
            yield score_features(self.model, rows, [""] * len(chunk), problems)
