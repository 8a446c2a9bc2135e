"""How trials got there: training curves, penalty sweeps and searches."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.importances import importances
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.planning.search_state import SearchState
from orchestrator.report.blocks import Block, FigureBlock, TableBlock, TextBlock
from orchestrator.report.caveats import describe_marked_cells, describe_savings, describe_winners_at_an_edge
from orchestrator.report.formatting import as_heading
from orchestrator.report.plots.curves import plot_penalty_curves, plot_searches, plot_training_curves
from orchestrator.report.tables import ReportTables
from search_spaces.search import describe_space

MOST_CURVES = 12
MOST_NAMED = 6
SEARCH_COLUMNS = ("val_accuracy", "val_loss", "epochs", "reason", "chosen")


def marked_cells(results: StudyResults) -> Iterator[Block]:
    """Say why figures are marked, and what to change."""
    if marked := describe_marked_cells(results.reported_cells):
        opening = (
            "These cells' test figures are marked everywhere, and no comparison with them has a verdict."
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
    at_an_end = {
        run.trial.id: run for run in results.cells if run.result.penalty_at_end and _is_alone_at_the_top(run)
    }
    names = [f"{run.cell} (C = {run.result.penalty:g})" for run in at_an_end.values()]
    if len(names) > MOST_NAMED:
        names = [*names[:MOST_NAMED], f"and {len(names) - MOST_NAMED} more"]
    if names:
        advice = f"A wider svm.penalties might do better for: {'; '.join(names)}."
        yield TextBlock("Penalties at an end of the range", [advice])


def _is_alone_at_the_top(run: CellResult) -> bool:
    return sum(row.val_accuracy == run.result.val_accuracy for row in run.history()) < 2


def search_curves(results: StudyResults, tables: ReportTables) -> Iterator[Block]:
    """Show validation accuracy against each searched setting."""
    searches = _distinct([search for search in results.state.searches() if search.best_so_far()])
    searched_keys = [(search, key) for search in searches for key in search.planned.settings.keys]
    if searched_keys:
        caption = "Each candidate's best epoch."
        yield FigureBlock("search-curves", "Searches", caption, plot_searches(searched_keys[:MOST_CURVES]))
        keys = list(dict.fromkeys(key for _, key in searched_keys if key in tables.searches))
        selecting = [
            name
            for name in [f"val_{results.study.select_by}"]
            if name in tables.searches and name not in SEARCH_COLUMNS
        ]
        is_shown = tables.searches["search"].isin([search.name for search in searches])
        columns = ["experiment", "fold", "candidate", *keys, *selecting, *SEARCH_COLUMNS]
        table = tables.searches.loc[is_shown, columns].dropna(axis=1, how="all")
        for key in (*keys, *selecting, "val_loss"):
            table[key] = tables.searches[key].map(_to_four_digits)
        ranges = "; ".join(dict.fromkeys(describe_space(search.planned.settings) for search in searches))
        caption = " ".join(
            [f"Searched: {ranges}.", *describe_savings(results), *describe_winners_at_an_edge(results)]
        )
        yield TableBlock(
            "candidates", "Each candidate, and why it stopped", caption, table.rename(columns=as_heading)
        )

    rows = [(search.name, *pair) for search in searches[:MOST_CURVES] for pair in importances(search).items()]
    if rows:
        caption = (
            "Optuna's fANOVA: the share of the differences between candidates that each key explains, at the first "
            "rung if there is one. With few candidates it is rough."
        )
        table = pd.DataFrame(rows, columns=["Search", "Key", "Importance (%)"])
        yield TableBlock("importances", "Which keys mattered", caption, table)


def _distinct(searches: list[SearchState]) -> list[SearchState]:
    """Points that differ only in their remedy have the same candidates."""
    first_with: dict[tuple[str, ...], SearchState] = {}
    for search in searches:
        first_with.setdefault(tuple(cell.trial.id for cell in search.candidates if cell.trial), search)
    return list(first_with.values())


def _to_four_digits(value: object) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
