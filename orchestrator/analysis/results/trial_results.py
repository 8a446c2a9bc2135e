"""Finished trials, and the test scores of one trial or of a cell's folds together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.planning.cells import Cell, Trial
from orchestrator.planning.state import StudyState
from search_spaces.shapes.subsets import rows_and_targets_tested
from storage.workspace.records import TrialResult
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
        return pd.Index(classes).get_indexer(sorted(self.trial.subset.labels))


def pooled_test_scores(outputs: Sequence[TrialOutput], classes: Sequence[str], remedy: str) -> np.ndarray:
    """Stack the trials' test scores. Under `best`, each has the remedy that its own validation picked."""
    blocks = []
    for output in outputs:
        scores = output.folder.scores(output.folder.applied_remedy(remedy))["test"]
        if scores.shape[1] < len(classes):
            widened = np.full((len(scores), len(classes)), NEVER_PREDICTED, scores.dtype)
            widened[:, output.columns_among(classes)] = scores
            scores = widened
        blocks.append(scores)
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


class TrialOutputReader:
    """Finds the test images of each set of classes once, however many cells share them."""

    def __init__(self, state: StudyState) -> None:
        self._state = state
        self._tests: dict[tuple[int, tuple[str, ...]], tuple[np.ndarray, np.ndarray]] = {}

    def read(self, cell: Cell) -> TrialOutput:
        trial = cell.trial
        assert trial, "a cell that is done has a trial"
        key = (id(trial.index), trial.subset.labels)
        if key not in self._tests:
            self._tests[key] = rows_and_targets_tested(trial.index, trial.subset)
        test_rows, test_targets = self._tests[key]
        return TrialOutput(
            trial=trial,
            folder=self._state.workspace.trial(trial.id),
            result=self._state.results[trial.id],
            test_rows=test_rows,
            test_targets=test_targets,
        )
