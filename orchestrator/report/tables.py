"""The tables that the report gives as CSV files, and that its sections show."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.collecting import collect_table
from orchestrator.analysis.results.forecast import Forecast, fit_forecast
from orchestrator.analysis.results.model_summary import mistakes_table
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.trust import classes_table
from orchestrator.planning.cells import Cell
from orchestrator.planning.state import StudyState
from orchestrator.report.caveats import explain, why_it_stopped
from search_spaces.config.keys import as_text, declared_keys
from search_spaces.config.settings import Settings
from search_spaces.methods import METHODS
from search_spaces.metrics import TEST_METRICS, VALIDATION_METRICS
from search_spaces.trials import dotted_settings
from storage.workspace.records import TrialResult
from storage.workspace.result_rows import MEASURED_COLUMNS, OUTCOME_COLUMNS, TEST_SET_COLUMNS
from storage.workspace.trial_folder import TrialFolder

# The settings that have a column even where no cell uses them, in the order of their declaration
_USED_BY_SOME_METHOD = {key for name in METHODS for key in dotted_settings(Settings(method=name))}
SETTING_COLUMNS = [
    key.name
    for key in declared_keys(Settings)
    if key.name in _USED_BY_SOME_METHOD or key.name.startswith("dataset.")
]


def results_table(cells: Sequence[CellResult]) -> pd.DataFrame:
    """Make `results.csv`."""
    own_metrics = [metric.name for run in cells[:1] for metric in run.trial.spec.measuring.own]
    rows = [
        {
            "experiment": run.cell.experiment,
            "seed": run.cell.seed,
            "trial": run.trial.id,
            **_setting_values(run.cell),
            "outcome": run.outcome,
            "learning": run.learning,
            "superseded": run.is_superseded,
            "caveat": " ".join(map(explain, run.caveats)) or None,
            "remedy_applied": run.remedy,
            "predictions": run.predictions_file if run.is_measured else None,
            "classes": run.result.classes,
            "train_images": run.result.train_images,
            "imbalance_ratio": run.subset.ratio,
            "epochs": run.result.epochs,
            "best_epoch": run.result.best_epoch,
            "penalty": run.result.penalty,
            "val_accuracy": run.val_accuracy,
            **{name: run.metric(name) for name in (*TEST_METRICS, *own_metrics)},
        }
        for run in cells
    ]
    return _table(
        rows, first=["experiment", "seed", "trial"], last=[*OUTCOME_COLUMNS, *MEASURED_COLUMNS, *own_metrics]
    )


def test_sets_table(results: StudyResults) -> pd.DataFrame:
    """Make `test_sets.csv`."""
    runs = [run for runs in results.cells_on.values() for run in runs]
    about = pd.DataFrame(
        [{"test": run.test_set.name, **run.image_counts()} for run in runs], columns=TEST_SET_COLUMNS
    )
    return about.join(results_table(runs))


def searches_table(state: StudyState) -> pd.DataFrame:
    """Make `searches.csv`. It has no test metric, so that nobody is tempted to choose by one."""
    rows = []
    others = [f"val_{name}" for name in (*VALIDATION_METRICS, *state.plan.study.metrics)]
    for search in state.searches():
        winner = search.winner()
        for number, candidate in enumerate(search.candidates, start=1):
            if (
                not (candidate.trial and search.is_settled(candidate))
                or candidate.trial.id in state.trials.stopped
            ):
                continue
            result = search.result(candidate)
            folder = state.workspace.trial(candidate.trial.id)
            rows.append(
                {
                    "experiment": candidate.experiment,
                    "trial": candidate.trial.id,
                    "candidate": number,
                    "fold": candidate.fold,
                    **_setting_values(candidate),
                    "outcome": result.outcome if result else "failed",
                    "epochs": result.epochs if result else None,
                    "stopped_by": folder.stopped_by(result) if result else "error",
                    "val_accuracy": result.val_accuracy if result else None,
                    "val_loss": _selected_val_loss(folder, result) if result else None,
                    **((result.val_metrics if result else None) or {}),
                    "chosen": as_text(candidate is winner),
                    "search": search.name,
                    "reason": why_it_stopped(
                        search, candidate, folder.stopped_by(result) if result else "error"
                    ),
                }
            )
    return _table(
        rows,
        first=["experiment", "trial", "candidate"],
        last=[
            "outcome",
            "epochs",
            "stopped_by",
            "val_accuracy",
            "val_loss",
            "chosen",
            "fold",
            *others,
            "search",
            "reason",
        ],
    )


def _selected_val_loss(folder: TrialFolder, result: TrialResult) -> float | None:
    selected = [
        row for row in folder.history() if (row.epoch, row.penalty) == (result.best_epoch, result.penalty)
    ]
    return selected[0].val_loss if selected else None


def _setting_values(cell: Cell) -> dict[str, Any]:
    settings = dotted_settings(cell.settings)
    return {
        key: as_text(value) if isinstance(value, list | tuple | bool) else value
        for key, value in settings.items()
    }


def _table(rows: list[dict[str, Any]], first: Sequence[str], last: Sequence[str]) -> pd.DataFrame:
    """Put every setting between the first and last columns. Keys such as `model.args.*` come after the usual ones."""
    other_keys = {key for row in rows for key in row} - {*first, *last, *SETTING_COLUMNS}
    names = [*first, *SETTING_COLUMNS, *sorted(other_keys), *last]
    return pd.DataFrame({name: _column([row.get(name) for row in rows]) for name in names})


def _column(values: list[Any]) -> pd.Series:
    """Keep whole numbers whole beside gaps."""
    kinds = {type(value) for value in values if value is not None}
    if not kinds:
        return pd.Series(values, dtype=float)
    return pd.Series(values, dtype="Int64" if kinds == {int} else None)


class ReportTables:
    """Computes each table once, when it is first needed."""

    def __init__(self, study_results: StudyResults) -> None:
        self._study_results = study_results

    @cached_property
    def results(self) -> pd.DataFrame:
        return results_table(self._study_results.reported_cells)

    @cached_property
    def test_sets(self) -> pd.DataFrame:
        return test_sets_table(self._study_results)

    @cached_property
    def searches(self) -> pd.DataFrame:
        return searches_table(self._study_results.state)

    @cached_property
    def classes(self) -> pd.DataFrame:
        return classes_table(self._study_results)

    @cached_property
    def mistakes(self) -> pd.DataFrame:
        return mistakes_table(self._study_results)

    @cached_property
    def forecast(self) -> Forecast | None:
        return fit_forecast(self._study_results)

    @cached_property
    def collect(self) -> pd.DataFrame:
        return collect_table(self._study_results, self.forecast)
