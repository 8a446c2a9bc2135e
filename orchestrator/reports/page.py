"""Putting the report together: its CSV files, its figures and tables, and one page that opens offline."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import matplotlib
import pandas as pd

from orchestrator.rendering import render
from orchestrator.reports import (
    answers,
    comparisons,
    curves,
    forecast,
    large_batches,
    paper_tables,
    record,
    repairs,
    sampling_figures,
    scaling_figures,
    transfer_figures,
    trust,
)
from orchestrator.reports.blocks import Block, Figure, Maker, Table
from orchestrator.reports.findings import Findings
from orchestrator.reports.style import RC
from orchestrator.reports.table_text import numeric_columns, shown_rows, to_latex
from storage.fs.paths import StoragePath
from storage.fs.tables import write_csv

DPI = 150
FIGURES: list[Maker] = [
    scaling_figures.figure_1,
    scaling_figures.figure_2a,
    scaling_figures.figure_2b,
    sampling_figures.figure_3,
    sampling_figures.figure_4,
    transfer_figures.figure_5,
    transfer_figures.figure_6,
    transfer_figures.figure_7,
    transfer_figures.figure_8,
]
TABLES: list[Maker] = [paper_tables.table_1, paper_tables.table_2, paper_tables.table_3, paper_tables.table_4]


def _sections(
    findings: Findings, results: pd.DataFrame, folder: StoragePath
) -> dict[str, list[Iterator[Block]]]:
    classes, fitted = trust.classes_table(findings), forecast.fit_forecast(findings)
    collect = forecast.collect_table(findings, fitted)
    write_csv(folder / "classes.csv", classes)
    write_csv(folder / "collect.csv", collect)
    return {
        "Four questions": [answers.four_answers(findings), curves.cut_short(findings)],
        "Figures": [make(findings) for make in FIGURES],
        "Tables": [make(findings) for make in TABLES],
        "Experiments": [comparisons.experiment_tables(findings), record.all_results(results)],
        "Large batches": [large_batches.top1_table(findings), large_batches.batch_figures(findings)],
        "Repair": [repairs.remedy_comparisons(findings)],
        "What to trust": [trust.trust_blocks(findings, classes)],
        "What to collect": [forecast.forecast_blocks(findings, fitted, collect)],
        "Curves": [
            curves.training_curves(findings),
            curves.penalty_curves(findings),
            curves.search_curves(findings),
        ],
        "Record": [
            record.missing_cells(findings),
            record.split_summary(findings),
            record.to_repeat(findings),
        ],
    }


def write_page(findings: Findings, results: pd.DataFrame) -> None:
    """Write the page and its files, and remove the figures and tables that it no longer has."""
    plan, written = findings.plan, set[StoragePath]()
    folder = plan.workspace.report
    with matplotlib.rc_context(matplotlib.rcParamsDefault | RC), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph"
        )  # a label in a script that the font lacks still shows on the page
        sections = {
            title: [_save(block, folder, written) for blocks in makers for block in blocks]
            for title, makers in _sections(findings, results, folder).items()
        }
    for part in (folder / "figures", folder / "tables"):
        for stale in {part / name for name in part.names()} - written:
            stale.remove()
    page = render(
        "report.html.j2",
        plan=plan,
        statuses=Counter(plan.status(cell)[0] for cell in plan.cells),
        sections={title: blocks for title, blocks in sections.items() if blocks},
    )
    (folder / "index.html").write(page)


def _save(block: Block, folder: StoragePath, written: set[StoragePath]) -> dict[str, Any]:
    """Write a block's files, and return what the page shows of it."""
    shown = {"kind": type(block).__name__} | {
        key: value for key, value in vars(block).items() if key != "drawing"
    }
    if isinstance(block, Figure):
        for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            block.drawing.savefig(data := io.BytesIO(), format=kind, dpi=DPI, metadata=metadata)
            block.drawing.set_layout_engine("none")  # laying out is half the cost, and once is enough
            written.add(file := folder / f"figures/{block.name}.{kind}")
            file.write(data.getvalue())
            shown.setdefault("png", base64.b64encode(data.getvalue()).decode())
        shown["width"] = round(100 * block.drawing.get_figwidth())
    elif isinstance(block, Table):
        written.update(files := [folder / f"tables/{block.name}.{kind}" for kind in ("csv", "tex")])
        write_csv(files[0], block.frame)
        files[1].write(to_latex(block.frame))
        shown |= {"rows": shown_rows(block.frame), "numeric": numeric_columns(block.frame)}
    return shown
