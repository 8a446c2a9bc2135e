"""Top-1 error by Goyal's protocol, and how batch size and warm-up change it."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.paper.large_batches import (
    batch_comparisons,
    last5_points,
    published_top1_error,
    top1_errors,
)
from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import SeedSpread
from orchestrator.report.blocks import MOST_RECIPES, Block, FigureBlock, TableBlock, numbered
from orchestrator.report.formatting import format_spread, without_empty_columns
from orchestrator.report.plots.large_batches import plot_error_by_batch, plot_loss_by_warmup

RUNS_IN_THE_PAPER = 5


def top1_table(results: StudyResults) -> Iterator[Block]:
    """List the cells that select by `last5`."""
    rows = [_describe_point(runs) for runs in last5_points(results)]
    if rows:
        caption = (
            "Each run's error is the median of its last five epochs; shown as mean ± standard deviation "
            "over n seeds."
        )
        yield TableBlock("top1-error", "Top-1 error", caption, without_empty_columns(pd.DataFrame(rows)))


def _describe_point(runs: list[CellResult]) -> dict[str, object]:
    cell = runs[0].cell
    errors = top1_errors(runs)
    notes = []
    if len(errors) < RUNS_IN_THE_PAPER:
        notes.append(f"fewer than {RUNS_IN_THE_PAPER} runs")
    if len(errors) < len(runs):
        notes.append(f"{len(runs) - len(errors)} diverged")
    return {
        "Cell": cell.point_name,
        "Batch": cell.settings.training.batch_size,
        "Warm-up": cell.settings.training.warmup,
        "Top-1 error (%)": format_spread(
            SeedSpread.of(errors, {caveat.word for run in runs for caveat in run.caveats}), ".2f"
        )
        or "none",
        "n": len(errors),
        "Published on ImageNet": format_spread(published_top1_error(cell.settings), ".2f"),
        "Note": "; ".join(notes),
    }


def batch_figures(results: StudyResults) -> Iterator[Block]:
    """Show error against batch size, and training by warm-up, for cells that differ only in those."""
    for number, points in enumerate(batch_comparisons(results)[:MOST_RECIPES], start=1):
        caption = "Mean ± standard deviation over seeds."
        yield FigureBlock(
            numbered("batch-size", number), "Error against batch size", caption, plot_error_by_batch(points)
        )
        caption = "Mean over seeds. The smallest batch is in every panel."
        yield FigureBlock(
            numbered("warm-up", number), "Training by warm-up", caption, plot_loss_by_warmup(points)
        )
