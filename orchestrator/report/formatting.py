"""Numbers, names and tables as text: for the page, and as LaTeX."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.recipes import HeadTailPoint, RecipeGroup
from orchestrator.analysis.statistics.intervals import Estimate, SeedSpread
from orchestrator.report.footnotes import DIFFERS, NO_INTERVAL, ONE_SEED, WITHIN_GROUPS, footnotes
from search_spaces.config.keys import as_text, last_part, without_sections
from search_spaces.metrics import TEST_METRICS
from search_spaces.shapes.counts import ranks_by_name

METRIC_NAMES = {"accuracy": "accuracy", "class_accuracy": "class-averaged accuracy"}
METRIC_HEADINGS = {
    "many_shot_accuracy": "Many",
    "medium_shot_accuracy": "Medium",
    "few_shot_accuracy": "Few",
    "top1_error": "Top-1 error",
    "macro_f1": "Macro-F1",
    "ece": "ECE",
    "nll": "NLL",
}
# Keys whose value needs no name beside it
SELF_EVIDENT = ("variant", "method", "model.name", "remedy", "training.loss")
LATEX_ESCAPES = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "−": "$-$",
    "×": r"$\times$",
    "τ": r"$\tau$",
    "†": r"\dag{}",
    "§": r"\S{}",
    "‡": r"\ddag{}",
    "¶": r"\P{}",
}


def metric_heading(metric: str) -> str:
    """Name a metric above its column."""
    if metric not in TEST_METRICS:
        return metric
    return METRIC_HEADINGS.get(metric, metric.replace("_", " ").capitalize())


def metric_digits(metric: str) -> str:
    """Give the format of a metric's values. A user's may be of any size."""
    return ".3f" if metric == "nll" else ".1f" if metric in TEST_METRICS else ".4g"


def format_number(value: float, spec: str = ".1f") -> str:
    """Write a number with a true minus sign. What is zero but for rounding error has no sign."""
    return format(round(value, 9) + 0.0, spec).replace("-", "−")


def format_interval(estimate: Estimate, spec: str = ".1f") -> str:
    """Write `low to high`, or the mark of a number that has no interval."""
    low, high = estimate.interval
    # The ends meet when two models make the very same mistakes.
    if math.isnan(low) or math.isclose(low, high, abs_tol=1e-9):
        return NO_INTERVAL
    text = f"{format_number(low, spec)} to {format_number(high, spec)}"
    return f"{text} {WITHIN_GROUPS}" if estimate.uncertainty.is_within_groups else text


def with_marks(text: str, marks: Iterable[str]) -> str:
    """Add the words that mark a cell which has not learnt, or which ran other code."""
    words = ", ".join(sorted(marks))
    return f"{text} [{words}]" if words else text


def format_estimate(estimate: Estimate, spec: str = ".1f", unit: str = "") -> str:
    """Write `value (low to high)`."""
    interval = format_interval(estimate, spec)
    interval = interval if interval == NO_INTERVAL else f"({interval})"
    return with_marks(f"{format_number(estimate.value, spec)}{unit} {interval}", estimate.marks)


def verdict_mark(change: Estimate) -> str:
    """Give the mark of a difference that is beyond chance, or that rests on one seed, with a space before it."""
    if not change.uncertainty.covers_seeds:
        return f" {ONE_SEED}"
    return f" {DIFFERS}" if change.differs_from(0) else ""


def format_difference(change: Estimate) -> str:
    """Write a paired difference in points, with its interval and its verdict."""
    low, high = change.interval
    possible = replace(change, ends=(max(low, -100), min(high, 100)))
    return format_estimate(possible, "+.1f") + verdict_mark(change)


def format_spread(spread: SeedSpread | None, spec: str = ".1f", marked: bool = True) -> str:
    """Write `mean ± deviation`. The marks can be left out where another cell of its row has them."""
    if spread is None:
        return ""
    if spec.endswith("g") and 1e-3 <= abs(spread.mean) < 1e4:  # the same decimals for both
        spec = f".{3 - math.floor(math.log10(abs(spread.mean)))}f"
    deviation = "" if spread.deviation is None else f" ± {spread.deviation:{spec}}"
    return with_marks(f"{spread.mean:{spec}}{deviation}", spread.marks if marked else ())


def recipe_name(recipe: RecipeGroup) -> str:
    """Name a recipe by its method, its variant, and how else it differs from that method's commonest."""
    variant = recipe.points[0].settings.variant
    differing = without_sections(
        recipe.distinctive_settings, ["variant", *recipe.points[0].point.variant_keys]
    )
    differences = [f"{last_part(key)} {as_text(value)}" for key, value in differing.items()]
    differences = [variant, *differences] if variant else differences
    return f"{recipe.method.title} ({', '.join(differences)})" if differences else recipe.method.title


