"""Finished trials' test images and scores, pooled over a cell's folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.planning.cells import Cell, Trial
from orchestrator.planning.state import StudyState
from search_spaces.shapes.subsets import rows_and_targets_tested
from search_spaces.splits.index import SplitIndex
from storage.workspace.records import TrialResult
from storage.workspace.scores import LazyScores, Rows
from storage.workspace.trial_folder import TrialFolder

# The score of a class that a fold's model never saw. It is finite, so that a softmax stays defined.
NEVER_PREDICTED = -1e4


@dataclass(frozen=True, eq=False, kw_only=True)
class TrialOutput:
    """A finished trial. `test_rows` are its test images' rows in the collection's table."""

    trial: Trial
    folder: TrialFolder
    result: TrialResult
    test_rows: np.ndarray
    test_targets: np.ndarray

    def columns_among(self, classes: Sequence[str]) -> np.ndarray:
        """Find this trial's classes among those of its cell, of which a fold may lack a few."""
        return pd.Index(classes).get_indexer(list(self.trial.subset.columns))


class PooledScores(LazyScores):
    """Some trials' test scores, one under another. Under `best`, each has the remedy that its own validation picked."""

    def __init__(self, outputs: Sequence[TrialOutput], classes: Sequence[str], remedy: str) -> None:
        self._parts = [
            output.folder.scores(output.folder.applied_remedy(remedy))["test"] for output in outputs
        ]
        self._columns = [output.columns_among(classes) for output in outputs]
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self._classes = len(classes)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._starts[-1]), self._classes

    def __getitem__(self, rows: Rows) -> np.ndarray:
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        part_of_row = np.searchsorted(self._starts, wanted, side="right") - 1
        scores = np.empty((len(wanted), self._classes), np.float32)
        for part in np.unique(part_of_row):
            is_own = part_of_row == part
            scores[is_own] = self._widened(self._parts[part][wanted[is_own] - self._starts[part]], part)
        return scores

    def _widened(self, scores: np.ndarray, part: int) -> np.ndarray:
        if scores.shape[1] == self._classes:
            return scores
        widened = np.full((len(scores), self._classes), NEVER_PREDICTED, scores.dtype)
        widened[:, self._columns[part]] = scores
        return widened


class TrialOutputReader:
    """Finds the test images of each set of classes once, however many cells share them."""

    def __init__(self, state: StudyState) -> None:
        self._state = state
        self._tests: dict[tuple[SplitIndex, tuple[str, ...]], tuple[np.ndarray, np.ndarray]] = {}

    def read(self, cell: Cell) -> TrialOutput:
        trial = cell.trial
        assert trial, "a cell that is done has a trial"
        key = (trial.index, trial.subset.labels)
        if key not in self._tests:
            self._tests[key] = rows_and_targets_tested(trial.index, trial.subset)
        test_rows, test_targets = self._tests[key]
        return TrialOutput(
            trial=trial,
            folder=self._state.workspace.trial(trial.id),
            result=self._state.trials.results[trial.id],
            test_rows=test_rows,
            test_targets=test_targets,
        )
