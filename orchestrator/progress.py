"""Live progress of a run: trials done, current epochs and time left, read from the workspace."""

import sys
import threading
import time
from contextlib import suppress
from typing import Self

from rich.live import Live
from rich.text import Text

from orchestrator.cells import Cell
from orchestrator.console import console, duration, printable
from orchestrator.costs import Timings, remaining
from orchestrator.planning import Plan

LOOK_SECONDS = 1.0
PIPED_SECONDS = 30.0
SHOWN_TRIALS = 12


class Board:
    """On a terminal, redraws itself in place. In a log, prints each event and now and then the state."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stage: str | None = None
        self.slots = 1
        self.touched: set[str] = set()
        self._console = console(sys.stderr)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._cells: dict[str, Cell] = {}
        self._started: dict[str, float] = {}
        self._timings, self._remaining, self._done = Timings(plan), remaining(plan), 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join(5)
        self._live.stop()
        self._started.clear()

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def computing(self) -> set[str]:
        """Name the trials that have a machine."""
        return set(self._started)

    def replan(self) -> None:
        """Take note that a search has moved on."""
        self._remaining = remaining(self.plan)
        self.plan.workspace.cells.write_json(self.plan.to_json())

    def submitted(self, cell: Cell) -> None:
        assert cell.spec
        self._cells[cell.spec.id] = cell

    def started(self, id: str) -> None:
        self._started[id] = time.monotonic()
        self.touched.add(id)

    def ended(self, id: str, trouble: str | None) -> None:
        cell = self._cells.pop(id)
        self._started.pop(id, None)
        self.touched.add(id)
        if trouble:
            return self.say(f"{cell} (trial {id}) {trouble}")
        self._done += 1
        self._remaining = [one for one in self._remaining if not one.spec or one.spec.id != id]
        if cell.point.search:
            self.replan()
        self._timings.update()
        result = self.plan.results[id]
        how = "" if result["outcome"] == "complete" else f"{result['outcome']}, "
        score = (
            "no validation accuracy"
            if result.get("val_accuracy") is None
            else f"validation {result['val_accuracy']:.1f}%"
        )
        return self.say(f"[{self._count()}] {cell}: {how}{score}, {duration(result['timings']['seconds'])}")

    def _count(self) -> str:
        return f"{self._done}/{self._done + len(self._remaining)}"

    def _watch(self) -> None:
        printed, stage = time.monotonic(), ""
        while not self._closed.wait(LOOK_SECONDS):
            now_at = (self.stage or "").partition(":")[0]
            with suppress(OSError):  # the trials report a store that is away
                if self._console.is_terminal:
                    self._live.update(Text(printable(self._state()), no_wrap=True), refresh=True)
                elif time.monotonic() - printed > PIPED_SECONDS or (now_at and now_at != stage):
                    printed = time.monotonic()
                    self.say(self._state())
            stage = now_at

    def _state(self) -> str:
        if self.stage:
            return self.stage
        started, cells, lines = dict(self._started), dict(self._cells), []
        epochs = {
            id: self.plan.workspace.trial(id).history() for id in list(started)[:SHOWN_TRIALS] if id in cells
        }
        for id, history in epochs.items():
            step = "penalty" if cells[id].settings.method == "svm" else "epoch"
            score = (
                f", validation {history[-1]['val_accuracy']:.1f}%"
                if history and "val_accuracy" in history[-1]
                else ""
            )
            lines.append(f"  {cells[id]}: " + (f"{step} {len(history)}{score}" if history else "starting"))
        waiting = f", {len(cells) - len(started)} waiting to start" if len(cells) > len(started) else ""
        return "\n".join(
            [f"Trials done: {self._count()}{waiting}. {self._time_left(started, epochs)}", *lines]
        )

    def _time_left(self, started: dict[str, float], epochs: dict[str, list[dict[str, float]]]) -> str:
        """Go by finished trials of the same kind, or else by the epochs of those that are running."""
        now, left = time.monotonic(), []
        pace = [
            (now - started[id]) / len(history) / sum(cell.draw.counts)
            for id, history in epochs.items()
            if history and (cell := self._cells.get(id)) and cell.draw and cell.settings.method != "svm"
        ]
        for cell in self._remaining:
            assert cell.spec and cell.draw
            seconds = self._timings.seconds(cell)
            if seconds is None and cell.spec.method != "svm":
                if not pace:
                    return "Time left: not known yet."
                seconds = min(pace) * sum(cell.draw.counts) * cell.spec.training.max_epochs
            left.append(max(1.0, (seconds or 0) - (now - started.get(cell.spec.id, now))))
        return f"Time left: about {duration(max(sum(left) / self.slots, *left))}." if left else ""
