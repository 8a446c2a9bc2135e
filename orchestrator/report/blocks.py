"""What a section of the report is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orchestrator.analysis.results.recipes import RecipeGroup
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.formatting import recipe_name

MOST_RECIPES = 4


@dataclass(frozen=True)
class FigureBlock:
    """A figure. `name` is its file's and its anchor's."""

    name: str
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class TableBlock:
    """A table. Its numbers are shown to one decimal, and saved in full."""

    name: str
    title: str
    caption: str
    table: pd.DataFrame


@dataclass(frozen=True)
class TextBlock:
    """Paragraphs under a heading."""

    title: str
    paragraphs: list[str]


@dataclass(frozen=True)
class KeyFiguresBlock:
    """A few numbers in large type, each by what it is of."""

    figures: dict[str, str]


@dataclass(frozen=True)
class MissingBlock:
    """Something that cannot be made yet, and the cells that it needs. The page lists them all at its end."""

    title: str
    needs: str


class Thumbnail(NamedTuple):
    """An image of the collection. It has no pixels if neither it nor its copy in the cache can be read."""

    pixels: np.ndarray | None
    note: str
    file: str


class GalleryRow(NamedTuple):
    """Some images, beside a heading and a line on them."""

    heading: str
    text: str
    images: list[Thumbnail]


@dataclass(frozen=True)
class GalleryBlock:
    """Rows of images with their file names."""

    name: str
    title: str
    caption: str
    rows: list[GalleryRow]


Block = FigureBlock | TableBlock | TextBlock | KeyFiguresBlock | GalleryBlock | MissingBlock
BlockMaker = Callable[[StudyResults], Iterator[Block]]


class Captioned(NamedTuple):
    """A figure or a table with its caption."""

    content: Figure | pd.DataFrame
    caption: str


def numbered(name: str, number: int) -> str:
    """Name the second and later blocks of a kind `name-2`, `name-3` and so on."""
    return name if number == 1 else f"{name}-{number}"


def per_recipe(
    name: str, title: str, needs: str
) -> Callable[[Callable[[RecipeGroup], Captioned | None]], BlockMaker]:
    """Make a block for each recipe that the decorated function can serve, or else say what it `needs`."""

    def decorate(make: Callable[[RecipeGroup], Captioned | None]) -> BlockMaker:
        def make_blocks(results: StudyResults) -> Iterator[Block]:
            count = 0
            for recipe in results.recipes:
                made = make(recipe) if count < MOST_RECIPES else None
                if made:
                    count += 1
                    block_type = TableBlock if isinstance(made.content, pd.DataFrame) else FigureBlock
                    yield block_type(
                        numbered(name, count), f"{title}: {recipe_name(recipe)}", made.caption, made.content
                    )
            if not count:
                yield MissingBlock(title, needs)

        return make_blocks

    return decorate
