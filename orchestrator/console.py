"""What the terminal shows. Results go to standard output, all else to standard error, and text stays text."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

PIPED_WIDTH = 200


def console(file: IO[str] | None = None) -> Console:
    """Return a console on standard error, or on another file."""
    file = file or sys.stderr
    width = None if file.isatty() else PIPED_WIDTH
    return Console(file=file, width=width, markup=False, highlight=False, emoji=False, force_jupyter=False)


def printable(text: str) -> str:
    """Keep a user's text from steering the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def say(text: str, file: IO[str] | None = None) -> None:
    """Print progress or a warning."""
    print(printable(text), file=file or sys.stderr, flush=True)


def show(text: str = "") -> None:
    """Print a result."""
    say(text, sys.stdout)


def show_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table of results, without the columns that are empty."""
    kept = [place for place in range(len(headers)) if any(row[place] not in (None, "") for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place in kept:
        numeric = all(not isinstance(row[place], str) or row[place][:1] in "0123456789" for row in rows)
        table.add_column(headers[place], justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_cell(row[place]) for place in kept))
    if rows:
        console(sys.stdout).print(table)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return (
        f"{value:.1f}"
        if isinstance(value, float)
        else f"{value:,}"
        if isinstance(value, int)
        else printable(value)
    )


def duration(seconds: float) -> str:
    """Write a time as roughly as an estimate deserves."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function of (done, total if known) that draws a bar."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console(), redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(title, total=None)

    def advance(done: int, total: int | None) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
