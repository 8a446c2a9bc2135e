"""What the terminal shows. Results go to standard output, all else to standard error, and text stays text."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from storage.progress import ProgressCallback

PIPED_WIDTH = 200
PIPED_SECONDS = 30.0  # between two lines of progress, where nothing can be redrawn

_kept_consoles: list[Console] = []


def open_console(file: IO[str]) -> Console:
    """Return a console that prints text as it is."""
    width = None if file.isatty() else PIPED_WIDTH
    return Console(file=file, width=width, markup=False, highlight=False, emoji=False, force_jupyter=False)


def error_console() -> Console:
    """Return the console for standard error."""
    return _kept_consoles[0] if _kept_consoles else open_console(sys.stderr)


@contextmanager
def keeping_error_console(console: Console) -> Iterator[None]:
    """Send messages through this console for a while: above what it draws, and past any redirection of Ray's output."""
    _kept_consoles.append(console)
    try:
        yield
    finally:
        _kept_consoles.remove(console)


def printable(text: str) -> str:
    """Keep a user's text from steering the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def show(text: str = "") -> None:
    """Print a result. Progress and warnings go through `logging` instead."""
    print(printable(text), flush=True)


def show_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table of results, without the columns that are empty."""
    if not rows:
        return
    texts = [[_format_cell(value) for value in row] for row in rows]
    filled_columns = [index for index in range(len(headers)) if any(row[index] for row in texts)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index in filled_columns:
        is_numeric = all(row[index][:1].isdigit() for row in texts if row[index])
        table.add_column(headers[index], justify="right" if is_numeric else "left", overflow="fold")
    for row in texts:
        table.add_row(*(row[index] for index in filled_columns))
    open_console(sys.stdout).print(table)


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.1f}"
    if isinstance(value, int):
        return f"{value:,}"
    return printable(value)


def format_duration(seconds: float) -> str:
    """Write a time as roughly as an estimate deserves."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def progress_bar(title: str) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar, from the first time that it is called. A pipe gets a line now and then."""
    console = error_console()
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(title, total=None)
    printed = time.monotonic()

    def advance(done: int, total: int | None) -> None:
        nonlocal printed
        bar.start()
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - printed >= PIPED_SECONDS:
            printed = time.monotonic()
            console.print(bar.get_renderable())

    with keeping_error_console(console):
        try:
            yield advance
        finally:
            if bar.live.is_started:
                bar.stop()
