"""Ending work that has stalled, or that goes on past the run's deadline."""

import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from storage.progress import heartbeat_listeners

# How long work may go on after the deadline or a SIGTERM, to reach a checkpoint.
GRACE_SECONDS = 60.0
# By default, a step may take this many times as long as the longest of its kind so far, and at least these times.
SLOWDOWN = 10
LEAST_SECONDS_FOR_UPDATE = 120.0
LEAST_SECONDS_OTHERWISE = 600.0
SECONDS_BETWEEN_MESSAGES = 0.1


class Stalled(Exception):
    """Work in this process showed no progress within its limit."""


@dataclass(frozen=True, kw_only=True)
class TimeLimits:
    """`stall_seconds` is the user's limit on a step. Without it, each earlier stall doubles the default."""

    stall_seconds: float | None = None
    earlier_stalls: int = 0
    deadline: float = math.inf

    def seconds_for_step(self, is_update: bool, longest_so_far: float) -> float:
        """Give the time until the next heartbeat. A first update may compile or tune kernels, so it gets longer."""
        least = LEAST_SECONDS_FOR_UPDATE if is_update and longest_so_far else LEAST_SECONDS_OTHERWISE
        default = max(least, SLOWDOWN * longest_so_far) * 2.0**self.earlier_stalls
        return min(self.stall_seconds or default, self.deadline + GRACE_SECONDS - time.time())


@contextmanager
def handling_signal(number: int, handler: Callable[..., Any]) -> Iterator[None]:
    """Install a handler for a while. Only the main thread can, so elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before or signal.SIG_DFL)


class Watchdog:
    """Follows this process's heartbeats while it is `watching`.

    With a `stack_file`, a stall dumps every thread's stack there and kills the process. Without one, it raises
    `Stalled` in the main thread, which cannot interrupt a call into C that never returns.
    """

    def __init__(self, limits: TimeLimits, stack_file: Path | None = None) -> None:
        self._limits = limits
        self._stack_file = stack_file
        self._exit = ExitStack()
        self._pipe: int | None = None
        self._pid = os.getpid()
        self._is_watching = False
        self._is_update = False
        self._longest = {False: 0.0, True: 0.0}  # of the steps that were no update, and of those that were
        self._last_beat = self._last_message = 0.0

    def __enter__(self) -> Self:
        can_interrupt = self._stack_file or threading.current_thread() is threading.main_thread()
        if not (can_interrupt and hasattr(signal, "SIGUSR2")):
            return self
        command = [
            sys.executable,
            "-I",
            "-S",
            Path(__file__).with_name("watchdog_process.py"),
            str(self._pid),
        ]
        if self._stack_file:
            command.append(self._stack_file)
            faulthandler.register(signal.SIGUSR2, self._exit.enter_context(self._stack_file.open("a")))
            self._exit.callback(faulthandler.unregister, signal.SIGUSR2)
        else:
            self._exit.enter_context(handling_signal(signal.SIGUSR2, self._interrupt))
        process = self._exit.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))  # type: ignore[arg-type]
        self._exit.callback(process.kill)
        assert process.stdin
        self._pipe = process.stdin.fileno()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe = None
        self._exit.close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching, self._last_beat, self._last_message = True, time.monotonic(), -math.inf
        self._beat(False)
        heartbeat_listeners.append(self._beat)
        try:
            yield
        finally:
            self._is_watching = False
            heartbeat_listeners.remove(self._beat)
            self._allow(math.inf)

    def _beat(self, starts_update: bool) -> None:
        now = time.monotonic()
        self._longest[self._is_update] = max(self._longest[self._is_update], now - self._last_beat)
        changes_limit = starts_update or self._is_update
        self._last_beat, self._is_update = now, starts_update
        if changes_limit or now - self._last_message > SECONDS_BETWEEN_MESSAGES:
            self._last_message = now
            self._allow(self._limits.seconds_for_step(starts_update, self._longest[starts_update]))

    def _allow(self, seconds: float) -> None:
        if self._pipe is not None and os.getpid() == self._pid:  # a forked loader has no say
            with suppress(BrokenPipeError):
                os.write(self._pipe, f"{seconds}\n".encode())

    def _interrupt(self, *_: object) -> None:
        if self._is_watching and not sys.gettrace():  # a debugger's prompt is no stall
            seconds = time.monotonic() - self._last_beat
            self._allow(seconds)  # in case the work catches the error and hangs again
            raise Stalled(f"No progress for {seconds:.0f} s.")
