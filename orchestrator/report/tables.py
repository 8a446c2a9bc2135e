"""The tables that the report gives as CSV files, and that its sections show."""

from functools import cached_property

import pandas as pd

from orchestrator.analysis.results.collecting import collect_table
from orchestrator.analysis.results.forecast import Forecast, fit_forecast
from orchestrator.analysis.results.mistakes import mistakes_table
from orchestrator.analysis.results.result_tables import results_table, searches_table
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.trust import classes_table


class ReportTables:
    """Computes each table once, when it is first needed."""

    def __init__(self, study_results: StudyResults) -> None:
        self._study_results = study_results

    @cached_property
    def results(self) -> pd.DataFrame:
        return results_table(self._study_results.cells)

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
