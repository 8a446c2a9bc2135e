"""Accuracy at each higher rank: how often the predicted class lies in the right genus, family and so on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups


@dataclass(frozen=True, kw_only=True)
class RankAccuracy:
    """It covers the test images whose class has a name at this rank. `class_accuracy` averages over the taxa."""

    rank: str
    taxa: int
    test_images: int
    accuracy: Estimate
    class_accuracy: Estimate


def accuracy_by_rank(
    run: CellResult, taxonomy: Mapping[str, Mapping[str, str]], groups: HeldOutGroups
) -> list[RankAccuracy]:
    """Measure the classes themselves, and then each rank, from the finest up."""
    ranks = dict.fromkeys(rank for names in taxonomy.values() for rank in names)
    names_at = {rank: [taxonomy.get(label, {}).get(rank, "") for label in run.classes] for rank in ranks}
    measured = [_measure(run, rank, np.array(names), groups) for rank, names in names_at.items()]
    higher = sorted(filter(None, measured), key=lambda rank: -rank.taxa)
    own = _measure(run, "label", np.array(run.classes), groups)
    return [own, *higher] if own and higher else []


def _measure(run: CellResult, rank: str, names: np.ndarray, groups: HeldOutGroups) -> RankAccuracy | None:
    true_names = names[run.targets]
    is_named = true_names != ""
    taxa, taxon_of_image, sizes = np.unique(true_names[is_named], return_inverse=True, return_counts=True)
    if len(taxa) < 2:
        return None
    correct = {run.cell.seed: (names[run.predicted] == true_names)[is_named]}
    rows = run.test_rows[is_named]
    return RankAccuracy(
        rank=rank,
        taxa=len(taxa),
        test_images=len(rows),
        accuracy=groups.accuracy(rows, correct, np.ones(len(rows))),
        class_accuracy=groups.accuracy(rows, correct, 1 / sizes[taxon_of_image]),
    )
