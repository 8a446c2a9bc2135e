"""Live progress of a run: trials done, current epochs and time left."""

import logging
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rich.live import Live
from rich.text import Text

from orchestrator.execution.events import (
    Event,
    TrialFinished,
    TrialsEnded,
    TrialStarted,
    TrialStopped,
    TrialSubmitted,
    WorkChanged,
)
from orchestrator.execution.listeners.pacing import ticks
from orchestrator.planning.cells import Key, Trial, distinct_trials, trials_of
from orchestrator.planning.costs import TimeEstimator, epoch_cost
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.search_state import SearchState
from orchestrator.terminal import (
    PIPED_SECONDS,
    error_console,
    format_duration,
    keeping_error_console,
    printable,
)
from storage.workspace.layout import Workspace
from storage.workspace.records import HistoryRow, TrialResult

log = logging.getLogger("longtail.progress")

REDRAW_SECONDS = 1.0
PIPED_LOOK_SECONDS = 3.0  # more often than it prints, to time the epochs
MOST_TRIALS_SHOWN = 12
LEAST_SECONDS_OVERDUE = 30.0
EPOCHS_OVERDUE = 3
RECENT_SIGHTINGS = 10  # the pace goes by these, so that a pause or a busy spell is soon forgotten


class EpochPace:
    """Times a trial's epochs from the end of the first that it sees, since that one also waited for the network."""

    def __init__(self) -> None:
        self._sightings: dict[int, float] = {}  # when each count of epochs was first seen

    def seconds_per_epoch(self, epochs: int, now: float) -> float | None:
        if epochs < max(self._sightings, default=0):  # the trial has gone back to a checkpoint
            self._sightings.clear()
        if epochs:
            self._sightings.setdefault(epochs, now)
        if len(self._sightings) < 2:
            return None
        first, *_, last = sorted(self._sightings)[-RECENT_SIGHTINGS:]
        return (self._sightings[last] - self._sightings[first]) / (last - first)

    def seconds_overdue(self, epochs: int, now: float) -> float | None:
        """Give the time since the last epoch ended, if the next is far later than the pace would have it."""
        pace = self.seconds_per_epoch(epochs, now)
        waited = now - self._sightings.get(epochs, now)
        return waited if pace and waited > max(LEAST_SECONDS_OVERDUE, EPOCHS_OVERDUE * pace) else None


class _Running(NamedTuple):
    trial: Trial
    started: float
    pace: EpochPace
    reuse: Reuse


