"""A model's triage, and what it buys, measured on images that neither the model nor its thresholds have seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult, count_that_halves
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups
from orchestrator.analysis.triage.evidence import fit_calibration, gather_evidence, weigh_to_frequencies
from orchestrator.analysis.triage.thresholds import FittedThresholds, Promise, ThresholdFitter, decisions_on
from orchestrator.planning.collection import SplitCollection
from search_spaces.config.study import Trust, as_percent
from search_spaces.splits.parts import VAL
from storage.runtime import ACCEPT, REVIEW, UNKNOWN, HigherRank, Thresholds
from storage.workspace.scores import Scores

VALIDATION_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class TriageOutcome:
    """What thresholds for one `promised` precision did. Shares are in percent, at the collection's frequencies."""

    promised: float
    accepted: float
    unknown: float
    precision: Estimate | None  # None if nothing is accepted
    escapes: float  # of a class's images, averaged over the classes
    rare_images: int
    rare_accepted_as_common: int
    accepted_by_class: np.ndarray
    candidates_hold_truth: float
    mean_candidates: float
    # Of the images to review, the share that gets a sure higher rank, and how often that is right
    ranked: float
    ranked_precision: float | None


class HeldOutScores(NamedTuple):
    """Images that the scoring model did not train on. `rows` are their places among the `groups`."""

    scores: Scores
    targets: np.ndarray
    groups: HeldOutGroups
    rows: np.ndarray
    folds: np.ndarray | None = None

    @classmethod
    def of_images(cls, scores: Scores, targets: np.ndarray, images: pd.DataFrame) -> "HeldOutScores":
        return cls(scores, targets, HeldOutGroups(images, np.ones(len(images), bool)), np.arange(len(images)))


