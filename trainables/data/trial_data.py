"""A trial's inputs, read from its folder: the spec, and each part's images and class indices."""

import numpy as np
import pandas as pd

from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.metrics import accuracy, class_accuracy


class TrialData:
    """Classes are in label order, which is the order of the columns of all scores."""

    def __init__(self, folder: TrialFolder) -> None:
        self.folder = folder
        self.spec = folder.spec()
        self.images_root = StoragePath(self.spec.images_root)
        images = folder.images()
        self._images = {part: images[images["split"] == part] for part in ("train", "val", "test")}
        self.classes: list[str] = sorted(self.images("train")["label"].unique())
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

    def validation_view(self, val_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and targets that validation goes by. Under `validate_on: head`, the tail is ruled out."""
        if not self.spec.head:
            return val_scores, self.targets["val"]
        is_head = np.isin(self.classes, self.spec.head)
        index_in_head = np.cumsum(is_head) - 1
        return val_scores[:, is_head], index_in_head[self.targets["val"]]

    def val_accuracy(self, val_scores: np.ndarray) -> float:
        """Return the measure that everything is chosen by."""
        measure = class_accuracy if self.spec.select_by == "class_accuracy" else accuracy
        return measure(*self.validation_view(val_scores))
