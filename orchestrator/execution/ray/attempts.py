"""What an attempt at a trial or a task leaves on its node, from which the driver learns where and how it failed.

These are local files, so they serve even where the node cannot reach the workspace. Each worker of an attempt has a
stack file for as long as it runs. That stays if the worker fails or dies, and is empty unless it stalled.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ray

from orchestrator.execution.jobs import has_lost_a_peer

_is_working = threading.Event()
_got_sigterm = threading.Event()


def _folder() -> Path:
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "longtail", context.get_node_id())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def running_attempt(attempt: str) -> Iterator[tuple[Path, Callable[[], bool]]]:
    """Yield this worker's stack file, and a function that says whether the driver or SIGTERM asks it to pause."""
    stack_file = _folder() / f"{attempt}-{os.getpid()}.stack"
    pause_file = stack_file.with_suffix(".pause")
    stack_file.touch()
    _is_working.set()
    is_suspect = False
    try:
        yield stack_file, lambda: _got_sigterm.is_set() or pause_file.exists()
        if _got_sigterm.is_set():
            raise InterruptedError("Its worker got SIGTERM.")
    except Exception as error:
        is_suspect = not (has_lost_a_peer(error) or _got_sigterm.is_set())
        raise
    finally:
        _is_working.clear()
        pause_file.unlink(missing_ok=True)
        if not (is_suspect or (stack_file.exists() and stack_file.stat().st_size)):
            stack_file.unlink(missing_ok=True)


def pause_on_sigterm() -> None:
    """Let a trial in this worker write a checkpoint before it goes. An idle worker ends as Ray would have it."""
    rays_handler = signal.getsignal(signal.SIGTERM)
    is_installed = getattr(rays_handler, "__module__", None) == __name__
    if (
        is_installed
        or not callable(rays_handler)
        or threading.current_thread() is not threading.main_thread()
    ):
        return
    signal.signal(
        signal.SIGTERM,
        lambda *arguments: _got_sigterm.set() if _is_working.is_set() else rays_handler(*arguments),
    )


def ask_to_pause(attempts: Sequence[str]) -> None:
    """Have these attempts' workers on this node pause after their present update."""
    for file in _stack_files(attempts):
        file.with_suffix(".pause").touch()


def take_stacks(attempts: Sequence[str]) -> list[str]:
    """Read and remove the stack files that these attempts' workers left on this node."""
    files = _stack_files(attempts)
    stacks = [file.read_text(encoding="utf-8", errors="replace") for file in files]
    for file in files:
        file.unlink(missing_ok=True)
    return stacks


def _stack_files(attempts: Sequence[str]) -> list[Path]:
    return sorted(file for attempt in attempts for file in _folder().glob(f"{attempt}-*.stack"))
