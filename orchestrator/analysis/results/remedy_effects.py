"""The remedies compared, on the trials that they share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from search_spaces.remedies import REMEDIES, REMEDY_NAMES


def points_with_remedies(results: StudyResults) -> list[SeedAggregate]:
    """List one point for each set of trials that has a remedy, from the largest dataset down."""
    distinct: dict[object, SeedAggregate] = {}
    for point in results.points:
        if point.settings.remedy != "none":
            trial_ids = tuple(run.trial.id for run in point.runs)
            distinct.setdefault((trial_ids, point.subset.head_classes), point)
    return sorted(distinct.values(), key=lambda point: -point.subset.train_images)


def under_each_remedy(point: SeedAggregate) -> dict[str, SeedAggregate]:
    """Return the point under `none`, and under every remedy that all its trials have been fitted with."""
    return {
        name: point.with_remedy(name)
        for name in REMEDY_NAMES
        if all(run.has_remedy(name) for run in point.runs)
    }


@dataclass(frozen=True, kw_only=True)
class TauPath:
    """Head and tail test accuracy at each τ of a remedy, and at the τ that validation chose."""

    remedy: str
    taus: list[float]
    head_accuracies: np.ndarray
    tail_accuracies: np.ndarray
    chosen: SeedAggregate


def _correct_by_tau(run: CellResult, remedy: str) -> np.ndarray:
    """Mark the test images that each τ gets right, in a row for each."""
    blocks = [
        output.folder.remedy(remedy).predictions_by_tau() == output.test_targets
        for output in run.folds or [run.own]
    ]
    return np.concatenate(blocks, axis=1)


def tau_paths(variants: Mapping[str, SeedAggregate]) -> list[TauPath]:
    """Trace the remedies that have a τ, if both the head and the tail have test images."""
    plain = variants["none"]
    if not (plain.estimate("head_accuracy") and plain.estimate("tail_accuracy")):
        return []
    is_head = plain.first.is_head_image(plain.subset.head_classes or 0)
    paths = []
    for remedy in REMEDIES:
        if remedy not in variants:
            continue
        taus = [
            tried.tau for tried in plain.first.folder.remedy(remedy).fitted().tried if tried.tau is not None
        ]
        if not taus:
            continue
        correct_by_seed = [_correct_by_tau(run, remedy) for run in plain.runs]
        correct = np.mean(correct_by_seed, axis=0)
        paths.append(
            TauPath(
                remedy=remedy,
                taus=taus,
                head_accuracies=100 * correct[:, is_head].mean(axis=1),
                tail_accuracies=100 * correct[:, ~is_head].mean(axis=1),
                chosen=variants[remedy],
            )
        )
    return paths
