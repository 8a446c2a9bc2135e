"""Finished cells on a further test set. They have the same figures as on the study's own test images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.learning import Caveat
from orchestrator.planning.further_tests import TestSet
from storage.workspace.scores import Scores, some_rows


@dataclass(eq=False, kw_only=True)
class CellOnTestSet(CellResult):
    """Its `test_rows` are rows of the test set. Under folds, it is the model of all images that is scored."""

    main: CellResult
    test_set: TestSet

    @classmethod
    def of(cls, main: CellResult, test_set: TestSet) -> "CellOnTestSet":
        kept = ("cell", "own", "remedy_asked", "edited_files")
        return cls(main=main, test_set=test_set, **{name: getattr(main, name) for name in kept})

    def __post_init__(self) -> None:
        super().__post_init__()
        self.test_rows, self._rows_of_scores = self.test_set.rows_tested(self.classes)
        self.targets = pd.Index(self.classes).get_indexer(self.test_set.listed["label"].iloc[self.test_rows])

    def image_counts(self) -> dict[str, int]:
        """Count the images that it is tested on, and those that are left out."""
        is_other = ~self.test_set.listed["label"].isin(self.classes).to_numpy()
        return {
            "test_images": len(self.test_rows),
            "other_classes": int(is_other.sum()),
            "training_copies": int(np.sum(self.test_set.is_copy & ~is_other)),
        }

    @cached_property
    def training_warning(self) -> Caveat | None:
        return self.main.training_warning

    @property
    def median_error(self) -> float | None:
        return None

    @property
    def predictions_file(self) -> str:
        return f"report/predictions/{self.trial.id}-{self.remedy_asked}-{self.test_set.name}.csv"

    def scores(self) -> Scores:
        return some_rows(self.folder.test_scores(self.test_set.id, self.remedy), self._rows_of_scores)
