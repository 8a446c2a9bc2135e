"""Scoring held-out images after an epoch, for the trial in training and for those that share its updates."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import nn

from storage.cache.images import CachedImages, Cropped, Resized
from storage.workspace.checkpoints import snapshot
from storage.workspace.records import HistoryRow
from trainables.backbones.weights import StateDict
from trainables.data.trial_data import TrialData
from trainables.early_stopping import has_diverged
from trainables.finetune.continuing import have_same_images
from trainables.finetune.selection import Selection
from trainables.inference.forward import score_crops
from trainables.metrics import predict_among
from trainables.worker import Worker


def open_images(data: TrialData, part: str) -> CachedImages:
    """Open one part of a trial's images, in the form that it is read in."""
    form = Resized.of(data.spec.model) if part == "train" else Cropped.of(data.spec.model)
    images = CachedImages(data.folder.cache, data.images_root, form, data.images(part))
    images.cache_missing()
    return images


class Validator:
    """Scores each list of images once an epoch, however many trials have it."""

    def __init__(self, network: nn.Module, worker: Worker) -> None:
        self._network = network
        self._worker = worker
        self._images: dict[tuple[TrialData, str], CachedImages] = {}

    def _open(self, data: TrialData, part: str) -> CachedImages:
        if (data, part) not in self._images:
            alike = (
                images
                for (other, its_part), images in self._images.items()
                if its_part == part and have_same_images(data, other, part)
            )
            found = next(alike, None)
            self._images[data, part] = open_images(data, part) if found is None else found
        return self._images[data, part]

    def score(self, data: TrialData, part: str) -> np.ndarray:
        return score_crops(self._network, data.spec, self._open(data, part), len(data.classes), self._worker)

    def add_epoch(self, selections: Sequence[Selection], row: HistoryRow, weights: StateDict) -> None:
        """Add an epoch to each trial's history. Those that select it share one copy of its weights."""
        leader = selections[0].data
        score = cache(
            lambda images: score_crops(self._network, leader.spec, images, len(leader.classes), self._worker)
        )
        copy = cache(lambda: snapshot(weights))
        for selection in selections:
            epoch = len(selection.history) + 1
            val_scores = score(self._open(selection.data, "val"))
            own_row = selection.validated(row, val_scores)
            is_tested = selection.wants_test_error(epoch) and not has_diverged(own_row)
            predicted = predict_among(score(self._open(selection.data, "test"))) if is_tested else None
            selection.add(own_row, val_scores, predicted)
            if selection.selected_epoch == epoch:
                selection.progress.best, selection.progress.best_val = copy(), torch.from_numpy(val_scores)
