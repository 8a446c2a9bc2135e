"""How far a search has come: its candidates, which of them go on, and its winner."""

import statistics
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.planning.cells import Cell
from orchestrator.planning.searches import PlannedSearch
from orchestrator.planning.status import TrialStates
from search_spaces.halving import Curve, Rung, Standing, rungs_of, standings
from search_spaces.search import describe_space, is_at_an_edge
from storage.workspace.records import PruningRule, SearchProgress, SearchRecord, TrialResult


class SearchState:
    """A search's candidates so far. They are written down before they run, so a search can stop at any moment."""

    def __init__(
        self, planned: PlannedSearch, trials: TrialStates, records: Mapping[str, SearchRecord]
    ) -> None:
        self.planned = planned
        self.id = planned.id
        self.point = planned.point
        self.name = planned.name
        self._trials = trials
        self._records = records
        self._candidates: list[Cell] = []
        self._standings: list[Standing] | None = None

    @property
    def record(self) -> SearchRecord:
        return self._records[self.id]

    @property
    def rule(self) -> PruningRule | None:
        """Under `prune: true`, a search keeps the rule that it began with."""
        prune = self.planned.settings.prune
        if isinstance(prune, str):
            return prune
        return (self.record.rule if self.record.candidates else "halving") if prune else None

    @property
    def candidates(self) -> list[Cell]:
        proposed = self.record.candidates[: self.planned.settings.trials]
        for number in range(len(self._candidates), len(proposed)):
            self._candidates.append(replace(self.planned.candidate(proposed[number]), candidate=number))
        return list(self._candidates)

    @property
    def to_propose(self) -> int:
        """The number of candidates that are still to be proposed."""
        if self.record.exhausted or self.planned.sample.short:
            return 0
        return max(0, self.planned.settings.trials - len(self.record.candidates))

    # Halving

    @property
    def rungs(self) -> list[Rung]:
        size = len(self.candidates) + self.to_propose
        return rungs_of(size, *self.planned.epochs) if self.rule == "halving" else []

    def curve(self, candidate: Cell) -> Curve | None:
        """Give its epochs so far, unless it has failed, or you or your own Tuner have stopped it."""
        if not candidate.trial or self._trials.has_no_result_to_come(candidate.trial.id):
            return None
        result = self._trials.results.get(candidate.trial.id)
        if result and not (result.epochs and result.has_model):
            return None if result.outcome == "pruned" else Curve([(result.merit, 0.0)], has_ended=True)
        return Curve(
            self._trials.scores_by_epoch(candidate.trial.id), bool(result and result.outcome != "pruned")
        )

    def standing(self, candidate: Cell) -> Standing:
        if not self.rungs:
            return Standing(None)
        if self._standings is None:
            self._standings = standings(
                list(map(self.curve, self.candidates)), self.rungs, not self.to_propose
            )
        return self._standings[candidate.candidate or 0]

    def refresh(self) -> None:
        """Note that a candidate has been added, or has come further."""
        self._standings = None

    # Results

    def result(self, candidate: Cell) -> TrialResult | None:
        """Return a candidate's result, unless it was pruned and has further to go in this search."""
        result = self._trials.results.get(candidate.trial.id) if candidate.trial else None
        if result is None or result.outcome != "pruned":
            return result
        is_own = result.search in (self.id, *self.record.continues)
        if self.rule == "halving" and result.has_model:
            epoch = self.standing(candidate).epoch
            return result if epoch and (result.epochs or 0) >= epoch else None
        return result if is_own and (self.rule or not result.has_model) else None

    def has_run(self, candidate: Cell) -> bool:
        """Say whether a candidate has nothing to run for now. It may be waiting at a rung."""
        return bool(
            not candidate.trial
            or self.result(candidate)
            or self._trials.has_no_result_to_come(candidate.trial.id)
        )

    def is_settled(self, candidate: Cell) -> bool:
        """Say whether a candidate has ended for good, has failed or been stopped, or cannot run."""
        result, standing = self.result(candidate), self.standing(candidate)
        is_waiting = result and result.outcome == "pruned" and standing.epoch and not standing.is_pruned
        return self.has_run(candidate) and not is_waiting

    def is_known(self, candidate: Cell) -> bool:
        """Say whether later proposals can learn from a candidate. Under halving they go by the first rung."""
        curve = self.curve(candidate) if self.rungs else None
        return self.has_run(candidate) or bool(curve and len(curve.scores) >= self.rungs[0].epoch)

    def score_to_learn_from(self, candidate: Cell) -> float | None:
        if not self.rungs:
            return result.merit if (result := self.result(candidate)) else None
        curve = self.curve(candidate)
        return max(curve.scores[: self.rungs[0].epoch])[0] if curve and curve.scores else None

    def failure(self) -> str | None:
        """Return the first candidate's failure, if all candidates have failed."""
        causes = [self._trials.failures.get(each.trial.id) for each in self.candidates if each.trial]
        return causes[0] if causes and all(causes) else None

    def best_so_far(self) -> Cell | None:
        """Return the best candidate on validation, among those that ran to their end."""
        results = {candidate: self.result(candidate) for candidate in self.candidates}
        merits = {
            each: result.merit for each, result in results.items() if result and result.outcome != "pruned"
        }
        return max(merits, key=merits.__getitem__, default=None)

    def winner(self) -> Cell | None:
        """Return the best candidate, once the search is over."""
        is_over = not self.to_propose and all(self.is_settled(candidate) for candidate in self.candidates)
        return self.best_so_far() if is_over else None

    def keys_at_an_edge(self) -> list[str]:
        """Name the keys whose winning value is the outermost that was tried, and near an end of its range."""
        winner = self.winner()
        values = winner.searched if winner else {}
        space = self.planned.settings.space_of(values.get("variant"))
        rivals = [
            each.searched for each in self.candidates if each.searched.get("variant") == values.get("variant")
        ]
        return [
            key
            for key, value in values.items()
            if is_at_an_edge(value, [rival[key] for rival in rivals if key in rival], space[key])
        ]

    def epochs(self) -> tuple[int, int]:
        """Count the epochs that its candidates have run, and those that pruning saved.

        A pruned candidate with a patience is taken to have needed as many as those that ran to their end.
        """
        ended = [
            (each.trial, result) for each in self.candidates if each.trial and (result := self.result(each))
        ]
        usual = [result.epochs for _, result in ended if result.outcome == "complete" and result.epochs]
        saved = 0
        for trial, result in ended:
            training = trial.spec.training
            length = round(statistics.median(usual or [0])) if training.patience else training.all_epochs
            saved += max(0, length - (result.epochs or 0)) * (result.outcome == "pruned")
        return sum(result.epochs or 0 for _, result in ended), saved

    def to_record(self) -> SearchProgress:
        winner = self.winner()
        epochs, epochs_saved = self.epochs()
        return SearchProgress(
            experiment=self.point.experiment,
            trials=tuple(candidate.trial.id for candidate in self.candidates if candidate.trial),
            to_propose=self.to_propose,
            name=self.name,
            places=tuple(candidate.searched_at for candidate in self.candidates if candidate.trial),
            id=self.id,
            winner=winner.trial.id if winner and winner.trial else None,
            space=describe_space(self.planned.settings),
            epochs=epochs,
            epochs_saved=epochs_saved,
        )
