"""How long work tells its caller how far it has come, and a watchdog that it has not stalled."""

from collections.abc import Callable

# Called with the number of things done, and their total if that is known.
ProgressCallback = Callable[[int, int | None], None]
# Those who watch this process's work. It is not a context variable, since a trial's thread pools report too.
heartbeat_listeners: list[Callable[[bool], None]] = []


def ignore_progress(done: int, total: int | None) -> None:
    """Show nothing."""


def heartbeat(starts_update: bool = False) -> None:
    """Show that the work goes on. An optimizer update is expected to take about as long as the earlier ones."""
    for listener in heartbeat_listeners:
        listener(starts_update)
