"""How far one search has come."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.planning.cells import Cell
from orchestrator.planning.searches import PlannedSearch
from search_spaces.search import is_at_an_edge
from storage.workspace.records import SearchRecord, TrialResult

if TYPE_CHECKING:
    from orchestrator.planning.state import StudyState


class SearchState:
    """A search's candidates so far. They are written down before they run, so a search can stop at any moment."""

    def __init__(self, planned: PlannedSearch, study_state: "StudyState") -> None:
        self.planned = planned
        self.id = planned.id
        self.point = planned.point
        self._study_state = study_state
        self._candidates: list[Cell] = []

    @property
    def record(self) -> SearchRecord:
        return self._study_state.search_records[self.id]

    @property
    def candidates(self) -> list[Cell]:
        proposed = self.record.candidates[: self.planned.settings.trials]
        not_made_yet = proposed[len(self._candidates) :]
        self._candidates += [self.planned.candidate(values) for values in not_made_yet]
        return list(self._candidates)

    @property
    def to_propose(self) -> int:
        """The number of candidates that are still to be proposed."""
        if self.record.exhausted or self.planned.sample.short:
            return 0
        return max(0, self.planned.settings.trials - len(self.record.candidates))

    def result(self, candidate: Cell) -> TrialResult | None:
        """Return a candidate's result. One that another search pruned does not count."""
        result = self._study_state.results.get(candidate.trial.id) if candidate.trial else None
        return result if result and result.search in (None, self.id) else None

    def is_settled(self, candidate: Cell) -> bool:
        """Say whether a candidate has a result, has failed, or cannot run."""
        return bool(not candidate.trial or self.result(candidate) or self._study_state.failure(candidate))

    def failure(self) -> str | None:
        """Return the first candidate's failure, if all candidates have failed."""
        causes = [self._study_state.failure(candidate) for candidate in self.candidates if candidate.trial]
        return causes[0] if causes and all(causes) else None

    def best_so_far(self) -> Cell | None:
        """Return the best candidate on validation, among those that ran to their end."""
        accuracies = {}
        for candidate in self.candidates:
            result = self.result(candidate)
            if result and result.outcome != "pruned":
                # One that diverged at once has no accuracy, and loses even to an accuracy of 0.
                accuracies[candidate] = -math.inf if result.val_accuracy is None else result.val_accuracy
        return max(accuracies, key=lambda candidate: accuracies[candidate], default=None)

    def winner(self) -> Cell | None:
        """Return the best candidate, once the search is over."""
        is_over = not self.to_propose and all(self.is_settled(candidate) for candidate in self.candidates)
        return self.best_so_far() if is_over else None

    @property
    def name(self) -> str:
        """Its point, and its fold if it has one."""
        fold = f" fold={self.planned.fold}" if self.planned.fold else ""
        return replace(self.planned.sample, searched={}).point_name + fold

    def keys_at_an_edge(self) -> list[str]:
        """Name the keys whose winning value is the outermost that was tried, and near an end of its range."""
        winner = self.winner()
        space = self.planned.settings.space
        return [
            key
            for key, value in (winner.searched if winner else {}).items()
            if is_at_an_edge(value, [candidate.searched[key] for candidate in self.candidates], space[key])
        ]