class ProgressDisplay:
    """On a terminal, it redraws itself in place. Elsewhere, it prints each event and now and then the state."""

    def __init__(
        self, workspace: Workspace, estimator: TimeEstimator, planned: Mapping[Trial, Reuse] | None = None
    ) -> None:
        self._planned = {trial.id: reuse for trial, reuse in (planned or {}).items()}
        self._workspace = workspace
        self._estimator = estimator
        self._has_trials = False
        self._pending: dict[Key, Trial] = {}
        self._rows_of: dict[str | Key, set[Key]] = {}  # by a pending trial's id, or a placeholder's own row
        self._trials_at_once = 1
        self._waiting: set[str] = set()
        self._running: dict[str, _Running] = {}
        self._done: set[str] = set()
        self._paused: dict[str, Trial] = {}  # candidates at a rung, which may yet go on
        self._settled: set[str] = set()  # candidates that will not
        self._console = error_console()
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Draw from a thread of its own, since the executor may be busy for hours."""
        closed = threading.Event()
        thread = threading.Thread(target=self._keep_drawing, args=(closed,), daemon=True)
        with keeping_error_console(self._console):
            thread.start()
            try:
                yield
            finally:
                closed.set()
                thread.join(5)
                self._live.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case WorkChanged():
                for key, pending in event.pending.items():
                    self._set_pending(key, pending)
                self._trials_at_once = event.trials_at_once
                for search in event.searches:
                    self._note_settled(search)
            case TrialsEnded():
                self._has_trials = False
                self._live.stop()
            case TrialSubmitted(trial):
                self._has_trials = True
                if self._console.is_terminal:
                    self._live.start()
                self._waiting.add(trial.id)
            case TrialStarted(trial, reuse):
                log.debug("Trial %s (%s) started", trial.id, trial.name)
                self._waiting.discard(trial.id)
                self._running[trial.id] = _Running(trial, time.monotonic(), EpochPace(), reuse)
            case TrialFinished(trial, result):
                self._forget(trial)
                self._show_result(trial, result)
            case TrialStopped(trial):
                self._forget(trial)
                if event.how == "stopped":
                    self._drop(trial)
                log.warning("%s (trial %s) %s", trial.name, trial.id, _describe_stop(event))

    def _forget(self, trial: Trial) -> None:
        self._waiting.discard(trial.id)
        self._running.pop(trial.id, None)

    def _drop(self, trial: Trial) -> None:
        for key in self._rows_of.pop(trial.id, ()):
            del self._pending[key]

    def _set_pending(self, key: Key, trial: Trial | None) -> None:
        if earlier := self._pending.pop(key, None):
            self._rows_of[earlier.id or key].remove(key)
            if not self._rows_of[earlier.id or key]:
                del self._rows_of[earlier.id or key]
        if trial:
            self._paused.pop(trial.id, None)
            self._pending[key] = trial
            self._rows_of.setdefault(trial.id or key, set()).add(key)

    def _note_settled(self, search: SearchState) -> None:
        for trial in trials_of(filter(search.is_settled, search.candidates)):
            self._settled.add(trial.id)
            if self._paused.pop(trial.id, None):
                self._done.add(trial.id)
                log.info("[%s] %s: pruned", self._count(), trial.name)

    def _show_result(self, trial: Trial, result: TrialResult) -> None:
        is_paused = result.outcome == "pruned" and trial.id not in self._settled
        if is_paused:
            self._paused[trial.id] = trial
        else:
            self._done.add(trial.id)
        self._drop(trial)
        self._estimator.add(trial.spec, result)
        details = [] if result.outcome == "complete" else [str(result.outcome)]
        if result.outcome == "pruned":
            details = [f"{'paused' if is_paused else 'pruned'} after epoch {result.epochs}"]
        if result.val_accuracy is not None:
            details.append(f"validation {result.val_accuracy:.1f}%")
        if result.reused_epochs and result.reused_epochs != result.epochs:
            details.append(f"{result.reused_epochs:,} of {result.epochs:,} epochs reused")
        elif result.reused_from:
            details.append("model reused")
        details.append(format_duration(result.timings.seconds))
        log.info("[%s] %s: %s", self._count(), trial.name, ", ".join(details))

    @property
    def _remaining(self) -> list[Trial]:
        return distinct_trials(list(self._pending.values()))  # a copy, since events arrive on another thread

    def _count(self) -> str:
        return f"{len(self._done)}/{len(self._done) + len(self._paused) + len(self._rows_of)}"

    def _keep_drawing(self, closed: threading.Event) -> None:
        printed = time.monotonic()
        for _ in ticks(closed, REDRAW_SECONDS if self._console.is_terminal else PIPED_LOOK_SECONDS):
            if not self._has_trials:
                continue
            with suppress(OSError):  # if the store is away, the trials will say so
                state = self._describe_state()
                if self._console.is_terminal:
                    self._live.update(Text(printable(state), no_wrap=True), refresh=True)
                elif time.monotonic() - printed >= PIPED_SECONDS:
                    printed = time.monotonic()
                    log.info("%s", state)

    def _describe_state(self) -> str:
        running = dict(self._running)  # a copy, since events arrive on another thread
        shown = list(running)[:MOST_TRIALS_SHOWN]
        histories = {trial_id: self._workspace.trial(trial_id).history() for trial_id in shown}
        waiting = f", {len(self._waiting)} waiting to start" if self._waiting else ""
        lines = [f"Trials done: {self._count()}{waiting}. {self._describe_time_left(running, histories)}"]
        lines += [
            _describe_trial(running[trial_id].trial, history) for trial_id, history in histories.items()
        ]
        return "\n".join(lines)

    def _describe_time_left(
        self, running: dict[str, _Running], histories: dict[str, list[HistoryRow]]
    ) -> str:
        """Go by the pace of a running trial. For the others, go by finished ones of their kind, or by that pace."""
        now = time.monotonic()
        paces = {}
        for trial_id, history in histories.items():
            if waited := running[trial_id].pace.seconds_overdue(len(history), now):
                name = running[trial_id].trial.name
                return f"Time left: not known, since {name} has made no step for {format_duration(waited)}."
            if pace := running[trial_id].pace.seconds_per_epoch(len(history), now):
                paces[trial_id] = pace
        seconds_per_unit = [pace / epoch_cost(running[trial_id].trial) for trial_id, pace in paces.items()]
        seconds_left = []
        is_upper_bound = []  # of each trial that may stop early
        for trial in self._remaining:
            reuse = running[trial.id].reuse if trial.id in running else self._planned.get(trial.id, Reuse())
            seconds = self._estimator.seconds(trial, reuse)
            training = trial.spec.training
            if seconds and trial.id in running:
                seconds -= now - running[trial.id].started
                if seconds < -LEAST_SECONDS_OVERDUE and not trial.method.trains_on_images:
                    return f"Time left: not known, since {trial.name} takes longer than others of its kind."
                seconds = None if seconds <= 0 and trial.method.trains_on_images else seconds
            has_fixed_epochs = trial.id in paces and not training.patience
            if trial.method.trains_on_images and training.patience:
                is_upper_bound.append(seconds is None)
            if trial.method.trains_on_images and (seconds is None or has_fixed_epochs):
                if not paces:
                    return "Time left: not known yet."
                pace = paces.get(trial.id) or statistics.median(seconds_per_unit) * epoch_cost(trial)
                seconds = pace * (training.all_epochs - max(reuse.epochs, len(histories.get(trial.id, ()))))
            if seconds is not None:
                seconds_left.append(max(0.2, seconds))
        if not seconds_left:
            return "Time left: not known yet." if self._remaining else ""
        total = max(sum(seconds_left) / self._trials_at_once, max(seconds_left))
        return (
            f"Time left: {'at most ' if set(is_upper_bound) == {True} else ''}about {format_duration(total)}."
        )


def _describe_trial(trial: Trial, history: list[HistoryRow]) -> str:
    if not history:
        return f"  {trial.name}: starting"
    line = f"  {trial.name}: {trial.method.step} {len(history)}"
    if history[-1].val_accuracy is not None:
        line += f", validation {history[-1].val_accuracy:.1f}%"
    return line


def _describe_stop(event: TrialStopped) -> str:
    if event.how == "unstarted":
        return "never got a machine"
    if event.how == "paused":
        return "paused at a checkpoint"
    if event.how == "stopped":
        return "was stopped. The next run resumes it."
    if event.how == "lost":
        return f"was lost, and will resume. {event.cause}"
    return f"failed: {event.cause}"
