"""Putting the report together: its figures and tables as files, and one page that opens offline."""

import base64
import io
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from PIL import Image

from orchestrator.analysis.results.model_summary import MISTAKE_COLUMNS
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.rendering import render
from orchestrator.report.blocks import (
    Block,
    BlockMaker,
    FigureBlock,
    GalleryBlock,
    KeyFiguresBlock,
    MissingBlock,
    TableBlock,
    TextBlock,
)
from orchestrator.report.footnotes import footnotes
from orchestrator.report.formatting import format_rows, numeric_columns, to_latex
from orchestrator.report.plots.style import RC_PARAMS, part_labels
from orchestrator.report.sections import (
    answers,
    collect,
    comparison,
    curves,
    experiments,
    large_batches,
    metrics,
    model,
    paper_figures,
    paper_tables,
    record,
    trust,
)
from orchestrator.report.tables import ReportTables
from storage.fs.checksums import read_checksums, write_checksums
from storage.fs.outputs import remove_stale_files
from storage.fs.paths import StoragePath
from storage.fs.tables import csv_text
from storage.workspace.layout import FIT_RECORD_FILE
from storage.workspace.migrations import files_of_report

CSV_FILES = ("classes.csv", "collect.csv", "mistakes.csv")
DPI = 150
PAGE_PIXELS_PER_INCH = 100
FIGURES: list[BlockMaker] = [
    paper_figures.figure_1,
    paper_figures.figure_2a,
    paper_figures.figure_2b,
    paper_figures.figure_3,
    paper_figures.figure_4,
    paper_figures.figure_5,
    paper_figures.figure_6,
    paper_figures.figure_7,
    paper_figures.figure_8,
]
TABLES: list[BlockMaker] = [
    paper_tables.table_1,
    paper_tables.table_2,
    paper_tables.table_3,
    paper_tables.table_4,
]


def _sections(results: StudyResults, tables: ReportTables) -> dict[str, list[Iterator[Block]]]:
    questions = [] if _has_one_dataset(results) else [answers.four_answers(results)]
    trust_parts = [
        trust.triage_blocks(results),
        model.rank_table(results),
        trust.class_blocks(results, tables),
        trust.group_gallery(results),
    ]
    the_model = {"The model": [model.the_answer(results, tables)], "What to trust": trust_parts}
    care = {"Read with care": [record.superseded_cells(results), curves.marked_cells(results)]}
    # The owner of a collection wants its model first, and a researcher the comparison.
    is_about_one_model = len(results.points) < 2 or (results.plan.workspace.path / FIT_RECORD_FILE).exists()
    return {
        **({**the_model, **care} if is_about_one_model else {}),
        "Comparison": [
            comparison.comparison(results),
            metrics.other_metrics(results),
            metrics.further_tests(results),
        ],
        **({} if is_about_one_model else care),
        "Four questions": questions,
        "Figures": [make(results) for make in FIGURES],
        "Tables": [make(results) for make in TABLES],
        "Experiments": [
            experiments.experiment_tables(results),
            experiments.every_cell(results, tables.results[: len(results.cells)]),
        ],
        "Large batches": [large_batches.top1_table(results), large_batches.batch_figures(results)],
        "Repair": [experiments.remedy_comparisons(results)],
        **({} if is_about_one_model else the_model),
        "What to collect": [collect.forecast_blocks(results, tables.forecast, tables.collect)],
        "Curves": [
            curves.training_curves(results),
            curves.penalty_curves(results),
            curves.search_curves(results, tables),
        ],
        "Record": [
            record.cells_without_numbers(results),
            record.split_summary(results),
            record.settings_and_versions(results),
        ],
    }


def _has_one_dataset(results: StudyResults) -> bool:
    return len({point.settings.dataset for point in results.study.points}) == 1


