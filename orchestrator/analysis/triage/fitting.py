"""A model's triage, and what it buys, measured on images that neither the model nor its thresholds have seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult, count_that_halves
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups
from orchestrator.analysis.triage.calibration import fit_calibration
from orchestrator.analysis.triage.thresholds import (
    FittedThresholds,
    decisions_on,
    fit_thresholds,
    gather_evidence,
    weigh_to_frequencies,
)
from orchestrator.planning.collection import SplitCollection
from search_spaces.splits.parts import VAL
from trainables.inference.triage import ACCEPT, REVIEW, UNKNOWN, HigherRank, Thresholds


@dataclass(frozen=True, kw_only=True)
class TriageOutcome:
    """What thresholds for one `promised` precision did. Shares are in percent, at the collection's frequencies."""

    promised: float
    accepted: float
    unknown: float
    precision: Estimate | None  # None if nothing was accepted
    rare_images: int
    rare_accepted_as_common: int
    accepted_by_class: np.ndarray
    candidates_hold_truth: float
    mean_candidates: float
    # Of the images to review, the share that gets a sure higher rank, and how often that is right
    ranked: float
    ranked_precision: float | None


class ModelTriage:
    """Under folds, each fold is judged by the others' thresholds. Else the test images are, by validation's."""

    def __init__(
        self, run: CellResult, collection: SplitCollection, groups: HeldOutGroups, precision: float
    ) -> None:
        self.run = run
        self._groups = groups
        self._precision = precision
        self.outcome_at = cache(self._measure)
        images = collection.index.classes["images"][run.classes].to_numpy()
        frequencies = images / images.sum()
        self._ranks = _higher_ranks(run.classes, collection.taxonomy)
        scores, targets = run.held_out_scores()
        weights = weigh_to_frequencies(targets, frequencies)
        self._calibration = fit_calibration(scores, targets, weights, run.train_counts, frequencies)
        self._evidence = gather_evidence(scores, targets, self._calibration, self._ranks)

    @staticmethod
    def is_possible(run: CellResult) -> bool:
        """Say whether a model has held-out images of all sorts of classes, apart from a test split."""
        if not run.is_measured:
            return False
        return bool(run.folds) or (
            not run.subset.validates_on_head and run.trial.index.count(run.classes, VAL) > 0
        )

    def _fit(self, evidence: pd.DataFrame, precision: float) -> FittedThresholds:
        return fit_thresholds(evidence, self._calibration, self._ranks, self.run.train_counts, precision)

    @cached_property
    def fitted(self) -> FittedThresholds:
        """What an export carries."""
        return self._fit(self._evidence, self._precision)

    @cached_property
    def outcome(self) -> TriageOutcome:
        return self.outcome_at(self._precision)

    @cached_property
    def _tested(self) -> pd.DataFrame:
        run = self.run
        if run.folds:
            return self._evidence
        return gather_evidence(run.scores(), run.targets, self._calibration, self._ranks)

    def _judge_tested(self, precision: float) -> pd.DataFrame:
        if not self.run.folds:
            return _judged(self._tested, self._fit(self._evidence, precision).thresholds)
        folds = np.repeat(np.arange(len(self.run.folds)), [len(fold.test_rows) for fold in self.run.folds])
        parts = [
            _judged(self._tested[folds == fold], self._fit(self._tested[folds != fold], precision).thresholds)
            for fold in np.unique(folds)
        ]
        return pd.concat(parts)

    def _measure(self, precision: float) -> TriageOutcome:
        run = self.run
        judged = self._judge_tested(precision)
        weights = judged["weight"].to_numpy()
        is_accepted = (judged["decision"] == ACCEPT).to_numpy()
        is_reviewed = (judged["decision"] == REVIEW).to_numpy()
        is_ranked = judged["is_ranked"].to_numpy()
        is_rare = run.train_counts <= count_that_halves(run.train_counts[np.unique(run.targets)])
        is_rare &= not is_rare.all()
        test_images = np.bincount(run.targets, minlength=len(run.classes))

        def share(is_so: np.ndarray | pd.Series, among: np.ndarray | bool = True) -> float:
            total = (weights * among).sum()
            return float(100 * (weights * among) @ np.asarray(is_so) / total) if total else 0.0

        measured_precision = None
        if is_accepted.any():
            correct = {run.cell.seed: judged["correct"].to_numpy()}
            measured_precision = self._groups.accuracy(run.test_rows, correct, weights * is_accepted)
        is_rare_as_common = is_rare[run.targets] & ~is_rare[judged["predicted"]]
        accepted_images = np.bincount(run.targets, is_accepted, len(run.classes))
        return TriageOutcome(
            promised=precision,
            accepted=share(is_accepted),
            unknown=share(judged["decision"] == UNKNOWN),
            precision=measured_precision,
            rare_images=int(is_rare[run.targets].sum()),
            rare_accepted_as_common=int((is_accepted & is_rare_as_common).sum()),
            accepted_by_class=100 * accepted_images / np.where(test_images, test_images, np.nan),
            candidates_hold_truth=share(judged["is_candidate"]),
            mean_candidates=float(np.average(judged["candidates"], weights=weights)),
            ranked=share(is_ranked, among=is_reviewed),
            ranked_precision=share(judged["rank_correct"], among=is_ranked) if is_ranked.any() else None,
        )


def _judged(evidence: pd.DataFrame, thresholds: Thresholds) -> pd.DataFrame:
    """Add what the thresholds make of each row."""
    decisions = decisions_on(evidence, thresholds)
    is_ranked = np.zeros(len(evidence), bool)
    rank_correct = np.zeros(len(evidence), bool)
    for rank in reversed(thresholds.ranks):
        if rank.sure_from is not None:
            is_sure = (decisions == REVIEW) & (
                evidence[f"{rank.name} probability"].to_numpy() >= rank.sure_from
            )
            is_ranked |= is_sure
            rank_correct = np.where(is_sure, evidence[f"{rank.name} correct"], rank_correct)
    return evidence.assign(
        decision=decisions,
        is_candidate=evidence["own_lift"] >= thresholds.candidates_from,
        candidates=(np.stack(evidence["largest_lifts"].tolist()) >= thresholds.candidates_from).sum(axis=1),
        is_ranked=is_ranked,
        rank_correct=rank_correct,
    )


def _higher_ranks(classes: Sequence[str], taxonomy: Mapping[str, Mapping[str, str]]) -> list[HigherRank]:
    """List the ranks that tell any of these classes apart, from the one with the most taxa to that with the fewest."""
    names = dict.fromkeys(rank for ranks in taxonomy.values() for rank in ranks)
    ranks = [
        HigherRank(name=name, taxa=tuple(taxonomy.get(label, {}).get(name, "") for label in classes))
        for name in names
    ]
    useful = [rank for rank in ranks if len(set(rank.taxa)) > 1]
    return sorted(useful, key=lambda rank: -len(set(rank.taxa)))
