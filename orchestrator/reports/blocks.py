"""What a section of the report is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import matplotlib.figure
import pandas as pd

from orchestrator.reports.findings import Family, Findings

MOST_RECIPES = 4


@dataclass(frozen=True)
class Figure:
    """A figure. `name` is its file's and its anchor's."""

    name: str
    title: str
    caption: str
    drawing: matplotlib.figure.Figure


@dataclass(frozen=True)
class Table:
    """A table. Its numbers are shown to one decimal, and saved in full."""

    name: str
    title: str
    caption: str
    frame: pd.DataFrame


@dataclass(frozen=True)
class Text:
    """Sentences under a heading."""

    title: str
    sentences: list[str]


@dataclass(frozen=True)
class Missing:
    """Something that cannot be made yet, and the cells that it needs."""

    title: str
    needs: str


Block = Figure | Table | Text | Missing
Maker = Callable[[Findings], Iterator[Block]]


def per_recipe(
    name: str, title: str, needs: str
) -> Callable[[Callable[[Family], tuple[str, object] | None]], Maker]:
    """Turn a function from a family to a caption and a drawing or a table into a maker of blocks."""

    def wrap(make: Callable[[Family], tuple[str, object] | None]) -> Maker:
        def blocks(findings: Findings) -> Iterator[Block]:
            count = 0
            for family in findings.families:
                if count < MOST_RECIPES and (made := make(family)):
                    kind = Table if isinstance(made[1], pd.DataFrame) else Figure
                    block = kind(name, f"{title}: {family.name}", made[0], made[1])
                    count += 1
                    yield replace(block, name=f"{name}-{count}") if count > 1 else block
            if not count:
                yield Missing(title, needs)

        return blocks

    return wrap
