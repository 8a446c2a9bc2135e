"""Top-1 error by Goyal's protocol, by batch size and warm-up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from orchestrator.analysis.paper import published
from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import SeedSpread
from search_spaces.config.settings import Settings

VARIED_KEYS = ("training.batch_size", "training.piece_size", "training.warmup", "training.warmup_epochs")


class BatchSetting(NamedTuple):
    """What the large-batch experiments vary."""

    batch_size: int
    warmup: str


def top1_errors(runs: Sequence[CellResult]) -> list[float]:
    """List each seed's top-1 error. A run that diverged has no last five epochs, and is left out."""
    return [run.metric("top1_error") or 0.0 for run in runs if run.result.outcome == "complete"]


def published_top1_error(settings: Settings) -> SeedSpread | None:
    """Return Goyal's figure for these settings, if the paper has one."""
    training = settings.training
    if not settings.model.name.startswith("resnet50") or training.reference_batch != 256:
        return None
    figure = published.LARGE_BATCH.get((training.batch_size, training.warmup))
    return SeedSpread(*figure) if figure else None


def last5_points(results: StudyResults) -> list[list[CellResult]]:
    """List the finished runs of each point that selects by `last5`."""
    runs_by_point = defaultdict(list)
    for run in results.cells:
        if run.trial.spec.training.select == "last5":
            runs_by_point[run.cell.point.number].append(run)
    return list(runs_by_point.values())


def batch_comparisons(results: StudyResults) -> list[dict[BatchSetting, SeedAggregate]]:
    """Group the points that differ only in batch size and warm-up."""
    groups: dict[str, dict[BatchSetting, SeedAggregate]] = defaultdict(dict)
    for point in results.points:
        if point.method.trains_on_images and top1_errors(point.runs):
            setting = BatchSetting(point.settings.training.batch_size, point.settings.training.warmup)
            groups[repr(point.settings_without(*VARIED_KEYS))][setting] = point
    return [
        {setting: group[setting] for setting in sorted(group)} for group in groups.values() if len(group) > 1
    ]


def mean_training_loss(point: SeedAggregate) -> pd.Series:
    """Average each epoch's training loss over the seeds that did not diverge."""
    rows = [row.values() for run in point.runs if run.result.outcome == "complete" for row in run.history()]
    return pd.DataFrame(rows).groupby("epoch")["train_loss"].mean()
