"""A trial's inputs, read from its folder: the spec, and each part's images and class indices."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from search_spaces.trials import TrialSpec
from storage.fs.paths import StoragePath
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.metrics import accuracy, class_accuracy
from trainables.named_metrics import measure, sign_of


class TrialData:
    """Classes are in the order of the list of images, which is the order of the columns of all scores.

    A trial that has not started has no files yet, so planning gives its `spec` and `images`.
    """

    def __init__(
        self, folder: TrialFolder, spec: TrialSpec | None = None, images: pd.DataFrame | None = None
    ) -> None:
        self.folder = folder
        self.spec = spec or folder.spec()
        self.images_root = StoragePath(self.spec.images_root)
        images = folder.images() if images is None else images
        self._images = {part: images[images["split"] == part] for part in ("train", "val", "test")}
        self.classes: list[str] = self.images("train")["label"].unique().tolist()
        class_index = pd.Index(self.classes)
        self.targets: dict[str, np.ndarray] = {
            part: class_index.get_indexer(rows["label"]) for part, rows in self._images.items()
        }

    def images(self, part: str) -> pd.DataFrame:
        return self._images[part]

    @property
    def class_counts(self) -> np.ndarray:
        """The number of training images in each class."""
        return np.bincount(self.targets["train"])

    def sample_of_each_class(self, part: str, most: int) -> np.ndarray:
        """Draw the rows of up to `most` images of each class."""
        shuffled = pd.Series(self.targets[part]).sample(frac=1, random_state=self.spec.seed)
        return np.sort(shuffled.groupby(shuffled).head(most).index)

    @cached_property
    def _is_validated(self) -> np.ndarray:
        return np.isin(self.classes, self.spec.head or self.classes)

    def validation_view(self, val_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and targets that validation goes by. Under `validate_on: head`, the tail is ruled out."""
        if not self.spec.head:
            return val_scores, self.targets["val"]
        index_in_head = np.cumsum(self._is_validated) - 1
        return val_scores[:, self._is_validated], index_in_head[self.targets["val"]]

    def val_accuracy(self, val_scores: np.ndarray) -> float:
        """Average over the classes, unless the study chooses by plain accuracy."""
        return (accuracy if self.spec.select_by == "accuracy" else class_accuracy)(
            *self.validation_view(val_scores)
        )

    def validation_row(
        self, val_scores: np.ndarray, loss: float | None = None, briefly: bool = False
    ) -> HistoryRow:
        """Measure the validation images, if there are any. `briefly` is only what selection needs."""
        if not len(val_scores):
            return HistoryRow()
        if loss is not None and not math.isfinite(loss):
            return HistoryRow(val_loss=loss, val_accuracy=math.nan)
        measuring, select_by = self.spec.measuring, self.spec.select_by
        row = HistoryRow(val_loss=loss, val_accuracy=self.val_accuracy(val_scores))
        selecting = self.spec.selecting_metric
        if briefly and not selecting:
            return row
        counts, is_head = (
            self.class_counts[self._is_validated],
            np.isin(self.classes, measuring.head)[self._is_validated],
        )
        values = measure(
            [selecting] if briefly and selecting else measuring.names,
            *self.validation_view(val_scores),
            counts,
            is_head,
            measuring,
        )
        if selecting:
            value = loss if select_by == "val_loss" and loss is not None else values.get(selecting, math.nan)
            row = replace(row, selection_score=sign_of(select_by, measuring.own) * value)
        return replace(row, curves={f"val_{name}": value for name, value in values.items()})