def dataset_name(point: SeedAggregate) -> str:
    """Name a dataset by its classes and their images."""
    subset = point.subset
    counts = subset.counts
    name = f"{subset.classes:,} classes of {max(counts):,} to {min(counts):,}"
    if subset.is_uniform:
        name = f"{subset.classes:,} classes of {counts[0]:,}"
    elif len(set(counts)) == 2 and subset.head_classes:
        tail = subset.classes - subset.head_classes
        name = f"{subset.head_classes:,} classes of {counts[0]:,}, {tail:,} of {counts[-1]:,}"
    elif point.settings.dataset.shape != "all":
        name += f", {point.settings.dataset.shape.replace('_', ' ')}"
    if ranks_by_name(point.settings.dataset):
        name += ", ranked by name"
    if point.settings.dataset.train_on == "tail":
        name += f", after the first {point.settings.dataset.head_classes:,}"
    return f"{name}, validated on the head" if subset.validates_on_head else name


def head_tail_name(point: HeadTailPoint) -> str:
    """Name a head-and-tail dataset by its classes."""
    return f"{point.head_classes:,} head, {point.tail_classes:,} tail"


def as_heading(column: str) -> str:
    """Turn `train_images` into `Train images`."""
    return column.replace("_", " ").capitalize()


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns that hold only empty text."""
    return table.loc[:, (table != "").any()]


def format_table_value(value: Any) -> str:
    """Write one value of a table."""
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    if pd.api.types.is_integer(value):
        return f"{value:,}"
    return f"{value:z.1f}".replace("-", "−")


def format_rows(table: pd.DataFrame) -> list[list[str]]:
    """Write every value of a table."""
    return [[format_table_value(value) for value in row] for row in table.itertuples(index=False)]


def numeric_columns(table: pd.DataFrame) -> list[bool]:
    """Say which columns hold numbers, and so align to the right."""
    number_or_empty = re.compile(r"[+−]?\d[\d,.]*( (?![a-z]{3})|$)|¶|$")
    return [
        all(number_or_empty.match(format_table_value(value)) for value in column)
        for _, column in table.items()
    ]


def as_latex(text: str) -> str:
    """Escape text for LaTeX."""
    return text.translate(str.maketrans(LATEX_ESCAPES))


def latex_notes(sentences: Sequence[str]) -> list[str]:
    """Give the lines that set a table's notes under it, in small type."""
    return ["", f"{{\\footnotesize {as_latex(' '.join(sentences))}\\par}}"] if sentences else []


def to_latex(table: pd.DataFrame) -> str:
    """Write a `tabular` that needs the booktabs package, and then the footnotes of its marks."""
    rows = format_rows(table)

    def line(texts: Iterable[str]) -> str:
        return " & ".join(map(as_latex, texts)) + r" \\"

    alignment = "".join("r" if is_numeric else "l" for is_numeric in numeric_columns(table))
    lines = [
        f"\\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.columns),
        r"\midrule",
        *(line(row) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        *latex_notes(footnotes(text for row in rows for text in row)),
    ]
    return "\n".join(lines) + "\n"