class ModelTriage:
    """Thresholds are set on some held-out images, and judged on `tested` ones or else across the folds.

    Shares are those of the thresholds that an export carries.
    """

    def __init__(
        self,
        run: CellResult,
        collection: SplitCollection,
        trust: Trust,
        held_out: HeldOutScores,
        tested: HeldOutScores | None = None,
    ) -> None:
        self.run = run
        self._trust = trust
        self._settle_at = cache(self._settle)
        self._judged_on = tested or held_out
        images = collection.index.classes["images"][run.classes].to_numpy()
        frequencies = images / images.sum()
        scores, targets = held_out.scores, held_out.targets
        weights = weigh_to_frequencies(targets, frequencies)
        self._fitter = fitter = ThresholdFitter(
            calibration=fit_calibration(scores, targets, weights, run.train_counts, frequencies),
            ranks=_higher_ranks(run.classes, collection.taxonomy),
            is_measured=np.bincount(targets, minlength=len(run.classes)) > 0,
        )
        evidence = gather_evidence(scores, targets, fitter.calibration, fitter.ranks)
        groups = pd.factorize(held_out.groups.group_of_row[held_out.rows])[0]
        folds = groups % VALIDATION_FOLDS if held_out.folds is None else held_out.folds
        self._evidence = self._tested = evidence.assign(fold=folds[evidence["image"]])
        if tested:
            self._tested = gather_evidence(tested.scores, tested.targets, fitter.calibration, fitter.ranks)

    @classmethod
    def by_groups(
        cls, run: CellResult, collection: SplitCollection, groups: HeldOutGroups, trust: Trust
    ) -> "ModelTriage":
        """Use the study's own folds, or else its validation and test images."""
        tested = HeldOutScores(run.scores(), run.targets, groups, run.test_rows)
        if not run.folds:
            validation = HeldOutScores.of_images(
                *run.held_out_scores(), run.folder.images().query("split == 'val'")
            )
            return cls(run, collection, trust, validation, tested)
        folds = np.repeat(np.arange(len(run.folds)), [len(fold.test_rows) for fold in run.folds])
        return cls(run, collection, trust, tested._replace(folds=folds) if len(run.folds) > 1 else tested)

    @classmethod
    def by_random_folds(
        cls, run: CellResult, collection: SplitCollection, trust: Trust
    ) -> "ModelTriage | None":
        """Use the folds that ignore the groups, which a probe on a whole collection of related images has."""
        stored = run.folder.random_folds() if run.remedy == "none" else None
        if not stored:
            return None
        images = run.folder.images().query("split == 'train'").iloc[stored["rows"]].assign(group="")
        targets = pd.Index(run.classes).get_indexer(images["label"])
        held_out = HeldOutScores.of_images(stored["scores"], targets, images)
        return cls(run, collection, trust, held_out._replace(folds=stored["folds"]))

    @staticmethod
    def is_possible(run: CellResult) -> bool:
        """Say whether a model has held-out images of all sorts of classes, apart from a test split."""
        if not run.is_measured:
            return False
        return bool(run.folds) or (
            not run.subset.validates_on_head and run.trial.index.count(run.classes, VAL) > 0
        )

    @property
    def fitted(self) -> FittedThresholds:
        """What an export carries."""
        return self._settle_at(as_percent(self._trust.accept))[0]

    @property
    def outcome(self) -> TriageOutcome:
        return self.outcome_at(as_percent(self._trust.accept))

    def outcome_at(self, precision: float) -> TriageOutcome:
        return self._settle_at(precision)[1]

    def thresholds_to_export(self, class_accuracy: float) -> Thresholds:
        """Add an accuracy, and how sure the model was of the images that it was measured on."""
        tested = self._tested[~self._tested["is_stand_in"]]
        usual = tested.groupby("predicted")["even_probability"].mean().reindex(range(len(self.run.classes)))
        return replace(
            self.fitted.thresholds,
            class_accuracy=class_accuracy,
            usual_confidence=tuple(usual.fillna(tested["even_probability"].mean()).tolist()),
        )

    def _settle(self, precision: float) -> tuple[FittedThresholds, TriageOutcome]:
        promise = Promise(precision / 100, self._trust.escape / 100)
        fitted, is_accepted = self._fitter.fit_and_judge(self._evidence, promise)
        if self._tested is not self._evidence:
            is_accepted = decisions_on(self._tested, fitted.thresholds) == ACCEPT
            measured = self._precision_of(is_accepted)
            if measured is None or (measured.value < precision and measured.excludes(precision)):
                fitted = fitted.accepting_nothing()
                is_accepted = np.zeros_like(is_accepted)
        thresholds = self._fitter.with_ranks(fitted.thresholds, self._evidence, promise.precision)
        fitted = fitted._replace(thresholds=replace(thresholds, precision=precision))
        return fitted, self._measure(fitted.thresholds, is_accepted)

    def _precision_of(self, is_accepted: np.ndarray) -> Estimate | None:
        if not is_accepted.any():
            return None
        tested = self._tested
        correct = {self.run.cell.seed: tested["correct"].to_numpy()}
        weights = tested["weight"].to_numpy() * is_accepted
        return self._judged_on.groups.accuracy(self._judged_on.rows[tested["image"]], correct, weights)

    def _measure(self, thresholds: Thresholds, is_accepted_elsewhere: np.ndarray) -> TriageOutcome:
        run, targets = self.run, self._judged_on.targets
        judged = _judged(self._tested[: len(targets)], thresholds)
        weights = judged["weight"].to_numpy()
        is_accepted = (judged["decision"] == ACCEPT).to_numpy()
        is_reviewed = (judged["decision"] == REVIEW).to_numpy()
        is_ranked = judged["is_ranked"].to_numpy()
        is_rare = run.train_counts <= count_that_halves(run.train_counts[np.unique(targets)])
        test_images = np.bincount(targets, minlength=len(run.classes))

        def share(is_so: np.ndarray | pd.Series, among: np.ndarray | bool = True) -> float:
            total = (weights * among).sum()
            return float(100 * (weights * among) @ np.asarray(is_so) / total) if total else 0.0

        is_rare_as_common = is_rare[targets] & ~is_rare[judged["predicted"]]
        is_escape = is_accepted_elsewhere & ~self._tested["correct"].to_numpy()
        accepted_images = np.bincount(targets, is_accepted, len(run.classes))
        return TriageOutcome(
            promised=thresholds.precision,
            accepted=share(is_accepted),
            unknown=share(judged["decision"] == UNKNOWN),
            precision=self._precision_of(is_accepted_elsewhere),
            escapes=100 * float(np.average(is_escape, weights=self._tested["even_weight"])),
            rare_images=int(is_rare[targets].sum()),
            rare_accepted_as_common=int((is_accepted_elsewhere[: len(judged)] & is_rare_as_common).sum()),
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
