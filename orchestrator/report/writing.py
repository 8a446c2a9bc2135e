"""Writing a study's report, unless nothing that it shows has changed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.model_summary import MISTAKE_COLUMNS
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.tables import ReportTables
from search_spaces.hashing import fingerprint
from storage.fs.checksums import check_files
from storage.fs.paths import DamagedFile
from storage.fs.tables import csv_text, write_csv
from storage.workspace.layout import Workspace

log = logging.getLogger("longtail.report")


def write_report(results: StudyResults, force: bool = False) -> pd.DataFrame:
    """Write `report/`, and return the rows of `results.csv`. They go first, so that no figure can cost them."""
    workspace = results.plan.workspace
    tables = ReportTables(results)
    write_csv(workspace.results_csv, tables.results)
    write_csv(results.plan.folder.results_csv, tables.results)
    for file in (workspace.report / "test_sets.csv", results.plan.folder.test_sets_csv):
        if results.plan.test_sets:
            write_csv(file, tables.test_sets)
        else:
            file.remove()
    for file in (workspace.report / "searches.csv", results.plan.folder.searches_csv):
        write_csv(file, tables.searches)
    stamp_file = workspace.cache / "report.stamp"
    stamp = _fingerprint_inputs(results, tables).encode()
    is_current = stamp_file.exists() and stamp_file.read() == stamp and _is_whole(workspace)
    if force or not is_current:
        from orchestrator.report.page import write_page  # matplotlib takes a while to import

        log.debug("Writing the report of %d cells", len(results.cells))
        _write_predictions(results)
        write_csv(workspace.report / "classes.csv", tables.classes)
        write_csv(workspace.report / "collect.csv", tables.collect)
        write_csv(workspace.report / "mistakes.csv", tables.mistakes[MISTAKE_COLUMNS])
        write_page(results, tables)
        stamp_file.write(stamp)
    return tables.results


def _write_predictions(results: StudyResults) -> None:
    """Write the test predictions of the cells that have a remedy or folds, and those on further test sets."""
    tested: list[tuple[pd.DataFrame, Sequence[CellResult]]] = [
        (each.collection.table, each.cells) for each in (*results.superseded, results)
    ]
    tested += [(test_set.listed, runs) for test_set, runs in results.cells_on.items()]
    for table, runs in tested:
        for file, run in {run.predictions_file: run for run in runs if run.is_measured}.items():
            if file.startswith("report/"):
                images = table.iloc[run.test_rows][["image", "label"]]
                predicted = np.array(run.classes)[run.predicted]
                write_csv(results.plan.workspace.path / file, images.assign(predicted=predicted))


def _is_whole(workspace: Workspace) -> bool:
    with suppress(DamagedFile):
        check_files(workspace.report)
        return workspace.report_page.exists()
    return False


def _fingerprint_inputs(results: StudyResults, tables: ReportTables) -> str:
    study = results.study
    return fingerprint(
        {
            "tables": [csv_text(tables.results), csv_text(tables.searches), csv_text(tables.test_sets)],
            "cells": asdict(results.state.to_record()),
            "cautions": [results.plan.change_notice, results.plan.warnings],
            "study": [
                study.name,
                asdict(study.trust),
                asdict(study.collect),
                study.file,
                study.report.shots,
                results.collection.taxonomy,
            ],
            "code": _code_stamps(),
        }
    )


def _code_stamps() -> list[tuple[str, float]]:
    """List the time of every file in `orchestrator`, templates included, so that an upgrade redraws the report."""
    package = Path(__file__).parents[1]
    files = [file for file in package.rglob("*.*") if file.suffix != ".pyc"]
    return sorted((str(file.relative_to(package)), file.stat().st_mtime) for file in files)
