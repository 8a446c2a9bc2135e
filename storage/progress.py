"""How long work tells its caller how far it has come."""

from collections.abc import Callable

# Called with the number of things done, and their total if that is known.
ProgressCallback = Callable[[int, int | None], None]


def ignore_progress(done: int, total: int | None) -> None:
    """Show nothing."""