def write_page(results: StudyResults, tables: ReportTables) -> None:
    """Write the page and its files, and remove the figures and tables that it no longer has."""
    plan = results.plan
    files = _ReportFiles(plan.workspace.report)
    sections: dict[str, list[dict[str, Any]]] = {}
    texts: list[str] = []
    titles_by_need: dict[str, list[str]] = defaultdict(list)
    with matplotlib.rc_context(matplotlib.rcParamsDefault | RC_PARAMS), warnings.catch_warnings():
        # A label in a script that the font lacks still shows on the page.
        warnings.filterwarnings("ignore", "Glyph")
        for title, parts in _sections(results, tables).items():
            for block in itertools.chain(*parts):
                if isinstance(block, MissingBlock):
                    titles_by_need[block.needs].append(block.title)
                else:
                    sections.setdefault(title, []).append(files.save(block))
                    texts += _texts_with_numbers(sections[title][-1], block)

    page = render(
        "report.html.j2",
        name=results.study.name,
        collection=results.collection,
        warnings=[*filter(None, [plan.change_notice]), *plan.warnings],
        footnotes=footnotes(texts),
        downloads={name: _as_base64(table) for name, table in _whole_tables(tables).items() if len(table)},
        statuses=Counter(results.state.status(cell).name for cell in results.state.cells()),
        sections=sections,
        titles_by_need=titles_by_need,
    )
    files.finish(page)


def _texts_with_numbers(shown: dict[str, Any], block: Block) -> list[str]:
    if isinstance(block, TableBlock):
        return [block.caption, *itertools.chain(*shown["rows"])]
    return block.paragraphs if isinstance(block, TextBlock) else []


def _whole_tables(tables: ReportTables) -> dict[str, pd.DataFrame]:
    """The CSV files that the page cites. It holds them, since it may be sent alone."""
    return {"results.csv": tables.results, "mistakes.csv": tables.mistakes[MISTAKE_COLUMNS]}


def _as_base64(table: pd.DataFrame) -> str:
    return base64.b64encode(csv_text(table).encode()).decode()


def _as_jpeg(pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


class _ReportFiles:
    """Writes each block's files, and remembers which there are."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder
        self._written: set[str] = set()

    def save(
        self, block: TextBlock | KeyFiguresBlock | FigureBlock | TableBlock | GalleryBlock
    ) -> dict[str, Any]:
        """Write a block's files, and return the values that the page's template shows of it."""
        if isinstance(block, TextBlock | KeyFiguresBlock):
            return {"kind": type(block).__name__, **vars(block)}
        if isinstance(block, GalleryBlock):
            shown: dict[str, Any] = {"rows": block.rows, "as_jpeg": _as_jpeg}
        else:
            shown = self._save_figure(block) if isinstance(block, FigureBlock) else self._save_table(block)
        return {
            "kind": type(block).__name__,
            "name": block.name,
            "title": block.title,
            "caption": block.caption,
            **shown,
        }

    def _save_figure(self, block: FigureBlock) -> dict[str, Any]:
        part_labels(block.figure)
        png = io.BytesIO()
        block.figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
        block.figure.set_layout_engine("none")  # laying out is half the cost, and once is enough
        pdf = io.BytesIO()
        block.figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
        self._write(f"figures/{block.name}.png", png.getvalue())
        self._write(f"figures/{block.name}.pdf", pdf.getvalue())
        return {
            "png": base64.b64encode(png.getvalue()).decode(),
            "pdf": base64.b64encode(pdf.getvalue()).decode(),
            "width": round(PAGE_PIXELS_PER_INCH * block.figure.get_figwidth()),
        }

    def _save_table(self, block: TableBlock) -> dict[str, Any]:
        texts = {"csv": csv_text(block.table), "tex": to_latex(block.table)}
        for ending, text in texts.items():
            self._write(f"tables/{block.name}.{ending}", text)
        return {
            **{ending: base64.b64encode(text.encode()).decode() for ending, text in texts.items()},
            "columns": list(block.table.columns),
            "rows": format_rows(block.table),
            "numeric": numeric_columns(block.table),
        }

    def _write(self, name: str, data: bytes | str) -> None:
        (self._folder / name).write(data)
        self._written.add(name)

    def finish(self, page: str) -> None:
        """Write the page, and remove the files that only the earlier one had. A user's own files stay."""
        earlier = read_checksums(self._folder) or files_of_report(self._folder)
        self._write("index.html", page)
        remove_stale_files(self._folder, earlier, keep=[*self._written, *CSV_FILES])
        write_checksums(self._folder, [*self._written, *CSV_FILES])
