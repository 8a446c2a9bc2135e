"""Writing the report of a plan, unless nothing that it shows has changed."""

from pathlib import Path

import pandas as pd

from orchestrator.planning import Plan
from orchestrator.reports.findings import Findings
from orchestrator.reports.measured import measure
from orchestrator.reports.rows import results_table, searches_table
from search_spaces.hashing import fingerprint
from storage.fs.tables import csv_text


def write_report(plan: Plan, force: bool = False) -> pd.DataFrame:
    """Write `report/`, and return the results. They go first, so that no figure can cost them."""
    folder, finished = plan.workspace.report, measure(plan)
    results = results_table(finished)
    tables = {"results.csv": csv_text(results), "searches.csv": csv_text(searches_table(plan))}
    for name, text in tables.items():
        (folder / name).write(text)
    code = sorted((file.name, file.stat().st_mtime) for file in Path(__file__).parent.glob("*.py"))
    study = plan.study
    inputs = fingerprint(
        [tables, plan.to_json(), plan.warnings, repr((study.name, study.trust, study.collect)), code]
    )
    stamp = plan.workspace.cache / "report.stamp"
    if force or not (folder / "index.html").exists() or not stamp.exists() or stamp.read() != inputs.encode():
        from orchestrator.reports.page import write_page  # matplotlib takes a while to import

        write_page(Findings(plan, finished), results)
        stamp.write(inputs)
    return results
