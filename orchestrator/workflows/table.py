"""`longtail table`: one comparison table from one or more studies."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from orchestrator.analysis.results.comparison import Comparison, Entry, entries_of
from orchestrator.analysis.results.study_results import StudyResults, read_results
from orchestrator.report.caveats import describe_marked_cells
from orchestrator.report.comparison_table import as_latex_table, as_markdown_table, as_numbers
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.fs.outputs import OutputFile
from storage.fs.paths import AnyPath
from storage.fs.tables import csv_text

log = logging.getLogger("longtail.table")

WRITERS: dict[str, Callable[[Comparison], str]] = {
    "tex": as_latex_table,
    "md": as_markdown_table,
    "csv": lambda comparison: csv_text(as_numbers(comparison)),
}
FIGURE_ENDINGS = ("pdf", "png")


def compare_studies(
    studies: Sequence[Study],
    rows: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    *,
    baseline: object = None,
    metrics: str | Sequence[str] = (),
    where: Mapping[str, object] | None = None,
) -> Comparison:
    """Lay out the studies' finished cells. Their workspaces alone are enough."""
    name, count = Counter(study.name for study in studies).most_common(1)[0] if studies else ("", 0)
    if count != 1:
        raise BadInput(
            f"Two studies are called {name}. Give each its own name." if count else "Give a study."
        )
    entries, runs = [], []
    for study in studies:
        results = read_results(study)
        if missing := len(results.state.cells()) - len(results.reported_cells):
            log.warning(
                "Note: the table lacks %s of %s, which did not finish.", counted(missing, "cell"), study.name
            )
        runs += results.reported_cells
        entries += _latest_entries(results)
    comparison = Comparison(
        entries,
        _listed(rows),
        _listed(columns),
        baseline=None if baseline is None else str(baseline),
        metrics=_listed(metrics),
        where=where,
    )
    shown = {id(entry.first.cell.point) for entry in comparison.entries.values()}
    for caveat in describe_marked_cells(run for run in runs if id(run.cell.point) in shown):
        log.warning("%s", caveat)
    return comparison


def _latest_entries(results: StudyResults) -> list[Entry]:
    """Take each grid point from the latest run that finished any of its seeds."""
    entries: dict[tuple[str, str, str], Entry] = {}
    for each in (results, *results.superseded):
        for entry in entries_of(each, results.study.name):
            point = entry.first.cell.point
            entries.setdefault((entry.test, point.experiment, str(point.grid)), entry)
    return list(entries.values())


def _listed(keys: str | Sequence[str]) -> list[str]:
    texts = [keys] if isinstance(keys, str) else keys
    return [key.strip() for text in texts for key in text.split(",") if key.strip()]


def write_table(comparison: Comparison, output: AnyPath, force: bool = False) -> None:
    """Write the table in the form that the file's ending names."""
    file = OutputFile(str(output))
    ending = file.path.ending
    if ending not in (*WRITERS, *FIGURE_ENDINGS):
        raise BadInput(f"{output} must end in .tex, .md or .csv, or for a plot in .pdf or .png.")
    file.check([], force)
    if ending in FIGURE_ENDINGS:
        from orchestrator.report.plots.comparison_table import (
            as_figure_file,  # matplotlib takes a while to import
        )

        file.write([as_figure_file(comparison, ending)])
    else:
        file.write([WRITERS[ending](comparison).encode()])
