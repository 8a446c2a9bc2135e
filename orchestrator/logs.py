"""Longtail's own log. Modules write to loggers under `longtail`; this sends that to the terminal and the workspace."""

import io
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from storage.fs.paths import StoragePath
    from storage.workspace.layout import Workspace

LOG_FILE = "longtail.log"
DETAILED_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

log = logging.getLogger("longtail")


class _SafeFormatter(logging.Formatter):
    """Keeps credentials and control characters out of the log."""

    def format(self, record: logging.LogRecord) -> str:
        # Imported here, since every command sets up logging, and `--help` must not wait for these.
        from orchestrator.terminal import printable
        from storage.fs.paths import redact

        return printable(redact(super().format(record)))


class _TerminalHandler(logging.Handler):
    """Prints to standard error, above any bar that is drawn there."""

    def emit(self, record: logging.LogRecord) -> None:
        from orchestrator.terminal import error_console

        error_console().print(self.format(record), soft_wrap=True)


class _FileHandler(logging.StreamHandler[IO[str]]):
    """Loses a line in silence when the disk is full. The command's own error will name the file that mattered."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass


_terminal = _TerminalHandler()


def log_to_terminal(verbose: bool = False) -> None:
    """Show notes and warnings on standard error. With `verbose`, show all that the log file gets."""
    _terminal.setLevel(logging.DEBUG if verbose else logging.INFO)
    _terminal.setFormatter(_SafeFormatter(DETAILED_FORMAT if verbose else "%(message)s"))
    log.addHandler(_terminal)
    log.setLevel(logging.DEBUG)
    log.propagate = False  # else a program with handlers of its own would show every line, and twice


@contextmanager
def logging_to_workspace(workspace: "Workspace") -> Iterator[None]:
    """Add all that is logged meanwhile to the workspace's log, with whatever error ends it."""
    if not workspace.exists():
        yield
        return
    with _open_to_append(workspace.logs / LOG_FILE) as file:
        handler = _FileHandler(file)
        handler.setFormatter(_SafeFormatter(DETAILED_FORMAT))
        log.addHandler(handler)
        try:
            yield
        except BaseException:
            log.debug("Stopped by an error or an interruption", exc_info=True)
            raise
        finally:
            log.removeHandler(handler)


@contextmanager
def _open_to_append(file: "StoragePath") -> Iterator[IO[str]]:
    """Open the log. A workspace that cannot take it, such as a read-only one, is no reason to stop."""
    with ExitStack() as stack:
        stream: IO[str] = io.StringIO()
        if file.local:
            with suppress(OSError):
                Path(file.parent.url).mkdir(exist_ok=True)
                stream = open(file.url, "a", encoding="utf-8", errors="replace")  # noqa: SIM115
                stack.callback(_close, stream)
        else:  # a bucket's files cannot grow, so the new lines are added at the end
            stack.callback(_append_in_bucket, file, stream)
        yield stream


def _close(stream: IO[str]) -> None:
    with suppress(OSError):  # on a full disk, closing fails as writing did
        stream.close()


def _append_in_bucket(file: "StoragePath", lines: IO[str]) -> None:
    lines.seek(0)
    with suppress(OSError):
        earlier = file.read() if file.exists() else b""
        file.write(earlier + lines.read().encode(errors="replace"))
