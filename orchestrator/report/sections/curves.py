"""How trials got there: training curves, penalty sweeps and searches."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, FigureBlock, TableBlock, TextBlock
from orchestrator.report.caveats import describe_marked_cells, describe_winners_at_an_edge
from orchestrator.report.formatting import as_heading
from orchestrator.report.plots.curves import plot_penalty_curves, plot_searches, plot_training_curves
from orchestrator.report.tables import ReportTables
from search_spaces.config.keys import as_text
from search_spaces.config.study import Range

MOST_CURVES = 12
MOST_NAMED = 6
SEARCH_COLUMNS = ("val_accuracy", "val_loss", "epochs", "stopped_by", "chosen")


def marked_cells(results: StudyResults) -> Iterator[Block]:
    """Say why figures are marked, and what to change."""
    if marked := describe_marked_cells(results):
        opening = (
            "These cells' figures are marked wherever they appear, and no comparison with them has a verdict."
        )
        yield TextBlock("Marked cells", [opening, *marked])


def _largest(runs: list[CellResult]) -> tuple[list[CellResult], str]:
    """Pick the distinct trials to draw, in the study's order. Also return a sentence on any that are left out."""
    first_with_trial: dict[str, CellResult] = {}
    for run in runs:
        first_with_trial.setdefault(run.trial.id, run)
    distinct = list(first_with_trial.values())
    if len(distinct) <= MOST_CURVES:
        return distinct, ""
    largest = sorted(distinct, key=lambda run: -run.subset.train_images)[:MOST_CURVES]
    note = f" These are the {len(largest)} largest of {len(distinct)}; MLflow has all."
    return [run for run in distinct if run in largest], note


def training_curves(results: StudyResults) -> Iterator[Block]:
    """Show each fine-tune's losses, with the selected epoch and the stop."""
    runs, note = _largest([point.first for point in results.points if point.first.result.epochs])
    if runs:
        caption = f"The first seed of each fine-tune.{note}"
        yield FigureBlock("training-curves", "Training curves", caption, plot_training_curves(runs))


def penalty_curves(results: StudyResults) -> Iterator[Block]:
    """Show each SVM's validation accuracy along its penalties, and name those that won at an end."""
    runs, note = _largest([point.first for point in results.points if point.method.step == "penalty"])
    if runs:
        caption = f"The first seed of each SVM. Rings mark the selected penalty.{note}"
        yield FigureBlock("penalty-curves", "SVM penalties", caption, plot_penalty_curves(runs))
    at_an_end = {run.trial.id: run for run in results.cells if run.result.penalty_at_end}
    names = [f"{run.cell} (C = {run.result.penalty:g})" for run in at_an_end.values()]
    if len(names) > MOST_NAMED:
        names = [*names[:MOST_NAMED], f"and {len(names) - MOST_NAMED} more"]
    if names:
        advice = f"A wider svm.penalties might do better for: {'; '.join(names)}."
        yield TextBlock("Penalties at an end of the range", [advice])


def search_curves(results: StudyResults, tables: ReportTables) -> Iterator[Block]:
    """Show validation accuracy against each searched setting."""
    searches = [search for search in results.state.searches() if search.best_so_far()]
    searched_keys = [(search, key) for search in searches for key in search.planned.settings.space]
    if searched_keys:
        caption = "Each candidate's best epoch."
        yield FigureBlock("search-curves", "Searches", caption, plot_searches(searched_keys[:MOST_CURVES]))
        keys = list(dict.fromkeys(key for _, key in searched_keys if key in tables.searches))
        selecting = [
            name
            for name in [f"val_{results.study.select_by}"]
            if name in tables.searches and name not in SEARCH_COLUMNS
        ]
        table = tables.searches[
            ["experiment", "fold", "candidate", *keys, *selecting, *SEARCH_COLUMNS]
        ].dropna(axis=1, how="all")
        for key in (*keys, *selecting, "val_loss"):
            table[key] = tables.searches[key].map(_to_four_digits)
        ranges = "; ".join(
            dict.fromkeys(
                f"{key} {_describe_range(search.planned.settings.space[key])}"
                for search, key in searched_keys
            )
        )
        caption = " ".join([f"Searched: {ranges}.", *describe_winners_at_an_edge(results)])
        yield TableBlock(
            "candidates", "Each candidate, and why it stopped", caption, table.rename(columns=as_heading)
        )


def _to_four_digits(value: object) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)


def _describe_range(values: Range) -> str:
    if values.choices:
        return f"among {as_text(values.choices)}"
    return f"from {values.low:g} to {values.high:g}{' on a log scale' * values.log}"
