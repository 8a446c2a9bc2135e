"""The paper's Tables 1 to 4, with the published figures beside rows of the same sizes."""

from collections.abc import Callable

import pandas as pd

from orchestrator.analysis.results.recipes import RecipeGroup
from orchestrator.report import paper_tables
from orchestrator.report.blocks import Captioned, per_recipe

NEEDS_HEAD_TAIL = "cells with dataset.shape: head_tail"


def _with_marks(table: pd.DataFrame, marks: list[str]) -> pd.DataFrame:
    return table.assign(Marked=marks) if any(marks) else table


def _head_tail_table(recipe: RecipeGroup, make: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    table = _with_marks(make(paper_tables.head_tail_rows(recipe)), paper_tables.head_tail_marks(recipe))
    if not recipe.method.has_published_figures:
        return table
    published = make(paper_tables.published_head_tail_rows())
    return paper_tables.beside_published(table, published, paper_tables.SIZE_COLUMNS)


@per_recipe("table-1", "Table 1. From uniform to long-tailed", NEEDS_HEAD_TAIL)
def table_1(recipe: RecipeGroup) -> Captioned | None:
    if not recipe.head_tail_points:
        return None
    caption = "Test accuracy in percent, mean over seeds. Rows with equal counts are uniform datasets."
    return Captioned(_head_tail_table(recipe, paper_tables.overview_table), caption)


@per_recipe("table-2", "Table 2. The tail's accuracy", NEEDS_HEAD_TAIL)
def table_2(recipe: RecipeGroup) -> Captioned | None:
    if not recipe.head_tail_points:
        return None
    caption = (
        "Tail isolated scores tail images with head classes ruled out. Δ is the relative change in that error "
        "from the row with equal counts, and needs that row."
    )
    return Captioned(_head_tail_table(recipe, paper_tables.tail_table).dropna(axis=1, how="all"), caption)


@per_recipe(
    "table-3", "Table 3. Long-tailed datasets", "power_law cells, with dataset.train_on: all, head and tail"
)
def table_3(recipe: RecipeGroup) -> Captioned | None:
    if not recipe.long_tails:
        return None
    table = _with_marks(paper_tables.long_tail_rows(recipe), paper_tables.long_tail_marks(recipe))
    if recipe.method.has_published_figures:
        table = paper_tables.beside_published(
            table, paper_tables.published_long_tail_rows(), paper_tables.LONG_TAIL_SIZES
        )
    return Captioned(
        table, "Test accuracy in percent. The head model and the tail model trained on that part alone."
    )


@per_recipe(
    "table-4",
    "Table 4. The head's accuracy",
    "head_tail cells, and their head-only models (dataset.train_on: head)",
)
def table_4(recipe: RecipeGroup) -> Captioned | None:
    if not recipe.head_tail_points:
        return None
    table = _head_tail_table(recipe, paper_tables.head_table)
    if table["Head model"].isna().all():
        return None
    table[paper_tables.IMAGE_RATIO] = table[paper_tables.IMAGE_RATIO].map("{:.2f}".format)
    caption = (
        "Δ is the relative change in error from the head model to head isolated. Below zero, the tail "
        "helped the head."
    )
    return Captioned(table, caption)
