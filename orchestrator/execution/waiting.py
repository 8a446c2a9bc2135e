"""Waiting for machines: saying so, and giving up."""

import logging
import math
import time

from orchestrator.execution.capacity import Capacity
from orchestrator.terminal import format_duration
from search_spaces.wording import counted

log = logging.getLogger("longtail.execution")

QUIET_SECONDS = 20.0  # a worker can take this long to start on a machine that is up
REMINDER_SECONDS = 300.0


class MachineWait:
    """Times how long a run has had nothing computing, for lack of machines."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # Requests for this many workers, or more, have been given up.
        self.given_up_from = math.inf
        self._since: float | None = None
        self._next_notice = 0.0

    @property
    def seconds_before_fallback(self) -> float:
        """The autoscaler never tries another type of machine by itself. After this long, we ask in another way."""
        return self.seconds / 3

    def reset(self) -> None:
        """Note that something is computing."""
        self._since = None

    def has_run_out(self, wanted: str, workers: int = 1) -> bool:
        """Note that nothing is computing, and say whether it is time to give up on `wanted`."""
        now = time.monotonic()
        if self._since is None:
            self._since = now
            self._next_notice = now + min(QUIET_SECONDS, self.seconds / 2)
        seconds_left = self._since + self.seconds - now
        if seconds_left <= 0:
            log.warning(
                "After %s, gave up waiting for %s. On the head, `ray status` says why none came: a cloud's quota "
                "may be too low. --max-wait sets how long to wait.",
                format_duration(self.seconds),
                wanted,
            )
            self.given_up_from = min(self.given_up_from, workers)
            self.reset()
            return True
        if now >= self._next_notice and math.isfinite(seconds_left):
            log.info("Waiting for %s. The run gives up in %s.", wanted, format_duration(seconds_left))
            self._next_notice = now + REMINDER_SECONDS
        return False


def describe_need(capacity: Capacity, workers: int) -> str:
    """Say what a trial with this many workers asks for."""
    need = counted(workers, "GPU") if capacity.gpus else counted(workers * capacity.cpus, "CPU")
    return need if workers == 1 else f"{need}, for a trial with {workers} workers"
